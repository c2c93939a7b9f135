// One message in the list of the message browser.

/** @import { Message, Origin } from "./api.js" */
/** @import { BodyFormat } from "./body.js" */
/** @import { Children } from "./dom.js" */
import { decodeBody, formatBody } from "./body.js";
import { createElement, requestRender } from "./dom.js";
import { formatBytes, formatTime, pluralize } from "./format.js";
import { createLazyElement } from "./patch.js";

/** @type {Record<string, string>} */
export const STATE_LABELS = {
  waiting: "waiting",
  in_flight: "in flight",
  deferred: "deferred",
  dead_letter: "being dead-lettered",
  retained: "retained",
};
/** @type {Record<string, string>} */
const CAUSE_LABELS = {
  requeued: "Requeued",
  timed_out: "Timed out",
  disconnected: "Disconnected",
  administrator: "Moved by an administrator",
};

/** @param {Message} message */
function renderStateBadges({ state, deferred_until, blocking }) {
  const label = deferred_until
    ? `deferred until ${formatTime(deferred_until)}`
    : state && STATE_LABELS[state];
  return [
    label && createElement(state === "in_flight" ? "span.badge.info" : "span.badge", {}, label),
    blocking && createElement("span.badge.warning", {}, "blocks later messages"),
  ];
}

/** @param {Origin} origin */
function renderOrigin({ topic, channel, id, cause = "", client }) {
  const clientText = client
    ? `: ${client.client_id} (${client.hostname}, ${client.address}) at ${client.broker}`
    : "";
  return createElement(
    "div.message-metadata",
    {},
    createElement("span", {}, "Was ", createElement("code", {}, id), ` in ${topic} / ${channel}`),
    createElement("span", {}, `${CAUSE_LABELS[cause] ?? "Cause unknown"}${clientText}`),
  );
}

/**
 * Renders `message`. A poll does not render it again, so a list may have thousands.
 * @param {Message} message
 * @param {BodyFormat} format
 * @param {Set<string>} expandedIds The ids of the messages that are shown in full.
 * @param {(message: Message) => Children} renderButtons
 */
export function renderMessageRow(message, format, expandedIds, renderButtons) {
  const { id, origin } = message;
  const isExpanded = expandedIds.has(id);
  const toggleExpanded = () => {
    if (!expandedIds.delete(id)) expandedIds.add(id);
    requestRender();
  };
  return createLazyElement("li", { "data-key": id }, [message, format, isExpanded], () => {
    const { text, isHex, isLong } = formatBody(message, format, isExpanded);
    const metadata = createElement(
      "div.message-metadata",
      {},
      createElement("code", {}, id),
      createElement("span", {}, formatTime(message.timestamp)),
      createElement("span", {}, formatBytes(decodeBody(message).length)),
      createElement("span", {}, pluralize((origin ?? message).attempts, "attempt")),
      renderStateBadges(message),
      isHex && createElement("span.badge", {}, "hex"),
      createElement(
        "div.buttons",
        {},
        isLong &&
          createElement(
            "button",
            { onclick: toggleExpanded, "aria-expanded": String(isExpanded) },
            isExpanded ? "Show less" : "Show all",
          ),
        renderButtons(message),
      ),
    );
    return [metadata, origin && renderOrigin(origin), createElement("pre", {}, text)];
  });
}

// The message browser for a topic, a channel, or a channel's dead letters.

/** @import { Channel, Message } from "./api.js" */
/** @import { BodyFormat } from "./body.js" */
/** @import { EditAction } from "./edits.js" */
/** @import { QueryParams } from "./request.js" */
/** @import { Search } from "./search.js" */
import { BODY_FORMAT_LABELS } from "./body.js";
import { renderTokenButton } from "./dialog.js";
import { createElement, requestRender } from "./dom.js";
import { renderEditButton } from "./edits.js";
import { formatError, pluralize } from "./format.js";
import { renderMessageRow } from "./message-row.js";
import { renderRedriveButton } from "./replay.js";
import { parseSearch, renderSearchForm } from "./search-form.js";
import { getSearch } from "./search.js";
import { renderEmptyState, renderSelect } from "./widgets.js";

/**
 * @typedef {object} MessageSource
 * @property {QueryParams} queueParams The `topic`, and optionally the `channel` or the `origin`.
 * @property {unknown[]} stats Values that change with the messages of that queue.
 * @property {EditAction[]} editActions The actions to offer for each message, and for all matches.
 * @property {Channel} [redriveChannel] When browsing dead letters, the channel to redrive them to.
 */

/** @type {BodyFormat} */
let bodyFormat = "auto";

/** @param {unknown} error */
const renderError = (error) =>
  createElement(
    "p.error-message",
    { role: "alert" },
    formatError(error),
    " ",
    renderTokenButton(error),
  );

/** @param {Search} search */
const renderStaleNotice = (search) =>
  createElement(
    "div.stale-notice",
    { hidden: !search.isStale },
    "The queue has changed, so this list may be out of date.",
    createElement("button", { onclick: () => search.reload() }, "Refresh"),
  );

function renderFormatSelect() {
  const oninput = (/** @type {Event} */ { target }) => {
    bodyFormat = /** @type {BodyFormat} */ (/** @type {HTMLSelectElement} */ (target).value);
    requestRender();
  };
  return renderSelect({ "aria-label": "Body format", oninput }, BODY_FORMAT_LABELS, bodyFormat);
}

/**
 * Renders the number of results, and the controls that apply to all of them.
 * @param {MessageSource} source
 * @param {Search} search
 * @param {QueryParams} conditions
 */
function renderToolbar({ queueParams, editActions, redriveChannel }, search, conditions) {
  const hasMessages = search.messages.length > 0;
  const hasCondition = Object.values(conditions).some(Boolean);
  const countText = `${pluralize(search.messages.length, "message")}${search.cursor ? " so far" : ""}`;
  return createElement(
    "div.toolbar",
    { hidden: !hasMessages && !search.isLoading && !search.cursor },
    createElement(
      "span.muted",
      {},
      search.isLoading ? "Searching…" : `${countText}. Browsing does not consume messages.`,
    ),
    hasMessages &&
      createElement(
        "div.buttons",
        {},
        renderFormatSelect(),
        hasCondition &&
          editActions.map((action) => renderEditButton(action, { ...queueParams, ...conditions })),
        redriveChannel && renderRedriveButton(redriveChannel),
      ),
  );
}

/** @param {MessageSource} source @param {Search} search */
function renderList({ queueParams, editActions, redriveChannel }, search) {
  const renderButtons = (/** @type {Message} */ { id, state, origin }) => [
    redriveChannel && renderRedriveButton(redriveChannel, id),
    ...editActions
      .filter((action) => state !== "retained" || (origin && action === "delete"))
      .map((action) => renderEditButton(action, queueParams, id)),
  ];
  return createElement(
    "ul.messages",
    { "aria-label": "Messages" },
    search.messages.map((message) =>
      renderMessageRow(message, bodyFormat, search.expandedIds, renderButtons),
    ),
  );
}

/** @param {MessageSource} source @param {Search} search */
function renderFooter({ redriveChannel }, search) {
  if (search.cursor) {
    const attributes = { "aria-disabled": search.isLoading, onclick: () => search.loadMore() };
    return createElement("div.toolbar", {}, createElement("button", attributes, "Load more"));
  }
  const isEmpty = !search.isLoading && !search.error && !search.messages.length;
  return (
    isEmpty &&
    renderEmptyState(
      redriveChannel ? "No dead letters found" : "No messages found",
      "Unfinished and retained messages are listed here. In a cluster, only those stored on a hub are listed.",
    )
  );
}

/**
 * Renders the search form, and the results of the search in `urlParams`.
 * @param {MessageSource} source
 * @param {Record<string, string>} urlParams
 */
export function renderMessageBrowser(source, urlParams) {
  let conditions, paging;
  try {
    ({ conditions, paging } = parseSearch(urlParams));
  } catch (error) {
    return createElement(
      "section.card",
      {},
      renderSearchForm(urlParams, requestRender),
      renderError(error),
    );
  }
  const search = getSearch(
    { ...source.queueParams, ...conditions, ...paging },
    source.stats.join(),
  );
  return createElement(
    "section.card",
    {},
    renderSearchForm(urlParams, () => search.reload()),
    renderStaleNotice(search),
    renderToolbar(source, search, conditions),
    renderList(source, search),
    renderFooter(source, search),
    Boolean(search.error) && renderError(search.error),
  );
}

// Renders the findings of the server's diagnosis.

/** @import { Diagnosis, Finding } from "./api.js" */
import { createElement, requestRender } from "./dom.js";
import {
  capitalize,
  formatCount,
  formatDuration,
  formatQueueName,
  formatTime,
  getAgeSeconds,
} from "./format.js";
import { buildPageUrl } from "./router.js";

const MAX_COLLAPSED_COUNT = 5;

/** @type {Set<string>} The URLs of the pages whose list is expanded. */
const expandedPageUrls = new Set();

/** @param {Finding} finding */
function renderSubjectLink({ code, topic, channel, broker, shard }) {
  if (!topic) {
    const subject = shard === undefined ? (broker ?? "Cluster") : `Shard ${shard}`;
    return createElement("a", { href: buildPageUrl("brokers") }, subject);
  }
  const href = buildPageUrl("topic", { topic, channel, tab: code === "DeadLetters" ? "dead" : "" });
  return createElement("a", { href }, formatQueueName({ topic, channel }));
}

/** @param {Finding} finding @param {number} now */
function renderFinding(finding, now) {
  const { code, severity, topic, channel, broker, shard, since, problem, fix, command } = finding;
  const sinceText =
    since && ` Since ${formatTime(since)} (${formatDuration(getAgeSeconds(since, now))}).`;
  return createElement(
    `li.${severity}`,
    { "data-key": [code, topic, channel, broker, shard].join() },
    renderSubjectLink(finding),
    createElement(
      "div",
      {},
      createElement("p", {}, `${capitalize(problem)}.`, createElement("span.muted", {}, sinceText)),
      createElement("p.muted", {}, capitalize(fix)),
      command && createElement("code", {}, command),
    ),
  );
}

/**
 * Renders the findings that satisfy `isShown`. All but the most severe are collapsed at first.
 * @param {Diagnosis | Error | undefined} diagnosis Undefined until it has been fetched.
 * @param {number} now The server's time.
 * @param {(finding: Finding) => boolean} isShown
 */
export function renderFindings(diagnosis, now, isShown) {
  const attributes = { "aria-label": "Findings", "data-key": "findings" };
  if (diagnosis instanceof Error) {
    const item = createElement(
      "li.warning",
      {},
      `The diagnosis is unavailable. ${diagnosis.message}`,
    );
    return createElement("ul.card.findings", attributes, item);
  }
  const findings = diagnosis?.findings.filter(isShown) ?? [];
  const [url, collapsedCount] = [location.hash, findings.length - MAX_COLLAPSED_COUNT];
  const isExpanded = expandedPageUrls.has(url);
  const onclick = () => {
    if (!expandedPageUrls.delete(url)) expandedPageUrls.add(url);
    requestRender();
  };
  const omittedCount = isExpanded && diagnosis?.omitted_count;
  return createElement(
    "ul.card.findings",
    { ...attributes, hidden: !findings.length },
    findings
      .slice(0, isExpanded ? undefined : MAX_COLLAPSED_COUNT)
      .map((finding) => renderFinding(finding, now)),
    collapsedCount > 0 &&
      createElement(
        "li.findings-toggle",
        {},
        createElement(
          "button",
          { onclick, "aria-expanded": String(isExpanded) },
          isExpanded ? "Show fewer" : `Show ${formatCount(collapsedCount)} more`,
        ),
        omittedCount
          ? `Each topic's page has the ${formatCount(omittedCount)} that are not listed.`
          : "",
      ),
  );
}

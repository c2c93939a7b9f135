// Small components that several pages share.

/** @import { Channel, Queue } from "./api.js" */
/** @import { Attributes, Children } from "./dom.js" */
import { createElement } from "./dom.js";
import { formatCount } from "./format.js";
import { buildPageUrl } from "./router.js";

/**
 * Renders a link to the page of a topic or channel.
 * @param {Queue} queue
 * @param {string} text
 */
export const renderQueueLink = ({ topic, channel }, text) =>
  createElement("a", { href: buildPageUrl("topic", { topic, channel }) }, text);

/**
 * Renders the `declared`, `paused`, `topic paused`, `orphaned` and flow limit badges that apply to `queue`.
 * @param {Queue & Partial<Channel>} queue
 */
export const renderBadges = ({ declared, paused, paused_topic_depth, orphaned, limited_by }) => [
  declared &&
    createElement(
      "span.badge.declared",
      { title: "A Topic or Channel resource declares this" },
      "declared",
    ),
  paused && createElement("span.badge.warning", {}, "paused"),
  typeof paused_topic_depth === "number" &&
    createElement(
      "span.badge.warning",
      {},
      `topic paused, holds ${formatCount(paused_topic_depth)}`,
    ),
  orphaned && createElement("span.badge.warning", {}, "orphaned"),
  limited_by && createElement("span.badge", {}, `at ${limited_by}`),
];

/**
 * Renders a page's title and subtitle, with its action buttons on the right.
 * @param {Children} title
 * @param {Children} subtitle
 * @param {Children[]} buttons
 */
export const renderPageHeader = (title, subtitle, ...buttons) =>
  createElement(
    "div.page-header",
    {},
    createElement(
      "div",
      {},
      createElement("h1", {}, title),
      createElement("p.muted", {}, subtitle),
    ),
    createElement("div.buttons", {}, ...buttons),
  );

/**
 * Renders the placeholder for a view that has no data.
 * @param {string} title
 * @param {string} description
 * @param {string} [codeSnippet] A command or setting that the user can copy.
 */
export const renderEmptyState = (title, description, codeSnippet) =>
  createElement(
    "div.empty-state",
    {},
    createElement("h3", {}, title),
    createElement("p.muted", {}, description),
    codeSnippet && createElement("pre", {}, codeSnippet),
  );

/**
 * Renders a form control with its label.
 * @param {string} label
 * @param {Element} input
 */
export const renderField = (label, input) =>
  createElement("label.field", {}, createElement("span", {}, label), input);

/**
 * Renders a drop-down list.
 * @param {Attributes} attributes
 * @param {object} labels The text of each option, by value.
 * @param {string | undefined} selectedValue
 */
export const renderSelect = (attributes, labels, selectedValue) =>
  createElement(
    "select",
    attributes,
    Object.entries(labels).map(([value, label]) =>
      createElement("option", { value, selected: value === selectedValue }, label),
    ),
  );

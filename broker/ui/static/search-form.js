// The search form of the message browser. Its values are parameters of the page's URL.

/** @import { QueryParams } from "./request.js" */
import { createElement, readForm } from "./dom.js";
import { STATE_LABELS } from "./message-row.js";
import { buildPageUrl } from "./router.js";
import { parseTimeInput, renderTimeInput } from "./time-input.js";
import { renderField, renderSelect } from "./widgets.js";

const OPERATOR_LABELS = {
  contains: "contains",
  equals: "equals",
  matches: "matches regex",
  id: "has the id",
};
const ORDER_LABELS = { oldest: "oldest first", newest: "newest first" };
const PAGE_SIZE_LABELS = { 25: "25", 100: "100", 1000: "1,000" };
/** @type {Record<string, string>} */
const DEFAULT_VALUES = { operator: "contains", order: "oldest", limit: "100" };

/**
 * Converts the search in the URL to parameters of `api/messages`.
 * @param {Record<string, string>} urlParams
 * @returns {{conditions: QueryParams, paging: QueryParams}}
 * @throws {Error} If a value is invalid.
 */
export function parseSearch(urlParams) {
  const { operator, text, key, from, to, state, order, limit } = {
    ...DEFAULT_VALUES,
    ...urlParams,
  };
  if (!Object.hasOwn(OPERATOR_LABELS, operator)) throw new Error(`Unknown operator "${operator}".`);
  if (key && operator === "id") throw new Error("An id is not in a JSON field. Clear JSON field.");
  if (key && !text) throw new Error(`Enter the text to look for in the JSON field ${key}.`);
  const first = from && parseTimeInput("From", from).first;
  const last = to && parseTimeInput("To", to).last;
  if (Date.parse(first) > Date.parse(last)) throw new Error(`From (${from}) is after To (${to}).`);
  const condition =
    operator === "contains"
      ? { matches: text?.replace(/[\\.+*?()|[\]{}^$]/g, "\\$&") }
      : { [operator]: text };
  return {
    conditions: { ...condition, key, from: first, to: last, state },
    paging: { order, limit },
  };
}

/**
 * Makes a valid time independent of the day and of the time zone, so that the URL can be shared.
 * @param {string} text
 */
function toAbsoluteTime(text) {
  try {
    return parseTimeInput("", text).absoluteText;
  } catch {
    return text;
  }
}

/**
 * Renders the form, which navigates to the URL of its search.
 * @param {Record<string, string>} urlParams
 * @param {() => void} reload Called instead if the URL already has that search.
 */
export function renderSearchForm(urlParams, reload) {
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const { from, to, ...otherValues } = readForm(event.target);
    const changedValues = Object.entries(otherValues).filter(
      ([name, value]) => value !== DEFAULT_VALUES[name],
    );
    const { topic, channel, tab } = urlParams;
    const url = buildPageUrl("topic", {
      topic,
      channel,
      tab,
      ...Object.fromEntries(changedValues),
      from: toAbsoluteTime(from),
      to: toAbsoluteTime(to),
    });
    if (url === location.hash) reload();
    else location.hash = url;
  };
  const values = { ...DEFAULT_VALUES, ...urlParams };
  const renderChoice = (/** @type {string} */ name, /** @type {object} */ labels) =>
    renderSelect({ name }, labels, values[name]);
  return createElement(
    "form.search-form",
    { onsubmit, role: "search" },
    createElement(
      "div",
      {},
      renderField(
        "JSON field",
        createElement("input", {
          name: "key",
          value: values.key,
          placeholder: "entire body, or /user/id",
        }),
      ),
      renderField("Operator", renderChoice("operator", OPERATOR_LABELS)),
      renderField(
        "Text",
        createElement("input", { name: "text", value: values.text, type: "search" }),
      ),
    ),
    createElement(
      "div",
      {},
      renderField("From", renderTimeInput("from", values.from)),
      renderField("To", renderTimeInput("to", values.to)),
      renderField("State", renderChoice("state", { "": "any", ...STATE_LABELS })),
      renderField("Order", renderChoice("order", ORDER_LABELS)),
      renderField("Page size", renderChoice("limit", PAGE_SIZE_LABELS)),
      createElement("button.primary", {}, "Search"),
    ),
  );
}

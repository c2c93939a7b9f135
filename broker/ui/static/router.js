// Reads and builds the URL fragment, and restores the scroll position of each history entry.

/** @import { QueryParams } from "./request.js" */
import { encodeQuery } from "./request.js";

/** How long a page may take to load the content that its scroll position needs. */
const SCROLL_RESTORE_TIMEOUT_MS = 3000;

/** @type {Map<string, number>} */
const scrollTopByEntryId = new Map();
let renderedEntryId = "";
let scrollRestoreDeadline = 0;

/** Returns the page and the parameters in the URL. */
export function parseRoute() {
  const [page, ...query] = location.hash.slice(2).split("?");
  return { page, params: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

/**
 * Returns the URL fragment of `page`, such as `#/topic?topic=orders`.
 * @param {string} page
 * @param {QueryParams} params
 */
export const buildPageUrl = (page, params = {}) =>
  `#/${page}?${encodeQuery(params)}`.replace(/\?$/, "");

/**
 * Returns an id of the current history entry, which Back and Forward return to.
 * @returns {string}
 */
export function getHistoryEntryId() {
  if (!history.state) history.replaceState(crypto.randomUUID(), "");
  return history.state;
}

/**
 * Calls `render`. If the user has returned to an earlier history entry, restores its scroll position.
 * @param {() => void} render
 */
export function preserveScrollPosition(render) {
  const entryId = getHistoryEntryId();
  if (entryId !== renderedEntryId) {
    scrollTopByEntryId.set(renderedEntryId, scrollY);
    scrollRestoreDeadline = performance.now() + SCROLL_RESTORE_TIMEOUT_MS;
    renderedEntryId = entryId;
  }
  render();
  const top = scrollTopByEntryId.get(entryId);
  if (top === undefined || performance.now() > scrollRestoreDeadline) return;
  scrollTo({ top });
  if (scrollY >= top - 1) scrollRestoreDeadline = 0;
}

// The browser would restore the position before the page is rendered.
history.scrollRestoration = "manual";

// Loads the pages of a message search, and detects when they are out of date.

/** @import { Message } from "./api.js" */
/** @import { QueryParams } from "./request.js" */
import { requestRender } from "./dom.js";
import { ApiError, sendRequest } from "./request.js";
import { getHistoryEntryId } from "./router.js";

/** How many searches are kept for Back and Forward. Each may hold thousands of messages. */
const MAX_CACHED_SEARCH_COUNT = 3;
/** The stats may show a change this long after its request: a report interval, and then a poll. */
const STATS_DELAY_MS = 4000;

/** @type {Map<string, Search>} */
const searchByEntryId = new Map();
let lastMutationTime = -Infinity;
addEventListener("mutation", () => (lastMutationTime = performance.now()));

/** The results of one query. */
export class Search {
  /** @type {Message[]} */
  messages = [];
  /** @type {string | undefined} The token of the next page. */
  cursor;
  /** @type {unknown} */
  error;
  /** @type {Set<string>} The ids of the messages that are shown in full. */
  expandedIds = new Set();
  #query;
  /** @type {object | undefined} Identifies the load in progress, which a reload supersedes. */
  #pendingLoad;
  #reloadTime = -Infinity;
  #loadedFingerprint = "";
  #latestFingerprint = "";

  /** @param {QueryParams} query The parameters of `api/messages`. */
  constructor(query) {
    this.#query = query;
  }

  get isLoading() {
    return Boolean(this.#pendingLoad);
  }

  /** Whether the queue has changed since the first page was loaded. */
  get isStale() {
    return this.#loadedFingerprint !== this.#latestFingerprint;
  }

  /**
   * Records the queue's current stats. Reloads if the user's own action may have changed the results.
   * @param {string} fingerprint
   */
  update(fingerprint) {
    this.#latestFingerprint = fingerprint;
    const isAfterMutation = performance.now() < lastMutationTime + STATS_DELAY_MS;
    if (this.#reloadTime <= lastMutationTime || (this.isStale && isAfterMutation)) this.reload();
  }

  /** Replaces the results with as many pages as had been loaded. */
  reload() {
    [this.#reloadTime, this.#loadedFingerprint] = [performance.now(), this.#latestFingerprint];
    this.#loadPages([], undefined, this.messages.length);
  }

  /** Appends the next page, unless a load is in progress. */
  loadMore() {
    if (!this.isLoading && this.cursor) this.#loadPages(this.messages, this.cursor, 0);
  }

  /**
   * Loads one page from `cursor`, and further ones until there are `minCount` messages.
   * @param {Message[]} messages The results before `cursor`.
   * @param {string | undefined} cursor
   * @param {number} minCount
   */
  async #loadPages(messages, cursor, minCount) {
    const load = (this.#pendingLoad = {});
    let error;
    requestRender();
    try {
      do {
        const page = await sendRequest("GET", "messages", { ...this.#query, cursor });
        [messages, cursor] = [messages.concat(page.messages), page.next ?? undefined];
      } while (cursor && messages.length < minCount && load === this.#pendingLoad);
    } catch (cause) {
      // A dead-letter topic does not exist before its first message, so this is an empty result.
      if (!(cause instanceof ApiError && cause.code === "TOPIC_NOT_FOUND")) error = cause;
    }
    if (load !== this.#pendingLoad) return;
    Object.assign(this, { messages, cursor, error });
    this.#pendingLoad = undefined;
    requestRender();
  }
}

/**
 * Returns the search of the current history entry, and starts it with `query` if there is none.
 * @param {QueryParams} query
 * @param {string} fingerprint A text that changes with the messages of the searched queue.
 */
export function getSearch(query, fingerprint) {
  const entryId = getHistoryEntryId();
  const search = searchByEntryId.get(entryId) ?? new Search(query);
  searchByEntryId.delete(entryId);
  searchByEntryId.set(entryId, search);
  const [oldestEntryId] = searchByEntryId.keys();
  if (searchByEntryId.size > MAX_CACHED_SEARCH_COUNT) searchByEntryId.delete(oldestEntryId);
  search.update(fingerprint);
  return search;
}

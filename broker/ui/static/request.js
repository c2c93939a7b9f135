// Sends requests to the server's JSON API, and turns each failure into an error for the user.

import { capitalize } from "./format.js";

/** @typedef {Record<string, string | undefined>} QueryParams */

/** A change may read a whole log, and a read returns a partial page after two seconds. */
const TIMEOUT_SECONDS = { GET: 15, POST: 60 };

/** The admin token, if nsqd requires one. It is stored in memory only, so a reload clears it. */
export const credentials = { token: "" };

/** An error response from the server. `code` is its error code, such as `FORBIDDEN`. */
export class ApiError extends Error {
  /** @param {{message: string, detail?: string}} responseBody */
  constructor({ message, detail }) {
    super(capitalize(detail ?? message.toLowerCase().replaceAll("_", " ")));
    this.code = message;
  }
}

/**
 * Encodes `params` as a query string, omitting empty and undefined values.
 * @param {QueryParams} params
 */
export function encodeQuery(params) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(params)) if (value) query.set(name, value);
  return query.toString();
}

/**
 * Sends a request to `api/<path>` and returns the parsed JSON body, or null if the body is empty.
 * A POST ends with a `mutation` event, even if it fails, since it may have taken effect.
 * @param {"GET" | "POST"} method
 * @param {string} path
 * @param {QueryParams} params
 * @throws {ApiError} If the response status is not 2xx.
 * @throws {Error} If there is no valid response within `TIMEOUT_SECONDS`.
 */
export async function sendRequest(method, path, params) {
  const headers = new Headers(
    credentials.token ? { Authorization: `Bearer ${credentials.token}` } : {},
  );
  const signal = AbortSignal.timeout(TIMEOUT_SECONDS[method] * 1000);
  let response, body;
  try {
    response = await fetch(`api/${path}?${encodeQuery(params)}`, { method, headers, signal });
    body = JSON.parse((await response.text()) || "null");
  } catch (cause) {
    const timeoutText = signal.aborted ? ` within ${TIMEOUT_SECONDS[method]} seconds` : "";
    const effectText = method === "POST" ? " The change may still take effect." : "";
    throw new Error(`The server did not respond${timeoutText}.${effectText}`, { cause });
  } finally {
    if (method === "POST") dispatchEvent(new Event("mutation"));
  }
  if (!response.ok) throw new ApiError(body ?? { message: `status ${response.status}` });
  return body;
}

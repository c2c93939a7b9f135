// Text inputs for times. Unlike `datetime-local`, they accept a pasted time, and keep its precision.

import { createElement } from "./dom.js";
import { formatDateAndTime } from "./format.js";

const TIME_PATTERN =
  /^(?<date>\d{4}-\d\d-\d\d)?[T ]?(?<time>\d\d?:\d\d(:\d\d(\.\d{1,9})?)?)? ?(?<offset>Z|[+-]\d\d:\d\d)?$/;
/** A timestamp has 64 bits of nanoseconds, which last until 2554. */
const [MIN_YEAR, MAX_YEAR] = [1971, 2500];

/**
 * Renders an input for `parseTimeInput`.
 * @param {string} name
 * @param {string} [value]
 */
export const renderTimeInput = (name, value) =>
  createElement("input.time", {
    name,
    value,
    placeholder: "[YYYY-MM-DD] hh:mm[:ss]",
    autocomplete: "off",
  });

/**
 * Parses a date, a time of today, or both. The time zone is local unless `text` has an offset.
 * @param {string} label The name of the input, for the error.
 * @param {string} text
 * @returns {{first: string, last: string, absoluteText: string}} The first and the last nanosecond
 *   that `text` covers, in RFC 3339, and a text that means the same on any day and in any time zone.
 * @throws {Error} If `text` is invalid.
 */
export function parseTimeInput(label, text) {
  const groups = TIME_PATTERN.exec(text)?.groups ?? {};
  const date = groups.date ?? formatDateAndTime(new Date())[0];
  const time = groups.time?.replace(/^\d:/, "0$&") ?? "";
  const completeTime = (/** @type {string} */ template) => time + template.slice(time.length);
  const [firstTime, lastTime] = ["00:00:00.000000000", "23:59:59.999999999"].map(completeTime);
  const start = new Date(`${date}T${firstTime.slice(0, 8)}${groups.offset ?? ""}`);
  const year = start.getFullYear();
  // `Date` accepts February 31 and 24:00.
  const isValid =
    (groups.date || groups.time) &&
    year >= MIN_YEAR &&
    year <= MAX_YEAR &&
    new Date(date).toISOString().startsWith(date) &&
    !time.startsWith("24");
  if (!isValid)
    throw new Error(
      `${label}: expected a time such as 13:30, 13:30:15 or 2030-01-31 13:30, in a year from ${MIN_YEAR} to ${MAX_YEAR}, not "${text}".`,
    );
  const offset = groups.offset ?? formatUtcOffset(start);
  return {
    first: `${date}T${firstTime}${offset}`,
    last: `${date}T${lastTime}${offset}`,
    absoluteText: [date, time, offset].filter(Boolean).join(" "),
  };
}

/** @param {Date} date */
function formatUtcOffset(date) {
  const minutes = -date.getTimezoneOffset();
  const [, time] = new Date(Math.abs(minutes) * 60_000).toISOString().split("T");
  return `${minutes < 0 ? "-" : "+"}${time.slice(0, 5)}`;
}

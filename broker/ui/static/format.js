// Formats numbers, times and names for display.

/** @import { QueueId } from "./api.js" */

const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compactFormat = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumFractionDigits: 1,
});

/**
 * Formats a count in full below one million (`8,332`), and in compact notation above (`1.2M`).
 * @param {number} count
 */
export const formatCount = (count) => (count < 1e6 ? integerFormat : compactFormat).format(count);

/**
 * Formats `value` in compact notation, such as `8.3K`.
 * @param {number} value
 */
export const formatCompact = (value) => compactFormat.format(value);

/**
 * Formats a rate, such as `3.9/s`. NaN, an unknown rate, becomes a dash.
 * @param {number} perSecond
 */
export const formatRate = (perSecond) =>
  Number.isNaN(perSecond)
    ? "–"
    : `${compactFormat.format(perSecond < 10 ? perSecond : Math.round(perSecond))}/s`;

/**
 * Formats `count` followed by the singular or plural of `noun`, such as `3 topics`.
 * @param {number} count
 * @param {string} noun
 */
export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Formats a duration in at most two units, such as `1h 5m`.
 * @param {number} seconds
 */
export function formatDuration(seconds) {
  const [days, hours, minutes] = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60].map(
    Math.floor,
  );
  if (days) return `${days}d ${hours}h`;
  if (hours) return `${hours}h ${minutes}m`;
  if (minutes) return `${minutes}m ${Math.floor(seconds % 60)}s`;
  return seconds > 0 && seconds < 1 ? `${Math.ceil(seconds * 1000)}ms` : `${Math.floor(seconds)}s`;
}

/**
 * Formats a size in binary units, such as `1.5 MiB`.
 * @param {number} byteCount
 */
export function formatBytes(byteCount) {
  const exponent = Math.min(4, Math.floor(Math.log2(Math.max(byteCount, 1)) / 10));
  return `${Number((byteCount / 1024 ** exponent).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][exponent]}`;
}

/**
 * Formats the local date and time of `date` as `["2030-01-31", "09:00:00"]`.
 * @param {Date} date
 */
export function formatDateAndTime(date) {
  const localTime = new Date(date.getTime() - date.getTimezoneOffset() * 60_000);
  return localTime.toISOString().split(/[T.]/, 2);
}

/**
 * Formats a timestamp as local time, in a form that the time inputs accept. It includes the date
 * unless that is today.
 * @param {number} timestampNs
 */
export function formatTime(timestampNs) {
  const [date, time] = formatDateAndTime(new Date(timestampNs / 1e6));
  return date === formatDateAndTime(new Date())[0] ? time : `${date} ${time}`;
}

/**
 * Returns the seconds from `timestampNs` to `nowNs`, or 0 if `timestampNs` is missing or later.
 * @param {number | null | undefined} timestampNs
 * @param {number} nowNs
 */
export const getAgeSeconds = (timestampNs, nowNs) =>
  timestampNs ? Math.max(0, nowNs - timestampNs) / 1e9 : 0;

/**
 * Returns `topic / channel` for a channel, and `topic` for a topic.
 * @param {QueueId} queue
 */
export const formatQueueName = ({ topic, channel }) => (channel ? `${topic} / ${channel}` : topic);

/**
 * Returns `text` with its first letter in upper case.
 * @param {string} text
 */
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/**
 * Returns the text to display for a caught `error`.
 * @param {unknown} error
 */
export const formatError = (error) => (error instanceof Error ? error.message : String(error));

// Formats the body of a message as text, JSON or hex.

/** @import { Message } from "./api.js" */

/** @typedef {keyof typeof BODY_FORMAT_LABELS} BodyFormat */
export const BODY_FORMAT_LABELS = { auto: "Auto format", text: "Text", json: "JSON", hex: "Hex" };

const MAX_PREVIEW_LENGTH = 300;
/** Bounds the output for a deeply nested body. */
const MAX_INDENT_DEPTH = 20;
const CONTROL_CHARACTERS = /[^\P{Cc}\t\n\r]/gu;
const JSON_TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:]+/g;
const segmenter = new Intl.Segmenter();

/** @param {Message} message */
export const decodeBody = ({ body, body_base64 = "" }) =>
  body === undefined
    ? Uint8Array.from(atob(body_base64), (character) => character.charCodeAt(0))
    : new TextEncoder().encode(body);

/** @param {number} byte */
const formatHexByte = (byte) => byte.toString(16).padStart(2, "0");

/** @param {string} text */
const escapeControlCharacters = (text) =>
  text.replace(CONTROL_CHARACTERS, (character) => `\\x${formatHexByte(character.charCodeAt(0))}`);

/**
 * Indents `text`, or returns undefined if it is not JSON. `JSON.stringify` would round large
 * integers and reorder keys.
 * @param {string} text
 */
function indentJson(text) {
  try {
    JSON.parse(text);
  } catch {
    return undefined;
  }
  let depth = 0;
  const breakLine = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT_DEPTH))}`;
  const formatToken = (/** @type {string} */ token) => {
    const [isOpening, isClosing] = ["{[", "}]"].map(
      (brackets) => token.length === 1 && brackets.includes(token),
    );
    depth += Number(isOpening) - Number(isClosing);
    if (isOpening || token === ",") return token + breakLine();
    if (isClosing) return breakLine() + token;
    return token === ":" ? ": " : token;
  };
  return text.match(JSON_TOKENS)?.map(formatToken).join("");
}

/**
 * Formats the body of `message`. `auto`, and `json` for a body that is not JSON, select hex for
 * binary data and text otherwise.
 * @param {Message} message
 * @param {BodyFormat} format
 * @param {boolean} isExpanded Whether to return a long body in full.
 */
export function formatBody(message, format, isExpanded) {
  const { body } = message;
  const isBinary = body === undefined || body.search(CONTROL_CHARACTERS) >= 0;
  const isHex = format === "hex" || (format !== "text" && isBinary);
  const text = isHex
    ? Array.from(
        decodeBody(message).slice(0, isExpanded ? undefined : MAX_PREVIEW_LENGTH),
        formatHexByte,
      ).join(" ")
    : escapeControlCharacters(
        (format === "json" && body && indentJson(body)) ||
          (body ?? new TextDecoder().decode(decodeBody(message))),
      );
  const isLong = text.length > MAX_PREVIEW_LENGTH;
  return { text: isLong && !isExpanded ? truncateText(text) : text, isHex, isLong };
}

/**
 * Shortens `text` to at most `MAX_PREVIEW_LENGTH`, at the boundary of a displayed character.
 * @param {string} text
 */
function truncateText(text) {
  const segments = segmenter.segment(text.slice(0, 2 * MAX_PREVIEW_LENGTH));
  return `${text.slice(0, segments.containing(MAX_PREVIEW_LENGTH)?.index)}…`;
}

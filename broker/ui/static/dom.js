// Creates DOM elements. Strings become text nodes or attribute values, and are never parsed as HTML.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Child | Child[] | Child[][]} Children */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => unknown)>} Attributes */

const SVG_TAGS = ["svg", "path", "line"];

/**
 * Creates an HTML or SVG element.
 * @param {string} selector A tag name and its classes, such as `p.muted`.
 * @param {Attributes} attributes Functions become event handlers. False and undefined are omitted.
 * @param {Children[]} children Arrays are flattened. Falsy values other than 0 are omitted.
 */
export function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  for (const child of children.flat(2)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(String(child));
  }
  return element;
}

/** Schedules a render of the page for the next animation frame. */
export const requestRender = () => dispatchEvent(new Event("render"));

/**
 * Returns the element of `index.html` with the given `id`, which must exist.
 * @param {string} id
 */
export const getElementById = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Returns the values of `form` by name, without leading and trailing whitespace.
 * @param {EventTarget | null} form
 */
export function readForm(form) {
  const formData = new FormData(/** @type {HTMLFormElement} */ (form));
  return Object.fromEntries([...formData].map(([name, value]) => [name, String(value).trim()]));
}

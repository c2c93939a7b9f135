// Updates the document to match newly rendered elements. Nodes are reused, which preserves the
// focus, the text selection and input values. An element with `data-key` is matched by that
// attribute, wherever it has moved among its siblings, and any other node by its index.

/** @import { Attributes, Children } from "./dom.js" */
import { createElement } from "./dom.js";

const EVENT_HANDLER_NAMES = ["onclick", "oninput", "onsubmit", "onpointermove", "onpointerleave"];

/** @type {WeakMap<Element, {dependencies: unknown[], renderChildren: () => Children} | undefined>} */
const lazyContentByElement = new WeakMap();

/**
 * Creates an element whose children are rendered again only when one of `dependencies` changes.
 * @param {string} selector
 * @param {Attributes} attributes
 * @param {unknown[]} dependencies
 * @param {() => Children} renderChildren
 */
export function createLazyElement(selector, attributes, dependencies, renderChildren) {
  const element = createElement(selector, attributes);
  lazyContentByElement.set(element, { dependencies, renderChildren });
  return element;
}

/**
 * Updates the children of `parent` to match `children`.
 * @param {Element} parent
 * @param {Children} children
 */
export function patchChildren(parent, children) {
  const focusedElement = document.activeElement;
  patchChildNodes(parent, createElement("div", {}, children));
  // A node loses the focus when it is moved.
  if (focusedElement instanceof HTMLElement && focusedElement !== document.activeElement)
    focusedElement.focus({ preventScroll: true });
}

/**
 * Yields each child of `parent` with an id that matches it to a child of another rendering.
 * @param {Element} parent
 * @returns {Generator<[string, ChildNode]>}
 */
function* identifyChildren(parent) {
  const countByKey = new Map();
  for (const node of [...parent.childNodes]) {
    const key = node instanceof Element ? node.getAttribute("data-key") : null;
    countByKey.set(key, (countByKey.get(key) ?? 0) + 1);
    yield [`${countByKey.get(key)} ${node.nodeName} ${key}`, node];
  }
}

/** @param {Element} current @param {Element} desired */
function patchChildNodes(current, desired) {
  const oldNodes = new Map(identifyChildren(current));
  const newNodes = new Map(identifyChildren(desired));
  for (const [id, oldNode] of oldNodes) if (!newNodes.has(id)) oldNode.remove();
  let nextNode = current.firstChild;
  for (const [id, newNode] of newNodes) {
    const node = oldNodes.get(id) ?? newNode.cloneNode();
    if (node instanceof Element && newNode instanceof Element) patchElement(node, newNode);
    else if (node.nodeValue !== newNode.nodeValue) node.nodeValue = newNode.nodeValue;
    if (node === nextNode) nextNode = nextNode.nextSibling;
    else current.insertBefore(node, nextNode);
  }
}

/** @param {Element} current @param {Element} desired */
function patchElement(current, desired) {
  const lazyContent = lazyContentByElement.get(desired);
  const oldDependencies = lazyContentByElement.get(current)?.dependencies;
  if (oldDependencies?.every((value, index) => value === lazyContent?.dependencies[index])) return;
  lazyContentByElement.set(current, lazyContent);

  for (const name of current.getAttributeNames()) {
    if (!desired.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of desired.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
  for (const name of EVENT_HANDLER_NAMES) Reflect.set(current, name, Reflect.get(desired, name));
  patchChildNodes(
    current,
    lazyContent ? createElement("div", {}, lazyContent.renderChildren()) : desired,
  );
}

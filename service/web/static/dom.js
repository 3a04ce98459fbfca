// Builds elements and updates them in place. A string always becomes text, never markup.

/** @typedef {Node | string | null | undefined | false} Leaf */
/** @typedef {Leaf | Leaf[] | Leaf[][]} Child */
/** @typedef {string | number | boolean | null | ((event: any) => unknown)} Attribute */

const HANDLERS = ["onclick", "onchange"];

/** @param {Child[]} children */
const nodesOf = (children) => /** @type {(Node | string)[]} */ (children.flat(2).filter(Boolean));

/**
 * @template {Element} T
 * @param {T} element
 * @param {Record<string, Attribute>} attributes
 * @param {Child[]} children
 */
function furnish(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value !== null && value !== false) element.setAttribute(name, String(value));
  }
  element.append(...nodesOf(children));
  return element;
}

/** @type {(tag: string, attributes?: Record<string, Attribute>, ...all: Child[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...children) =>
  furnish(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Record<string, Attribute>, ...all: Child[]) => Element} */
export const svg = (tag, attributes = {}, ...children) =>
  furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const field = (id) => /** @type {HTMLInputElement} */ (byId(id));

/** @type {(old: Element, fresh: Element) => void} */
function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The content security policy allows styles only through the object model.
    if (name === "style") /** @type {HTMLElement} */ (old).style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(fresh, name));
}

/** @type {(parent: Node, wanted: Node[]) => void} */
function reconcile(parent, wanted) {
  wanted.forEach((fresh, i) => {
    const old = parent.childNodes[i];
    if (!old) {
      parent.appendChild(fresh);
    } else if (old.nodeName !== fresh.nodeName) {
      old.replaceWith(fresh);
    } else if (old instanceof Element && fresh instanceof Element) {
      const choice = fresh instanceof HTMLSelectElement ? fresh.value : null;
      copyAttributes(old, fresh);
      reconcile(old, [...fresh.childNodes]);
      if (old instanceof HTMLSelectElement && old.value !== choice) old.value = choice ?? "";
    } else if (old.nodeValue !== fresh.nodeValue) {
      old.nodeValue = fresh.nodeValue;
    }
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/**
 * Reuses the nodes that are there, so that a poll disturbs no focus, selection or scroll position.
 * @type {(parent: Element, ...children: Child[]) => void}
 */
export function fill(parent, ...children) {
  reconcile(parent, [...html("div", {}, ...children).childNodes]);
}

/** @type {(label: string, onclick: () => unknown, more?: Record<string, Attribute>) => Node} */
export const button = (label, onclick, more = {}) => html("button", { onclick, ...more }, label);

/**
 * @param {string} label
 * @param {string[][]} options Each is a value and its text.
 * @param {string} chosen
 * @param {(value: string) => void} choose
 */
export const select = (label, options, chosen, choose) =>
  html(
    "select",
    { "aria-label": label, onchange: (event) => choose(event.target.value) },
    options.map(([value, text]) => html("option", { value, selected: value === chosen }, text)),
  );

/** @type {(input: HTMLElement, action: () => unknown) => void} */
export function onEnter(input, action) {
  input.addEventListener("keydown", (event) => event.key === "Enter" && action());
}

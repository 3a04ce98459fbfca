// What is on show. It lives in the URL's fragment, so that a link or a reload brings it back.
import { html } from "./dom.js";

/**
 * @typedef {"run" | "rank" | "rows" | "filter" | "only" | "folded" | "first" | "last" | "tensor" |
 *   "role" | "step" | "slice" | "as" | "warnings" | "attempt" | "measure" | "scalar" |
 *   "versus"} Key
 * @typedef {Partial<Record<Key, string | number | null>>} Change Null and "" remove a key.
 */

const current = () => new URLSearchParams(location.hash.slice(1));

/** @param {Key} key */
export const text = (key) => current().get(key);

/** @param {Key} key */
export function integer(key) {
  const value = text(key) ?? "";
  return /^-?\d{1,15}$/.test(value) ? Number(value) : null;
}

/** @param {Change} change */
function hrefWith(change) {
  const view = current();
  for (const [key, value] of Object.entries(change)) {
    if (value === null || value === "") view.delete(key);
    else view.set(key, String(value));
  }
  return `#${view}`;
}

/**
 * @param {Change} change
 * @param {{transient?: boolean}} options A transient change adds nothing to the Back button.
 */
export function go(change, { transient = false } = {}) {
  const href = hrefWith(change);
  if (href === (location.hash || "#")) return;
  if (transient) history.replaceState(null, "", href);
  else history.pushState(null, "", href);
  dispatchEvent(new Event("hashchange"));
}

/** @typedef {{tensor: string, role?: string | null, rank?: number, step?: number}} Place */

/** @type {(place: Place) => Change} */
export const showing = ({ tensor, role = null, rank, step }) => ({
  tensor,
  role,
  slice: null,
  ...(rank === undefined ? {} : { rank }),
  ...(step === undefined ? {} : { step }),
});

/** @type {(place: Place, more?: Change) => HTMLElement} */
export const tensorLink = (place, more = {}) =>
  html("a", { class: "name", href: hrefWith({ ...showing(place), ...more }) }, place.tensor);

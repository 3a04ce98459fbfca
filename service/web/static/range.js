// The range of steps that the map and the chart show.
import { clamp } from "./format.js";
import * as view from "./view.js";

/** @typedef {{first: number, last: number}} Range */

/** @type {(whole: Range) => Range} */
export function shownRange(whole) {
  const first = clamp(view.integer("first") ?? whole.first, whole.first, whole.last);
  return { first, last: clamp(view.integer("last") ?? whole.last, first, whole.last) };
}

/**
 * An end that is the run's own is left open, so that it follows a run that goes on.
 * @type {(whole: Range, range: Range) => void}
 */
export function showRange(whole, { first, last }) {
  view.go({ first: first > whole.first ? first : null, last: last < whole.last ? last : null });
}

/**
 * @param {Range} whole
 * @param {number} factor
 * @param {number} [centre]
 */
export function zoom(whole, factor, centre) {
  const shown = shownRange(whole);
  const length = clamp(
    Math.ceil((shown.last - shown.first + 1) / factor),
    1,
    whole.last - whole.first + 1,
  );
  const start = Math.round((centre ?? (shown.first + shown.last) / 2) - (length - 1) / 2);
  const first = clamp(start, whole.first, whole.last - length + 1);
  showRange(whole, { first, last: first + length - 1 });
}

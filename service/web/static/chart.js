// One tensor's min, max, mean and deviation over time, against the limits of its dtype.
import { svg } from "./dom.js";
import { number } from "./format.js";
import { nonFiniteCounts, statistic } from "./pill.js";

/** @typedef {import("./types.js").Row} Row */

const [WIDTH, HEIGHT] = [376, 190];
const [LEFT, RIGHT, TOP, BOTTOM] = [46, WIDTH - 4, 14, HEIGHT - 20];
const SERIES = /** @type {const} */ ([
  ["deviation", "deviation"],
  ["min", "extreme"],
  ["max", "extreme"],
  ["mean", "mean"],
]);
// A limit that is this far above the data gets a fixed margin, rather than flatten it.
const FAR = 1.25;

/**
 * A scale that is linear near zero and logarithmic beyond, on both sides.
 * @type {(rows: Row[], largest: number | null) =>
 *   {y: (value: number) => number, ticks: number[], limits: number[]}}
 */
function verticalScale(rows, largest) {
  const extremes = rows.map((row) => [statistic(row, "min") ?? 0, statistic(row, "max") ?? 0]);
  const sizes = extremes
    .map(([min, max]) => Math.max(-min, max))
    .filter((size) => size > 0 && size < Infinity);
  const peak = sizes.length > 0 ? Math.max(...sizes) : 1;
  const knee = 10 ** Math.floor(Math.log10(Math.max(Math.min(peak, ...sizes), 1e-300)));
  const bend = (/** @type {number} */ value) =>
    Math.sign(value) * (Math.log10(Math.abs(value) + knee) - Math.log10(knee));
  const signed = extremes.some(([min]) => min < 0);
  const reach = Math.min(bend(largest ?? Infinity), FAR * bend(peak));
  const floor = signed ? -reach : 0;
  const y = (/** @type {number} */ value) =>
    BOTTOM - ((BOTTOM - TOP) * (Math.max(floor, Math.min(reach, bend(value))) - floor)) /
      (reach - floor);
  const ticks = [0];
  for (let tick = knee; tick <= peak; tick *= 10) {
    if (y(ticks[ticks.length - 1]) - y(tick) >= 16 && y(tick) - TOP >= 12) ticks.push(tick);
  }
  const mirrored = (/** @type {number[]} */ values) =>
    signed ? [...values, ...values.filter(Boolean).map((value) => -value)] : values;
  return { y, ticks: mirrored(ticks), limits: mirrored(largest ? [largest] : []) };
}

/**
 * @param {Row[]} rows In the order of steps; at least one.
 * @param {number | null} largest
 * @param {number | undefined} step The one to mark.
 * @param {(step: number) => void} choose
 */
export function chart(rows, largest, step, choose) {
  const [first, last] = [rows[0].step, rows[rows.length - 1].step];
  const x = (/** @type {number} */ at) =>
    LEFT + (RIGHT - LEFT) * (first === last ? 0.5 : (at - first) / (last - first));
  const { y, ticks, limits } = verticalScale(rows, largest);
  /** @type {(left: number, top: number, anchor: string, words: string) => Element} */
  const label = (left, top, anchor, words) =>
    svg("text", { x: left, y: top, "text-anchor": anchor }, words);
  /** @type {(kind: string) => (value: number) => Element[]} */
  const level = (kind) => (value) => [
    svg("path", { class: kind, d: `M${LEFT} ${y(value)}H${RIGHT}` }),
    label(LEFT - 5, y(value) + 3, "end", number(value)),
  ];
  const lines = SERIES.map(([name, kind]) => {
    const values = rows.map((row) => statistic(row, name));
    const moves = values.map((value, i) => {
      if (value === null || Number.isNaN(value)) return "";
      const joined = i > 0 && values[i - 1] !== null && !Number.isNaN(values[i - 1]);
      return `${joined ? "L" : "M"}${x(rows[i].step).toFixed(1)} ${y(value).toFixed(1)}h0`;
    });
    return svg("path", { class: kind, d: moves.join("") });
  });
  const bad = rows.filter(nonFiniteCounts).map((row) => {
    const mark = { x: x(row.step) - 1.5, y: BOTTOM + 3, width: 3, height: row.nan ? 6 : 3 };
    return svg("rect", { class: row.nan ? "has-nan" : "has-inf", ...mark });
  });
  /** @param {MouseEvent & {currentTarget: Element}} event */
  function onclick({ clientX, currentTarget }) {
    const box = currentTarget.getBoundingClientRect();
    const distance = (/** @type {Row} */ row) =>
      Math.abs(x(row.step) - ((clientX - box.left) * WIDTH) / box.width);
    choose(rows.reduce((best, row) => (distance(row) < distance(best) ? row : best)).step);
  }
  const marked = step !== undefined && first <= step && step <= last;
  const summary = `Min, max, mean and deviation from step ${first} to step ${last}`;
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": summary,
      onclick },
    ticks.map(level("grid")),
    limits.map(level("limit")),
    limits.length > 0 && label(LEFT, TOP - 5, "start", `${rows[rows.length - 1].dtype} limit`),
    marked && svg("path", { class: "now", d: `M${x(step)} ${TOP}V${BOTTOM}` }),
    lines,
    bad,
    label(LEFT, HEIGHT - 2, "start", String(first)),
    label((LEFT + RIGHT) / 2, HEIGHT - 2, "middle", "min and max, mean, deviation (dotted)"),
    label(RIGHT, HEIGHT - 2, "end", String(last)),
  );
}

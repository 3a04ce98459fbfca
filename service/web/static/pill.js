// The six-part pill, as a bar and as figures.
import { html } from "./dom.js";
import { grouped, number } from "./format.js";

/** @typedef {import("./types.js").Row} Row */
/** @typedef {[import("./types.js").Part, string][]} Parts */

/** @type {Parts} */
const PARTS = [
  ["nan", "NaN"],
  ["neg_inf", "-Inf"],
  ["negative", "< 0"],
  ["zero", "0"],
  ["positive", "> 0"],
  ["pos_inf", "+Inf"],
];
const NON_FINITE = [PARTS[0], PARTS[1], PARTS[5]];

/** @type {(row: Row, parts: Parts) => string} */
const countsOf = (row, parts) =>
  parts
    .filter(([part]) => row[part])
    .map(([part, label]) => `${grouped(row[part] ?? 0)} ${label}`)
    .join(", ");

/** @param {Row} row */
export const nonFiniteCounts = (row) => countsOf(row, NON_FINITE);

const STATISTICS = /** @type {const} */ (["min", "max", "mean", "deviation", "norm", "RMS"]);

/**
 * Null where the tensor had no finite value to take it from.
 * @type {(row: Row, name: typeof STATISTICS[number]) => number | null}
 */
export function statistic(row, name) {
  const finite = (row.negative ?? 0) + (row.zero ?? 0) + (row.positive ?? 0);
  if (finite === 0) return null;
  const deviation = Math.sqrt(Number(row.variance));
  const rms = Math.hypot(deviation, Number(row.mean));
  if (name === "norm") return rms * Math.sqrt(finite);
  if (name === "RMS") return rms;
  return name === "deviation" ? deviation : Number(row[name]);
}

/** @param {Row} row */
export function pillBar(row) {
  const label = countsOf(row, PARTS) || "no pill";
  const shares = PARTS.filter(([part]) => row[part]).map(([part]) => {
    const share = html("i", { class: part });
    share.style.flexGrow = String((100 * (row[part] ?? 0)) / (row.count ?? row[part] ?? 1));
    return share;
  });
  return html("div", { class: "pill", role: "img", "aria-label": label, title: label }, shares);
}

/** @param {Row} row */
export function pillFigures(row) {
  const counts = PARTS.map(([part, label], i) => {
    const count = row[part];
    const harm = count && NON_FINITE.includes(PARTS[i]);
    const shown = count === null || count >= 1e6 ? number(count) : grouped(count);
    return html(
      "div",
      {},
      html("dt", {}, html("i", { class: `swatch ${part}` }), label),
      html("dd", { class: harm ? "harm" : null, title: count }, shown),
    );
  });
  const statistics = STATISTICS.map((name) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, number(statistic(row, name)))),
  );
  return [counts, statistics].map((figures) => html("dl", { class: "figures" }, figures));
}

// Curves above the map, on its axis: the loss, the gradients' norm, the rate, and one more scalar.
import { Refusal, ask, oneAtATime } from "./api.js";
import { byId, fill, select, svg } from "./dom.js";
import { number } from "./format.js";
import * as view from "./view.js";

/** @typedef {import("./types.js").Curve} Curve */
/** @typedef {import("./types.js").Scene} Scene */
/** @typedef {import("./map_paint.js").Picture} Picture */
/** @typedef {import("./map_cells.js").Query} Query */

const HEIGHTS = { loss: 64, gradient_norm: 44, learning_rate: 30, scalar: 44 };
const MARKS_HEIGHT = 16;
const GAP = 8;
const LOG_FROM_RATIO = 20;
const CUT_AT_RATIO = 30;
const CHARACTER_WIDTH = 6.6;
const RANGE_WIDTH = 56;

/** @type {{scene: Scene, query: Query, done: () => void} | null} */
let wanted = null;
/** @type {{scene: Scene | null, question: string, own: Curve[], other: Curve[]}} */
let loaded = { scene: null, question: "", own: [], other: [] };

/** @param {Scene} scene */
const overlaid = (scene) => scene.others.find(({ name }) => name === view.text("versus"));

const fetchCurves = oneAtATime(async () => {
  if (!wanted) return;
  const { scene, query, done } = wanted;
  const versus = overlaid(scene);
  const question = JSON.stringify([query, versus?.name]);
  if (loaded.scene === scene && loaded.question === question) return;
  const own = (await ask("page/curves", query)).curves;
  let other = [];
  try {
    const rank = versus?.ranks.find((each) => each === query.rank);
    const theirs = { ...query, run: versus?.name, rank, attempt: null };
    if (versus) other = (await ask("page/curves", theirs)).curves;
  } catch (error) {
    if (!(error instanceof Refusal)) throw error; // It has just been deleted.
  }
  loaded = { scene, question, own, other };
  done();
});

/** @type {(scene: Scene, query: Query, done: () => void) => Promise<void>} */
export function loadCurves(scene, query, done) {
  if (loaded.scene?.run.name !== scene.run.name) {
    loaded = { scene: null, question: "", own: [], other: [] };
  }
  wanted = { scene, query, done };
  return fetchCurves();
}

/** The loss, the gradients' norm and the rate; and the chosen scalar, or a validation loss. */
function shownCurves() {
  const usual = loaded.own.filter(
    ({ kind }, i) => kind !== "scalar" && kind !== loaded.own[i - 1]?.kind,
  );
  const rest = loaded.own.filter((curve) => !usual.includes(curve));
  const name = view.text("scalar");
  const isChosen = (/** @type {Curve} */ each) =>
    name === null ? /(val|eval).*loss/i.test(each.name) : each.name === name;
  return { shown: [...usual, ...rest.filter(isChosen).slice(0, 1)], rest };
}

/**
 * An explosion is cut off, since it would flatten what led to it.
 * @type {(curves: Curve[]) => {low: number, high: number, isCut: boolean}}
 */
function rangeOf(curves) {
  const values = curves.flatMap(({ points }) => points.map(([, value]) => value));
  const usual = Math.max(...values.slice(0, 1), values.sort((a, b) => a - b)[values.length >> 2]);
  const [low, high] = [values[0], values[values.length - 1]];
  const isCut = low > 0 && curves[0].kind !== "learning_rate" && high > CUT_AT_RATIO * usual;
  return { low, high: isCut ? CUT_AT_RATIO * usual : high, isCut };
}

/** @type {(low: number, high: number, top: number, height: number) => (value: number) => number} */
function scaleOf(low, high, top, height) {
  const bend = low > 0 && high > LOG_FROM_RATIO * low ? Math.log : Number;
  const range = bend(high) - bend(low);
  return (value) =>
    top + height * (range > 0 ? Math.max(0, bend(high) - bend(value)) / range : 0.5);
}

/** @type {(text: string, room: number) => string} */
function ending(text, room) {
  const most = Math.floor(room / CHARACTER_WIDTH);
  return text.length <= most ? text : `…${text.slice(1 - Math.max(2, most))}`;
}

/** @type {(curve: Curve, top: number, picture: Picture) => Element} */
function strip(curve, top, { frame, columns, cursor }) {
  const height = HEIGHTS[curve.kind];
  const twin = loaded.other.find(
    ({ kind, name }) => kind === curve.kind && (kind !== "scalar" || name === curve.name),
  );
  const { low, high, isCut } = rangeOf(twin ? [curve, twin] : [curve]);
  const y = scaleOf(low, high, top, height);
  /** @type {(each: Curve, kind: string) => Element} */
  const line = ({ points }, kind) => {
    const corners = points.map(([step, value]) => `${frame.xOfStep(step)} ${y(value).toFixed(1)}`);
    return svg("path", { class: kind, d: `M${corners.join("L")}h0` });
  };
  const pointed = columns[cursor?.column ?? -1];
  const there = pointed && curve.points.filter(([at]) => pointed.first <= at && at <= pointed.last);
  const name = curve.name || "gradients' norm";
  /** @type {(text: string, at: number) => Element} */
  const bound = (text, at) => svg("text", { x: frame.left - 6, y: at, "text-anchor": "end" }, text);
  return svg(
    "g",
    { role: "img", "aria-label": `${name}, from ${number(low)} to ${number(high)}` },
    svg("rect", { x: frame.left, y: top - 2, width: frame.plotWidth, height: height + 4 }),
    svg("text", { class: "label", x: 0, y: top + 10 }, ending(name, frame.left - RANGE_WIDTH)),
    there?.length > 0 &&
      svg("text", { x: 0, y: top + 25 }, number(Math.max(...there.map(([, value]) => value)))),
    bound((isCut ? "≥ " : "") + number(high), top + 8),
    low < high && bound(number(low), top + height),
    twin && line(twin, "other"),
    line(curve, "own"),
  );
}

/** @type {(scene: Scene, height: number, picture: Picture) => Element[]} */
function marks({ diagnosis: { origin, verdict, warnings }, listing }, height, { frame, columns }) {
  const events = [
    ...(origin ? [{ step: origin.step, label: verdict, kind: "failure" }] : []),
    ...warnings
      .filter(({ cause }) => !cause)
      .map(({ step, kind }) => ({ step, label: kind.replace("_", " "), kind: "warning" })),
    ...listing.segments
      .slice(1)
      .map(({ attempt, first }) => ({ step: first, label: `attempt ${attempt}`, kind: "restart" })),
  ].filter(({ step }) => columns[0].first <= step && step <= columns[columns.length - 1].last);
  /** @type {number[][]} */
  const taken = [];
  return events.map(({ step, label, kind }) => {
    const x = frame.xOfStep(step);
    const width = (label.length + 1) * CHARACTER_WIDTH;
    // The label goes to whichever side has room, if either has.
    const left = [x + 4, x - width].find(
      (at) => at + width <= frame.width && taken.every(([a, b]) => at >= b || at + width <= a),
    );
    if (left !== undefined) taken.push([left, left + width]);
    return svg(
      "g",
      { class: kind },
      svg("title", {}, `${label}, step ${step}`),
      svg("path", { d: `M${x} 2V${height}` }),
      left !== undefined && svg("text", { x: left, y: 10 }, label),
    );
  });
}

/** @type {(scene: Scene, picture: Picture) => void} */
export function drawCurves(scene, picture) {
  const { frame, columns, cursor } = picture;
  const { shown, rest } = shownCurves();
  const scalars = [["-", "No other scalar"], ...rest.map(({ name }) => [name, name])];
  const chosen = rest.find((curve) => shown.includes(curve))?.name ?? "-";
  const runs = [["", "No overlay"], ...scene.others.map(({ name }) => [name, `Overlay ${name}`])];
  fill(
    byId("curve-choices"),
    rest.length > 0 && select("Scalar", scalars, chosen, (scalar) => view.go({ scalar })),
    shown.length > 0 &&
      scene.others.length > 0 &&
      select("Overlay", runs, overlaid(scene)?.name ?? "", (versus) => view.go({ versus })),
  );
  if (shown.length === 0 || columns.length === 0) {
    fill(byId("curves"));
    return;
  }
  const tops = [MARKS_HEIGHT];
  for (const { kind } of shown) tops.push(tops[tops.length - 1] + HEIGHTS[kind] + GAP);
  const height = tops[shown.length] - GAP / 2;
  const pointer = cursor && cursor.column >= 0 && `M${frame.x(cursor.column + 0.5)} 14V${height}`;
  fill(
    byId("curves"),
    svg(
      "svg",
      { width: frame.width, height },
      shown.map((curve, i) => strip(curve, tops[i], picture)),
      marks(scene, height, picture),
      pointer && svg("path", { class: "pointer", d: pointer }),
    ),
  );
}

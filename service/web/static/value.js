// A kept value, sliced, as a grid of numbers or as an image.
import { Refusal, ask, urlOf } from "./api.js";
import { button, byId, field, fill, html } from "./dom.js";
import { number } from "./format.js";
import { ramp, rgbOf, shadeOfShare } from "./palette.js";
import * as view from "./view.js";

/** @typedef {import("./types.js").Kept} Kept */
/** @typedef {import("./types.js").Figure} Figure */
/** @typedef {{slice_shape: number[], elements: (Figure | Figure[])[]}} Slice */

const GRID_SIDE = 64;
const IMAGE_SIDE = 512;

const canvas = /** @type {HTMLCanvasElement} */ (byId("value-image"));
let shown = "";

/** @param {number[]} shape */
const isColour = (shape) => shape.length >= 3 && shape[shape.length - 1] === 3;

/**
 * The first plane, cut to a size that can be shown.
 * @type {(shape: number[], image: boolean) => string}
 */
function defaultSlice(shape, image) {
  const side = image ? IMAGE_SIDE / (isColour(shape) ? 2 : 1) : GRID_SIDE;
  const leading = shape.length - (image && isColour(shape) ? 3 : 2);
  const whole = (/** @type {number} */ size) => (size > side ? `:${side}` : ":");
  return shape.map((size, axis) => (axis < leading && size > 0 ? "0" : whole(size))).join(", ");
}

/** @param {Figure | Figure[]} element A complex one is a pair. */
function cell(element) {
  const parts = [element].flat();
  const harm = parts.some((part) => !Number.isFinite(Number(part)));
  const words = parts.map((part) => (Number.isInteger(part) && Math.abs(Number(part)) < 1e15
    ? String(part)
    : number(part)));
  const text = parts.length > 1 ? `${words.join("+").replace("+-", "-")}j` : words[0];
  return html("td", { class: harm ? "harm" : null, title: parts.join(", ") }, text);
}

/** @param {Slice} slice */
function grid({ slice_shape: shape, elements }) {
  const width = shape[shape.length - 1] ?? 1;
  const height = elements.length / width;
  const indices = (/** @type {number} */ size) => [...Array(Math.min(size, GRID_SIDE)).keys()];
  const heads = indices(width).map((x) => html("th", {}, String(x)));
  const lines = indices(height).map((y) => {
    const cells = indices(width).map((x) => cell(elements[y * width + x]));
    return html("tr", {}, html("th", {}, String(y)), cells);
  });
  const cut = `The first ${GRID_SIDE} rows and columns. Slice it to see others.`;
  return [
    html("table", {}, html("tr", {}, html("th"), heads), lines),
    Math.max(width, height) > GRID_SIDE && html("p", { class: "faint" }, cut),
  ];
}

/**
 * Draws on the canvas, and returns its caption.
 * @param {Slice} slice
 */
function image({ slice_shape: shape, elements }) {
  const values = elements.map((element) =>
    Array.isArray(element) ? Math.hypot(...element.map(Number)) : Number(element),
  );
  const finite = values.filter(Number.isFinite);
  const min = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const max = finite.reduce((a, b) => Math.max(a, b), -Infinity);
  const share = (/** @type {number} */ value) => (value - min) / (max - min || 1);
  const channels = isColour(shape) ? 3 : 1;
  const width = shape[shape.length - (isColour(shape) ? 2 : 1)] ?? 1;
  const pixels = new ImageData(width, values.length / channels / width);
  const [shades, nan, inf] = [ramp(), rgbOf("nan"), rgbOf("pos_inf")];
  for (let i = 0; i * channels < values.length; i++) {
    const own = values.slice(i * channels, (i + 1) * channels);
    let rgb = channels > 1 ? own.map((v) => 255 * share(v)) : shades[shadeOfShare(share(own[0]))];
    if (!own.every(Number.isFinite)) rgb = own.some(Number.isNaN) ? nan : inf;
    pixels.data.set([...rgb, 255], 4 * i);
  }
  Object.assign(canvas, { width: pixels.width, height: pixels.height });
  canvas.getContext("2d")?.putImageData(pixels, 0, 0);
  const range = finite.length > 0 ? `From ${number(min)} to ${number(max)}; ` : "";
  return html("p", { class: "faint" }, `${range}${values.length - finite.length} not finite.`);
}

/** @type {(query: import("./api.js").Query, asImage: boolean) => Node[]} */
function tools(query, asImage) {
  const choices = ["Grid", "Image"].map((label, i) =>
    button(label, () => view.go({ as: i ? "image" : null }, { transient: true }), {
      "aria-pressed": String(asImage === Boolean(i)),
    }),
  );
  const href = urlOf("api/value", { ...query, format: "npy" });
  return [
    html("span", { class: "segments" }, choices),
    html("a", { href, download: "value.npy" }, "Save"),
  ];
}

/**
 * Shows the value of that step if it is kept, or else the newest.
 * @param {{run: string, rank: number, name: string, role: string | null,
 *   step: number | null} | null} wanted
 */
export async function showValue(wanted) {
  /** @type {Kept[]} */
  const all = wanted ? await ask("api/values") : [];
  const own = all
    .filter(({ run, rank }) => run === wanted?.run && rank === wanted.rank)
    .filter(({ tensor, role }) => tensor === wanted?.name && role === (wanted.role ?? role))
    .sort((a, b) => b.step - a.step || b.order - a.order);
  const kept = own.find(({ step }) => step === wanted?.step) ?? own[0];
  byId("value").hidden = !kept;
  if (!kept) return;

  const { run, rank, step, order, tensor, role, shape } = kept;
  const query = { run, rank, step, order, tensor, role };
  const asImage = view.text("as") === "image";
  const slice = view.text("slice") ?? defaultSlice(shape, asImage);
  const question = JSON.stringify([query, slice, asImage]);
  if (question === shown) return;
  fill(byId("value-title"), `Value at step ${step}`);
  fill(byId("value-tools"), tools(query, asImage));
  if (document.activeElement !== field("slice")) field("slice").value = slice;
  try {
    /** @type {Slice} */
    const answer = await ask("api/value", { ...query, slice });
    const empty = answer.elements.length === 0;
    canvas.hidden = empty || !asImage;
    fill(byId("value-grid"), empty ? "No elements." : (asImage ? image : grid)(answer));
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    canvas.hidden = true;
    fill(byId("value-grid"), html("p", { class: "harm", role: "alert" }, error.message));
  }
  shown = question;
}

field("slice").onchange = () => view.go({ slice: field("slice").value }, { transient: true });

// Draws the part of the map that is in sight.
import { clamp } from "./format.js";
import { AXIS_HEIGHT } from "./map_frame.js";
import { readPalette } from "./palette.js";

/** @typedef {{row: number, column: number}} Spot Either is -1 if it is not on the map. */

/**
 * @typedef {object} Picture
 * @property {import("./map_frame.js").Frame} frame
 * @property {import("./scopes.js").MapRow[]} rows
 * @property {import("./types.js").Column[]} columns
 * @property {Map<string, import("./types.js").Cells>} cells By a row's key.
 * @property {import("./measures.js").Measure} measure
 * @property {import("./types.js").Segment[]} segments
 * @property {Spot} origin
 * @property {Spot} chosen
 * @property {Spot | null} cursor
 * @property {number[] | null} brush The two columns between which the pointer is dragged.
 */

/** @typedef {(context: CanvasRenderingContext2D, picture: Picture) => void} Layer */

const NAN_BIT = 1;
const TALL_ROW = 10;
const INDENT = 12;
const LABEL_HEIGHT = 13;
const SECTION_WIDTH = 106;

let palette = readPalette();
// Kept between frames, so that moving the cursor repaints no cell.
const cellLayer = document.createElement("canvas");
/** @type {unknown[]} */
let cellLayerOf = [];

export function reloadPalette() {
  palette = readPalette();
}

/**
 * Cuts from the front, since a name's end is what tells it from its neighbours.
 * @type {(context: CanvasRenderingContext2D, text: string, room: number) => string}
 */
function shortened(context, text, room) {
  const { width } = context.measureText(text);
  if (width <= room) return text;
  return `…${text.slice(-Math.max(1, Math.floor((text.length * room) / width) - 1))}`;
}

/**
 * Neighbours that look alike are one rectangle, since a map has tens of thousands of cells.
 * @param {CanvasRenderingContext2D} context
 * @param {Picture["frame"]} frame
 * @param {number} row
 * @param {(string | CanvasPattern | null)[]} styles One for each column.
 */
function fillRow(context, frame, row, styles) {
  const y = frame.y(row);
  const height = Math.max(1, frame.y(row + 1) - y - (frame.rowHeight >= TALL_ROW ? 1 : 0));
  let start = 0;
  styles.forEach((style, c) => {
    if (style === styles[c + 1]) return;
    if (style) {
      context.fillStyle = style;
      context.fillRect(frame.x(start), y, frame.x(c + 1) - frame.x(start), height);
    }
    start = c + 1;
  });
}

/**
 * Between a tensor's records the last one stands in, paler.
 * @param {(number | null)[]} magnitudes
 * @param {(magnitude: number) => number} shade
 */
function groundsOf(magnitudes, shade) {
  const end = magnitudes.map((magnitude) => magnitude !== null).lastIndexOf(true);
  let held = -1;
  return magnitudes.map((magnitude, c) => {
    if (magnitude === null) return held >= 0 && c < end ? palette.paleShades[held] : null;
    held = shade(magnitude);
    return palette.shades[held];
  });
}

/** @type {Layer} */
function paintCells(context, { frame, rows, cells, measure }) {
  const expected = frame.rowHeight >= TALL_ROW ? palette.expected : palette.faintlyExpected;
  for (let r = frame.firstRow; r < frame.endRow; r++) {
    const row = cells.get(rows[r].key);
    if (!row || rows[r].fold === "open") continue;
    const textures = row.harmful.map((kinds, c) => {
      if (kinds) return kinds & NAN_BIT ? palette.nan : palette.inf;
      return row.expected[c] ? expected : null;
    });
    fillRow(context, frame, r, groundsOf(row.magnitude, measure.shade));
    fillRow(context, frame, r, textures);
  }
}

/** @type {Layer} */
function paintRowLabels(context, { frame, rows, chosen }) {
  for (let r = frame.firstRow; r < frame.endRow; r++) {
    const { label, depth, fold, tensors } = rows[r];
    const x = depth * INDENT;
    const y = frame.y(r) + frame.rowHeight / 2;
    if (fold) {
      const corners = fold === "open" ? [[0, -2], [8, -2], [4, 3]] : [[2, -4], [7, 0], [2, 4]];
      context.beginPath();
      for (const [dx, dy] of corners) context.lineTo(x + dx, y + dy);
      context.fillStyle = palette.faint;
      context.fill();
    }
    context.font = fold && depth === 0 ? `600 12px ${palette.sans}` : `11.5px ${palette.mono}`;
    context.fillStyle = r === chosen.row ? palette.link : palette.ink;
    const text = fold === "folded" ? `${label} (${tensors.length})` : label;
    context.fillText(shortened(context, text, frame.left - x - 22), x + 14, y);
  }
}

/** @type {Layer} */
function paintBandLabels(context, { frame, rows }) {
  const inset = Math.min(SECTION_WIDTH, frame.left / 2);
  let sectionFloor = 0;
  let labelFloor = 0;
  const span = Math.ceil(LABEL_HEIGHT / frame.rowHeight) - 1;
  // Where some scopes are about as tall as a label, a label beside a sliver would mislead.
  const isTall = (/** @type {number} */ r) => rows[r].label === rows[r + (span >> 1)]?.label;
  const roomy = new Set(rows.filter((_, r) => isTall(r)).map((row) => row.section));
  rows.forEach(({ section = "", label }, r) => {
    const y = frame.y(r);
    const begins = section !== rows[r - 1]?.section;
    if (begins) {
      context.fillStyle = palette.rule;
      context.fillRect(0, y, frame.left, 1);
      context.font = `600 12px ${palette.sans}`;
      context.fillStyle = palette.ink;
      const top = Math.max(y + 3, sectionFloor);
      context.fillText(section, 0, top + LABEL_HEIGHT / 2, inset - 6);
      sectionFloor = top + LABEL_HEIGHT;
    }
    const below = rows[r + span];
    const fits = y >= labelFloor && below?.section === section;
    const brief = !isTall(r) && roomy.has(section);
    if (!fits || brief || (!begins && label === rows[r - 1].label)) return;
    context.font = `11px ${palette.mono}`;
    context.fillStyle = palette.faint;
    const middle = y + Math.max(LABEL_HEIGHT + 2, frame.rowHeight) / 2;
    context.fillText(shortened(context, label, frame.left - inset - 8), inset, middle);
    labelFloor = y + LABEL_HEIGHT;
  });
}

/**
 * Steps that the latest attempt has not reached again are veiled.
 * @type {Layer}
 */
function paintRestarts(context, { frame, columns, segments }) {
  const bottom = Math.min(frame.height, frame.y(frame.rows));
  segments.forEach(({ first }, i) => {
    if (i === 0 || first > columns[columns.length - 1].last) return;
    const x = frame.xOfStep(first - 0.5);
    if (segments[i - 1] === latestOf(segments)) {
      context.fillStyle = `${palette.paper}80`;
      context.fillRect(x, 0, frame.width - x, bottom);
    }
    context.fillStyle = palette.ink;
    for (let y = 0; y < bottom && first > columns[0].first; y += 8) context.fillRect(x, y, 1, 4);
  });
}

/** @param {import("./types.js").Segment[]} segments */
const latestOf = (segments) => segments.reduce((a, b) => (b.attempt > a.attempt ? b : a));

/** @type {Layer} */
function paintMarks(context, { frame, origin, chosen, cursor, brush }) {
  for (const spot of [chosen, cursor]) {
    if (!spot || spot.row < 0) continue;
    // The outline must not hide a thin row.
    const margin = frame.rowHeight < TALL_ROW ? 2 : 0;
    const y = frame.y(spot.row) - margin;
    const height = frame.y(spot.row + 1) + margin - y;
    context.strokeStyle = spot === chosen ? palette.link : palette.ink;
    context.lineWidth = 1;
    context.strokeRect(frame.left - 0.5, y - 0.5, frame.plotWidth + 1, height);
    if (spot.column < 0) continue;
    const x = frame.x(spot.column);
    context.lineWidth = 2;
    context.strokeRect(x, y - 1, frame.x(spot.column + 1) - x, height + 1);
  }
  if (brush) {
    const x = frame.x(Math.min(...brush));
    context.fillStyle = `${palette.link}40`;
    context.fillRect(x, 0, frame.x(Math.max(...brush) + 1) - x, frame.height);
  }
  if (origin.row < 0 || origin.column < 0) return;
  const x = frame.x(origin.column + 0.5);
  const y = frame.y(origin.row + 0.5);
  context.beginPath();
  context.arc(x, y, 8, 0, 2 * Math.PI);
  for (const [colour, width] of /** @type {const} */ ([[palette.paper, 5], [palette.ink, 2]])) {
    context.strokeStyle = colour;
    context.lineWidth = width;
    context.stroke();
  }
  const tagX = x - 62 > frame.left ? x - 60 : x + 14;
  context.fillStyle = palette.paper;
  context.fillRect(tagX - 1, y - 10, 48, 20);
  context.fillStyle = palette.ink;
  context.fillRect(tagX, y - 9, 46, 18);
  context.fillStyle = palette.paper;
  context.font = `600 11px ${palette.sans}`;
  context.textAlign = "center";
  context.fillText("origin", tagX + 23, y + 0.5);
  context.textAlign = "left";
}

/** @type {Layer} */
function paintAxis(context, { frame, columns }) {
  context.clearRect(0, 0, frame.width, AXIS_HEIGHT - 1);
  context.font = `11px ${palette.sans}`;
  context.fillStyle = palette.faint;
  context.textAlign = "right";
  context.fillText("step", frame.left - 18, 9);
  context.textAlign = "center";
  const span = columns[columns.length - 1].last - columns[0].first + 1;
  const least = Math.max(1, (span * 70) / frame.plotWidth);
  const decade = 10 ** Math.floor(Math.log10(least));
  const stride = decade * ([1, 2, 5].find((factor) => factor * decade >= least) ?? 10);
  let free = 0;
  columns.forEach(({ first, last, harmful, skipped }, c) => {
    if (harmful || skipped) {
      context.fillStyle = harmful ? palette.bad : palette.expected;
      context.fillRect(frame.x(c), AXIS_HEIGHT - 7, frame.x(c + 1) - frame.x(c), 4);
    }
    const round = Math.ceil(first / stride) * stride;
    // With --every, a round step may lie between two columns.
    if (round >= (columns[c + 1]?.first ?? last + 1)) return;
    const label = String(Math.min(round, last));
    const half = context.measureText(label).width / 2;
    const x = clamp(frame.x(c + 0.5), 0, frame.width - half);
    if (x - half < free) return;
    context.fillStyle = palette.faint;
    context.fillText(label, x, 9);
    free = x + half + 8;
  });
}

/** @type {(canvas: HTMLCanvasElement, frame: Picture["frame"]) => CanvasRenderingContext2D} */
function cleared(canvas, frame) {
  const [width, height] = [frame.width, frame.height].map((side) =>
    Math.round(side * devicePixelRatio),
  );
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, frame.width, frame.height);
  context.textBaseline = "middle";
  context.textAlign = "left";
  return context;
}

/** @type {(canvas: HTMLCanvasElement, picture: Picture) => void} */
export function paint(canvas, picture) {
  const { frame, rows, columns, cells } = picture;
  if (frame.width === 0 || frame.height === 0) return;
  canvas.style.width = `${frame.width}px`;
  canvas.style.height = `${frame.height}px`;
  const context = cleared(canvas, frame);
  (rows[0]?.section ? paintBandLabels : paintRowLabels)(context, picture);
  if (columns.length === 0 || rows.length === 0) return;
  const size = JSON.stringify({ ...frame, ranges: null });
  const fresh = [rows, columns, cells, palette, devicePixelRatio, size];
  if (fresh.some((each, i) => each !== cellLayerOf[i])) {
    paintCells(cleared(cellLayer, frame), picture);
    cellLayerOf = fresh;
  }
  context.drawImage(cellLayer, 0, 0, frame.width, frame.height);
  paintRestarts(context, picture);
  paintMarks(context, picture);
  paintAxis(context, picture);
}

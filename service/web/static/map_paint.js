// Draws the part of the map that is in sight.
import { clamp } from "./format.js";
import { AXIS_HEIGHT } from "./map_frame.js";
import { readPalette, shadeOf, shadeOfShare } from "./palette.js";

/** @typedef {{row: number, column: number}} Spot Either is -1 if it is not on the map. */

/**
 * @typedef {object} Picture
 * @property {import("./map_frame.js").Frame} frame
 * @property {import("./scopes.js").MapRow[]} rows
 * @property {import("./types.js").Column[]} columns
 * @property {Map<string, import("./types.js").Cells>} cells By a row's key.
 * @property {Spot} origin
 * @property {Spot} chosen
 * @property {Spot | null} cursor
 * @property {number[] | null} brush The two columns between which the pointer is dragged.
 */

/** @typedef {(context: CanvasRenderingContext2D, picture: Picture) => void} Layer */

const NAN_BIT = 1;
const INDENT = 12;
const LABEL_HEIGHT = 14;
const SECTION_WIDTH = 112;

let palette = readPalette();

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

/** @type {Layer} */
function paintCells(context, { frame, rows, cells }) {
  const gap = frame.rowHeight >= 10 ? 1 : 0;
  for (let r = frame.firstRow; r < frame.endRow; r++) {
    const row = cells.get(rows[r].key);
    if (!row || rows[r].fold === "open") continue;
    const shade = rows[r].rank === undefined ? shadeOf : shadeOfShare;
    const y = frame.y(r);
    const height = Math.max(1, frame.y(r + 1) - y - gap);
    row.magnitude.forEach((magnitude, c) => {
      const box = /** @type {const} */ ([frame.x(c), y, frame.x(c + 1) - frame.x(c), height]);
      if (row.harmful[c]) {
        context.fillStyle = row.harmful[c] & NAN_BIT ? palette.nan : palette.inf;
        context.fillRect(...box);
        return;
      }
      if (magnitude !== null) {
        context.fillStyle = palette.shades[shade(magnitude)];
        context.fillRect(...box);
      }
      if (row.expected[c]) {
        context.fillStyle = palette.expected;
        context.fillRect(...box);
      }
    });
  }
}

/** @type {Layer} */
function paintRowLabels(context, { frame, rows, cells, chosen }) {
  for (let r = frame.firstRow; r < frame.endRow; r++) {
    const { key, label, depth, fold, tensors } = rows[r];
    const x = depth * INDENT;
    const y = frame.y(r) + frame.rowHeight / 2;
    const harmed = fold !== "open" && cells.get(key)?.harmful.some(Boolean);
    if (fold) {
      const corners = fold === "open" ? [[0, -2], [8, -2], [4, 3]] : [[2, -4], [7, 0], [2, 4]];
      context.beginPath();
      for (const [dx, dy] of corners) context.lineTo(x + dx, y + dy);
      context.fillStyle = palette.faint;
      context.fill();
    }
    context.font = fold && depth === 0 ? `600 12px ${palette.sans}` : `11.5px ${palette.mono}`;
    context.fillStyle = harmed ? palette.bad : palette.ink;
    if (r === chosen.row) context.fillStyle = palette.link;
    const text = fold === "folded" ? `${label} (${tensors.length})` : label;
    context.fillText(shortened(context, text, frame.left - x - 22), x + 14, y);
  }
}

/** @type {Layer} */
function paintBandLabels(context, { frame, rows }) {
  const inset = Math.min(SECTION_WIDTH, frame.left / 2);
  let sectionFloor = 0;
  let labelFloor = 0;
  rows.forEach(({ section = "", label }, r) => {
    const y = frame.y(r);
    const begins = section !== rows[r - 1]?.section;
    if (begins) {
      context.fillStyle = palette.rule;
      context.fillRect(0, y, frame.left, 1);
      context.fillStyle = palette.paper;
      context.fillRect(frame.left, y, frame.plotWidth, r > 0 && frame.rowHeight >= 3 ? 1 : 0);
      context.font = `600 12px ${palette.sans}`;
      context.fillStyle = palette.ink;
      const top = Math.max(y + 3, sectionFloor);
      context.fillText(section, 0, top + LABEL_HEIGHT / 2, inset - 6);
      sectionFloor = top + LABEL_HEIGHT;
    }
    const below = rows[r + Math.ceil(LABEL_HEIGHT / frame.rowHeight) - 1];
    const fits = y >= labelFloor && below?.section === section;
    if (!fits || (!begins && label === rows[r - 1].label)) return;
    context.font = `11px ${palette.mono}`;
    context.fillStyle = palette.faint;
    const middle = y + Math.max(LABEL_HEIGHT + 2, frame.rowHeight) / 2;
    context.fillText(shortened(context, label, frame.left - inset - 8), inset, middle);
    labelFloor = y + LABEL_HEIGHT;
  });
}

/** @type {Layer} */
function paintMarks(context, { frame, origin, chosen, cursor, brush }) {
  for (const spot of [chosen, cursor]) {
    if (!spot || spot.row < 0) continue;
    const y = frame.y(spot.row);
    const height = frame.y(spot.row + 1) - y;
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

/** @type {(canvas: HTMLCanvasElement, picture: Picture) => void} */
export function paint(canvas, picture) {
  const { frame, rows, columns } = picture;
  const [width, height] = [frame.width, frame.height].map((side) =>
    Math.round(side * devicePixelRatio),
  );
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  canvas.style.width = `${frame.width}px`;
  canvas.style.height = `${frame.height}px`;
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, frame.width, frame.height);
  context.textBaseline = "middle";
  context.textAlign = "left";
  (rows[0]?.section ? paintBandLabels : paintRowLabels)(context, picture);
  if (columns.length === 0 || rows.length === 0) return;
  paintCells(context, picture);
  paintMarks(context, picture);
  paintAxis(context, picture);
}

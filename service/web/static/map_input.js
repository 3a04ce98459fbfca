// Turns the pointer and the keyboard into moves on the map.
import { clamp } from "./format.js";

/** @typedef {import("./map_paint.js").Spot} Spot */

/**
 * @typedef {object} Surface
 * @property {() => import("./map_paint.js").Picture} picture
 * @property {(cursor: Spot | null, brush?: number[] | null) => void} point
 * @property {(row: number) => void} reveal
 * @property {(spot: Spot) => void} open
 * @property {(from: number, to: number) => void} zoomTo Between two columns.
 * @property {(factor: number, column: number) => void} zoomBy
 */

const DRAG_PIXELS = 5;

/** @type {(canvas: HTMLElement, surface: Surface) => void} */
export function listenToPointer(canvas, surface) {
  /** @type {number | null} */
  let pressedAt = null;

  /** @param {PointerEvent} event */
  function read({ offsetX: x, offsetY: y }) {
    const { frame } = surface.picture();
    const row = frame.rowAt(y);
    const column = x < frame.left ? -1 : frame.columnAt(x);
    const dragged = pressedAt !== null && Math.abs(x - pressedAt) > DRAG_PIXELS;
    return {
      spot: row >= 0 && row < frame.rows ? { row, column } : null,
      brush: dragged ? [frame.columnAt(pressedAt ?? x), frame.columnAt(x)] : null,
    };
  }

  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    pressedAt = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const { spot, brush } = read(event);
    surface.point(spot, brush);
  };
  canvas.onpointerup = (event) => {
    if (pressedAt === null) return;
    const { spot, brush } = read(event);
    pressedAt = null;
    surface.point(null);
    if (brush) surface.zoomTo(Math.min(...brush), Math.max(...brush));
    else if (spot) surface.open(spot);
  };
  canvas.onpointerleave = canvas.onpointercancel = () => {
    pressedAt = null;
    surface.point(null);
  };
}

/** @type {(scroller: HTMLElement, surface: Surface) => void} */
export function listenToKeys(scroller, surface) {
  /** @type {Record<string, number>} */
  const zooms = { "+": 2, "=": 2, "-": 0.5, 0: 0 };

  scroller.onkeydown = (event) => {
    const { frame, cursor, chosen, origin } = surface.picture();
    if (event.ctrlKey || event.metaKey || event.altKey || frame.rows === 0) return;
    const start = cursor ?? [chosen, origin].find((spot) => spot.row >= 0) ?? { row: 0, column: 0 };
    const page = frame.endRow - frame.firstRow - 1;
    /** @type {Record<string, number[]>} */
    const moves = {
      ArrowUp: [-1, 0],
      ArrowDown: [1, 0],
      ArrowLeft: [0, -1],
      ArrowRight: [0, 1],
      PageUp: [-page, 0],
      PageDown: [page, 0],
      Home: [-frame.rows, 0],
      End: [frame.rows, 0],
    };
    const [down, across] = moves[event.key] ?? [0, 0];
    const spot = {
      row: clamp(start.row + down, 0, frame.rows - 1),
      column: clamp(start.column + across, 0, frame.columns - 1),
    };
    if (event.key in moves) {
      surface.point(spot);
      surface.reveal(spot.row);
    } else if (event.key in zooms) {
      surface.zoomBy(zooms[event.key], spot.column);
    } else if (event.key === "Enter" || event.key === " ") {
      surface.open(spot);
    } else {
      return;
    }
    event.preventDefault();
  };
  scroller.onblur = () => surface.point(null);
}

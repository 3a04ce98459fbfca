// Where the map's rows and columns lie on its canvas, in CSS pixels.
import { clamp } from "./format.js";

export const AXIS_HEIGHT = 26;
export const LIST_ROW_HEIGHT = 20;

export class Frame {
  /**
   * @param {HTMLElement} scroller
   * @param {number} rows
   * @param {import("./types.js").Column[]} columns
   * @param {boolean} fitted Whether rows shrink until all are in sight.
   */
  constructor(scroller, rows, columns, fitted) {
    this.rows = rows;
    this.columns = columns.length;
    this.ranges = columns;
    this.width = scroller.clientWidth;
    this.height = scroller.clientHeight;
    this.left = Math.round(Math.min(240, this.width * 0.35));
    this.plotWidth = this.width - this.left - 2;
    this.plotHeight = this.height - AXIS_HEIGHT;
    this.rowHeight = fitted ? Math.min(28, this.plotHeight / rows) : LIST_ROW_HEIGHT;
    this.scroll = fitted ? 0 : scroller.scrollTop;
    this.firstRow = Math.floor(this.scroll / this.rowHeight);
    this.endRow = Math.min(rows, Math.ceil((this.scroll + this.plotHeight) / this.rowHeight));
  }

  /** @param {number} column */
  x(column) {
    return Math.round(this.left + (column * this.plotWidth) / this.columns);
  }

  /**
   * A step that no column has goes with the next.
   * @param {number} step
   */
  xOfStep(step) {
    const column = this.ranges.findIndex(({ last }) => step <= last);
    if (column < 0) return this.x(this.columns);
    const { first, last } = this.ranges[column];
    return this.x(column + Math.max(0, step - first + 0.5) / (last - first + 1));
  }

  /** @param {number} row */
  y(row) {
    return Math.round(AXIS_HEIGHT + row * this.rowHeight - this.scroll);
  }

  /** @param {number} x */
  columnAt(x) {
    const column = Math.floor(((x - this.left) / this.plotWidth) * this.columns);
    return clamp(column, 0, this.columns - 1);
  }

  /** @param {number} y */
  rowAt(y) {
    return y < AXIS_HEIGHT ? -1 : Math.floor((y - AXIS_HEIGHT + this.scroll) / this.rowHeight);
  }
}

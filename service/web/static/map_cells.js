// Fetches the cells of the rows that are in sight or near it, and remembers them.
import { ask } from "./api.js";
import { chosenMeasure } from "./measures.js";

/** @typedef {import("./scopes.js").MapRow} MapRow */
/** @typedef {import("./types.js").Cells} Cells */
/**
 * @typedef {{run: string, attempt: number | null, rank: number, first: number, last: number,
 *   columns: number}} Query
 */

const MOST_ROWS_KEPT = 2000;

export class Sheet {
  /**
   * @param {import("./types.js").Scene | null} scene
   * @param {string} question Everything else that its cells depend on.
   * @param {import("./measures.js").Measure} measure
   */
  constructor(scene = null, question = "", measure = chosenMeasure()) {
    this.measure = measure;
    this.scene = scene;
    this.question = question;
    /** @type {import("./types.js").Column[]} */
    this.columns = [];
    /** @type {Map<string, Cells>} By a row's key. */
    this.cells = new Map();
  }

  /** @param {MapRow} row */
  lacks(row) {
    return row.fold !== "open" && !this.cells.has(row.key);
  }

  /**
   * @param {Query} query
   * @param {string} measure
   * @param {MapRow[]} rows
   */
  async fetchTensors(query, measure, rows) {
    const crowded = this.cells.size > MOST_ROWS_KEPT;
    const wanted = rows.filter((row) => (crowded ? row.fold !== "open" : this.lacks(row)));
    const ids = wanted.map((row) => row.tensors.flatMap((tensor) => tensor.ids));
    const answer = await ask("page/map", { ...query, measure }, ids);
    if (crowded) this.cells.clear();
    this.columns = answer.columns;
    wanted.forEach((row, i) => this.cells.set(row.key, answer.rows[i]));
  }

  /** @param {Query} query */
  async fetchRanks(query) {
    const answer = await ask("page/ranks", query);
    this.columns = answer.columns;
    for (const row of answer.rows) this.cells.set(`rank ${row.rank}`, row);
  }
}

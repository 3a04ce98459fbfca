// What the map's cells can show.
import { number } from "./format.js";
import { shadeOf, shadeOfShare } from "./palette.js";
import * as view from "./view.js";

/**
 * @typedef {object} Measure
 * @property {string} label
 * @property {string[]} ends Of the legend.
 * @property {(value: number) => number} shade
 * @property {(value: number) => string} words
 */

// A tensor is often this many of its usual moves from its level.
const ORDINARY_CHANGE = 2;
const GREAT_CHANGE = 50;

/** @type {(label: string, noun: string) => Measure} */
const size = (label, noun) => ({
  label,
  ends: [`${noun} 1e-6`, "1e6"],
  shade: shadeOf,
  words: (value) => `${noun} ${number(value)}`,
});

/** @type {(label: string, noun: string) => Measure} */
const share = (label, noun) => ({
  label,
  ends: [`${noun} 0`, "100%"],
  shade: shadeOfShare,
  words: (value) => `${number(100 * value)}% ${noun}`,
});

/** @type {Map<string, Measure>} By the server's names for them. */
export const MEASURES = new Map([
  ["magnitude", size("Magnitude", "magnitude")],
  ["norm", size("Norm", "norm")],
  ["rms", size("RMS", "RMS")],
  ["zeros", share("Share of zeros", "zeros")],
  [
    "change",
    {
      label: "Change",
      ends: [`usual move ×${ORDINARY_CHANGE}`, `×${GREAT_CHANGE}`],
      shade: (value) =>
        shadeOfShare(Math.log(value / ORDINARY_CHANGE) / Math.log(GREAT_CHANGE / ORDINARY_CHANGE)),
      words: (value) => `RMS moved ${number(value)} times as far as usual`,
    },
  ],
]);

export const BAD_RECORDS = {
  ...share("", "of records not finite"),
  ends: ["records not finite 0", "100%"],
};

export const measureName = () =>
  [...MEASURES.keys()].find((name) => name === view.text("measure")) ?? "magnitude";

export const chosenMeasure = () => /** @type {Measure} */ (MEASURES.get(measureName()));

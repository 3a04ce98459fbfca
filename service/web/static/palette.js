// The theme's colours and textures, for canvases.
import { clamp } from "./format.js";

const SHADES = 64;
const DECADES = 6;

/** @param {string} name */
const themed = (name) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** @param {string} name */
export const rgbOf = (name) => {
  const hex = themed(name);
  return [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
};

/** The ramp's colours, from small to large, as red, green and blue. */
export function ramp() {
  const stops = [0, 1, 2, 3, 4].map((i) => rgbOf(`ramp-${i}`));
  return Array.from({ length: SHADES }, (_, shade) => {
    const at = (shade / SHADES) * (stops.length - 1);
    const [from, to] = stops.slice(Math.floor(at));
    return from.map((channel, i) => Math.round(channel + (to[i] - channel) * (at % 1)));
  });
}

/** @param {number} share From 0 to 1. */
export const shadeOfShare = (share) => clamp(Math.floor(share * SHADES), 0, SHADES - 1);

/** @param {number} magnitude */
export const shadeOf = (magnitude) => shadeOfShare(0.5 + Math.log10(magnitude) / (2 * DECADES));

/** @type {(ground: string, ink: string, dots: number[][]) => CanvasPattern} */
function texture(ground, ink, dots) {
  const tile = Object.assign(document.createElement("canvas"), { width: 4, height: 4 });
  const context = /** @type {CanvasRenderingContext2D} */ (tile.getContext("2d"));
  context.fillStyle = ground;
  context.fillRect(0, 0, 4, 4);
  context.fillStyle = ink;
  for (const [x, y] of dots) context.fillRect(x, y, 1, 1);
  return /** @type {CanvasPattern} */ (context.createPattern(tile, "repeat"));
}

export function readPalette() {
  const across = [0, 1, 2, 3];
  const dashes = [[0, 0], [1, 0], [2, 2], [3, 2]];
  return {
    shades: ramp().map((rgb) => `rgb(${rgb})`),
    paleShades: ramp().map((rgb) => `rgba(${rgb}, 0.75)`),
    nan: texture(themed("nan"), "#0004", across.map((x) => [x, 3 - x])),
    inf: texture(themed("pos_inf"), "#0004", across.map((x) => [x, 0])),
    expected: texture("#0000", themed("expected"), dashes),
    faintlyExpected: texture("#0000", `${themed("expected")}90`, dashes),
    paper: themed("paper"),
    rule: themed("rule"),
    ink: themed("ink"),
    faint: themed("faint"),
    bad: themed("bad"),
    link: themed("link"),
    sans: themed("sans"),
    mono: themed("mono"),
  };
}

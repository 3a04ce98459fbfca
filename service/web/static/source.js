// Lines of the trainer's source, with one of them marked.
import { html } from "./dom.js";

/** @param {import("./types.js").Source} source */
export function sourceBlock({ file, line, first_line: firstLine, lines }) {
  const indents = lines.map((text) => text.search(/\S/)).filter((indent) => indent >= 0);
  const margin = Math.min(...indents);
  const numbered = lines.map((text, i) =>
    html(
      firstLine + i === line ? "mark" : "span",
      { "data-line": firstLine + i },
      text.slice(margin),
    ),
  );
  return html(
    "div",
    { class: "source" },
    html("p", {}, `${file}:${line}`),
    lines.length > 0 && html("pre", { tabindex: 0 }, numbered),
  );
}

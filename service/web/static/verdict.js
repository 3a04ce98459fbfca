// The verdict in a sentence, and the origin of a failure.
import { html } from "./dom.js";
import { counted, number, roleName, typeAndShape } from "./format.js";
import { nonFiniteCounts, pillBar, statistic } from "./pill.js";
import { phrases, sectionList } from "./report.js";
import { sourceBlock } from "./source.js";
import { tensorLink } from "./view.js";

/** @typedef {import("./types.js").Diagnosis} Diagnosis */
/** @typedef {import("./types.js").Origin} Origin */

const MOST_INPUTS = 4;

// The sections that the origin's card shows in its own way.
const IN_CARD = ["origin", "why", "source", "pills"];

/** @type {(part: string, row: Origin["inputs"][0], isStored: boolean) => Node} */
function pillRow(part, row, isStored) {
  const label = html("span", { class: "part" }, part);
  const name = html("span", { class: "name" }, row.tensor);
  if (!("step" in row)) {
    const unseen = html("td", { class: "faint", colspan: 4 }, "not seen");
    return html("tr", {}, html("td", {}, label, name), unseen);
  }
  const bad = nonFiniteCounts(row);
  return html(
    "tr",
    {},
    html("td", { title: typeAndShape(row) }, label, isStored ? tensorLink(row) : name),
    html("td", {}, pillBar(row)),
    html("td", { class: bad && part === "out" ? "harm" : "faint" }, bad || "none"),
    html("td", {}, number(statistic(row, "min"))),
    html("td", {}, number(statistic(row, "max"))),
  );
}

/** @param {Origin} origin */
function pills(origin) {
  const heads = ["Tensor", "", "Not finite", "Min", "Max"].map((head) => html("th", {}, head));
  const more = origin.inputs.length - MOST_INPUTS;
  return html(
    "div",
    {},
    html(
      "table",
      { class: "pills" },
      html("tr", {}, heads),
      origin.inputs.slice(0, MOST_INPUTS).map((input) => pillRow("in", input, !origin.op_output)),
      pillRow("out", origin.op_output ?? origin, !origin.op_output),
    ),
    more > 0 && html("p", { class: "faint" }, `and ${counted(more, "more input")}`),
  );
}

/** @type {(origin: Origin, sections: import("./types.js").Section[]) => Node} */
function cause(origin, sections) {
  const { source } = origin;
  const [{ label, lines }] = sections;
  const [why, ...more] = sections.find(({ id }) => id === "why")?.lines ?? [];
  const kind = [origin.op, roleName(origin.role), typeAndShape(origin)].filter(Boolean).join(" · ");
  return html(
    "div",
    {},
    html("h3", {}, label),
    html(
      "p",
      { class: "culprit" },
      phrases(lines[0].filter((phrase) => !phrase.is_detail)),
      why && [": ", html("strong", {}, phrases(why))],
    ),
    html("p", { class: "faint kind" }, kind),
    [...lines.slice(1), ...more].map((line) => html("p", {}, phrases(line))),
    source &&
      sourceBlock({ ...source, first_line: source.line, lines: source.text ? [source.text] : [] }),
  );
}

/** @param {Diagnosis} diagnosis */
export function verdict({ verdict: outcome, origin, warnings, report: { headline, sections } }) {
  const isWarned = outcome === "healthy" && warnings.length > 0;
  const table = origin && outcome === "nonfinite" && pills(origin);
  return [
    html("h1", { class: isWarned ? "warned" : outcome }, headline),
    origin && html("div", { class: "origin" }, cause(origin, sections), table),
    sectionList(sections.filter(({ id }) => !IN_CARD.includes(id))),
  ];
}

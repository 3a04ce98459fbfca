// The panel of one tensor: its pill, its history, its neighbours and its source.
import { Refusal, ask, oneAtATime } from "./api.js";
import { chart } from "./chart.js";
import { give, showRules } from "./controls.js";
import { button, byId, fill, html } from "./dom.js";
import { counted, roleName, typeAndShape } from "./format.js";
import { nonFiniteCounts, pillBar, pillFigures } from "./pill.js";
import { shownRange } from "./range.js";
import { sourceBlock } from "./source.js";
import { showValue } from "./value.js";
import * as view from "./view.js";

/** @typedef {import("./types.js").Scene} Scene */
/** @typedef {import("./types.js").Detail} Detail */
/** @typedef {import("./types.js").Row} Row */

const CHART_COLUMNS = 160;
const MOST_NEIGHBOURS = 50;

/** @type {Scene | null} */
let scene = null;
/** @type {{scene: Scene, question: string, detail: Detail} | null} */
let loaded = null;

/** @type {(title: string, ...children: import("./dom.js").Child[]) => Node} */
const section = (title, ...children) => html("section", {}, html("h3", {}, title), ...children);

/** @param {string} name */
function title(name) {
  const close = () => view.go({ tensor: null, role: null, step: null });
  const closer = button("×", close, { "aria-label": "Close the tensor" });
  return html("div", { class: "title" }, html("h2", {}, name), closer);
}

/** @type {(heading: string, neighbours: import("./types.js").Neighbour[]) => Node | false} */
function neighbourList(heading, neighbours) {
  const items = neighbours.slice(0, MOST_NEIGHBOURS).map(({ name, op, role }) => {
    const link = role
      ? view.tensorLink({ tensor: name, role })
      : html("span", { class: "name" }, name);
    const remark = [op, !role && "not watched"].filter(Boolean).join(", ");
    return html("li", {}, link, html("span", { class: "faint" }, remark));
  });
  const more = neighbours.length - items.length;
  const rest = more > 0 && html("li", { class: "faint" }, `and ${more} more`);
  return items.length > 0 && section(heading, html("ul", {}, items, rest));
}

/** @param {string} name */
function ruleButtons(name) {
  const pattern = `^${name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}$`;
  const add = (/** @type {string} */ kind) => () => {
    give(kind, { pattern });
    showRules(true);
  };
  const buttons = [button("Break here", add("break")), button("Keep its values", add("keep"))];
  return html("section", { class: "bar" }, buttons);
}

/**
 * Of a name that occurs many times in a step, the first bad occurrence says the most.
 * @param {Row[]} at
 */
function pillSection(at) {
  const row = at.find(nonFiniteCounts) ?? at[at.length - 1];
  const times = at.length > 1 ? ` · ${at.indexOf(row) + 1} of ${counted(at.length, "record")}` : "";
  return section(`Step ${row.step}${times}`, pillBar(row), pillFigures(row));
}

/** @type {(scene: Scene, name: string, detail: Detail) => void} */
function render({ live, listing }, name, detail) {
  const { op, through, inputs, consumers, source, largest, at } = detail;
  const history = /** @type {Row[]} */ (detail.history.filter(Boolean));
  /** @type {Row | undefined} */
  const any = at[0] ?? history[0];
  const kind = [op, any && roleName(any.role), any && typeAndShape(any), `rank ${listing.rank}`];
  const absent = html("p", { class: "faint" }, "It has no record in this step.");
  const choose = (/** @type {number} */ step) => view.go({ step }, { transient: true });
  fill(
    byId("tensor-head"),
    title(name),
    html("p", { class: "faint" }, kind.filter(Boolean).join(" · ")),
    at.length > 0 ? pillSection(at) : section(`Step ${view.integer("step") ?? ""}`, absent),
  );
  fill(
    byId("tensor-rest"),
    history.length > 0 && section("Over time", chart(history, largest, at[0]?.step, choose)),
    neighbourList("Inputs", inputs),
    through.some((each) => each !== op) && section("Through", html("code", {}, through.join(", "))),
    neighbourList("Consumers", consumers),
    source && section("Source", sourceBlock(source)),
    live && ruleButtons(name),
  );
}

const load = oneAtATime(async () => {
  const [shown, name] = [scene, view.text("tensor")];
  if (!shown || name === null) return;
  const query = {
    run: shown.run.name,
    attempt: shown.attempt,
    rank: shown.listing.rank,
    name,
    role: view.text("role"),
    step: view.integer("step"),
    ...shownRange(shown.listing),
    columns: CHART_COLUMNS,
  };
  const question = JSON.stringify(query);
  try {
    if (loaded?.scene !== shown || loaded.question !== question) {
      loaded = { scene: shown, question, detail: await ask("page/tensor", query) };
    }
    render(shown, name, loaded.detail);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    fill(byId("tensor-head"), title(name), html("p", { class: "faint" }, error.message));
    fill(byId("tensor-rest"));
  }
  await showValue(shown.live ? query : null);
});

/** @param {Scene | null} latest */
export function showTensor(latest) {
  scene = latest;
  byId("tensor").hidden = !scene || view.text("tensor") === null;
  return load();
}

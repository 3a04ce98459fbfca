// The debugger: its buttons, its rules, and the banner for trainers that are paused.
import { Refusal, ask, oneAtATime } from "./api.js";
import { button, byId, field, fill, html, onEnter } from "./dom.js";
import { tensorLink } from "./view.js";

/** @typedef {import("./types.js").DebuggerState} State */

/** @type {Record<string, string>} */
const ORDERS = {
  pause: "TensorFlow will pause",
  next_run: "TensorFlow will pause before the next step",
  next_tensor: "TensorFlow will pause at the next tensor",
  until: "Running until",
};

/** @type {{control: string, body: object}[]} Sent in order, so that no stale state is shown. */
const queue = [];
let refusal = "";
let hasDebugger = false;
let canPause = false;

/** @param {State["paused"][0]} pause */
function pauseLine({ run, rank, step, reason, at }) {
  const place = at ? ["at ", tensorLink(at, { run }), ` in step ${step}`] : `before step ${step}`;
  const why = html("span", { class: "faint" }, ` · ${run} · ${reason}`);
  return html("p", {}, html("strong", {}, "Paused: "), `rank ${rank} is waiting `, place, why);
}

/** @param {State["rules"][0]} rule */
function ruleLine({ id, kind, pattern, rank, condition }) {
  return html(
    "li",
    {},
    `${id}. ${kind} `,
    html("code", {}, pattern),
    condition !== null && [" if ", html("code", {}, condition)],
    rank !== null && ` on rank ${rank}`,
    button("Remove", () => give("clear", { id }), { "aria-label": `Remove rule ${id}` }),
  );
}

/** @param {State} state */
function render({ paused, orders, rules, values }) {
  const held = paused.length > 0;
  const [order] = orders;
  // What was set for another run must stay within reach.
  const isUseful = canPause || held || order.kind !== "run" || rules.length > 0;
  byId("controls").hidden = !isUseful;
  if (!isUseful) showRules(false);
  document.body.classList.toggle("paused", held);
  fill(byId("paused"), paused.map(pauseLine));
  fill(byId("order"), !held && [ORDERS[order.kind], order.condition && ` ${order.condition}`]);
  fill(byId("show-rules"), "Breakpoints", rules.length > 0 && ` (${rules.length})`);
  // These stay while a step is under way, so that the keyboard's focus does too.
  const running = !held && order.kind === "run";
  for (const id of ["step-tensor", "step-run", "continue"]) byId(id).hidden = running;
  const full = `${values.refused} values were not kept, for want of room. Raise --keep_bytes.`;
  fill(
    byId("rule-list"),
    html("ul", {}, rules.map(ruleLine)),
    rules.length === 0 && html("p", { class: "faint" }, "These steer TensorFlow sessions only."),
    values.refused > 0 && html("p", { class: "faint" }, full),
    refusal && html("p", { class: "harm", role: "alert" }, refusal),
  );
}

const exchange = oneAtATime(async () => {
  if (!hasDebugger) {
    byId("controls").hidden = true;
    showRules(false);
    fill(byId("paused"));
    return;
  }
  for (const { control, body } of queue.splice(0)) {
    try {
      await ask(`api/debugger/${control}`, {}, body);
      refusal = "";
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      refusal = error.message;
      showRules(true);
    }
  }
  render(await ask("api/debugger"));
});

/**
 * @param {boolean} live False under `healthpill view`, which has no debugger.
 * @param {boolean} obeys Whether the run on show can be paused.
 */
export function updateControls(live, obeys) {
  hasDebugger = live;
  canPause = obeys;
  exchange();
}

/** @type {(control: string, body?: object) => Promise<void>} */
export function give(control, body = {}) {
  queue.push({ control, body });
  return exchange();
}

/** @param {boolean} shown */
export function showRules(shown) {
  byId("rules").hidden = !shown;
  byId("show-rules").setAttribute("aria-expanded", String(shown));
}

function addRule() {
  const kind = field("rule-kind").value;
  const rank = field("rule-rank").value.trim();
  const condition = field("rule-condition").value.trim() || null;
  give(kind, {
    pattern: field("rule-pattern").value || ".",
    // What is no number goes as it is, for the server to refuse, rather than mean all ranks.
    rank: /^\d+$/.test(rank) ? Number(rank) : rank || null,
    ...(kind === "break" ? { condition } : {}),
  });
}

const runUntil = () => give("continue", { until: field("until").value });

byId("pause").onclick = () => give("pause");
byId("continue").onclick = () => give("continue");
byId("step-tensor").onclick = () => give("step", { to: "tensor" });
byId("step-run").onclick = () => give("step", { to: "run" });
byId("show-rules").onclick = () => showRules(byId("rules").hidden);
byId("add-rule").onclick = addRule;
byId("run-until").onclick = runUntil;
byId("rule-kind").onchange = () => {
  field("rule-condition").disabled = field("rule-kind").value !== "break";
};
for (const id of ["rule-pattern", "rule-condition", "rule-rank"]) onEnter(byId(id), addRule);
onEnter(byId("until"), runUntil);

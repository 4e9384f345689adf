// What the buttons above the list act on: ticked rows, or, if chosen on purpose, all that match.

import { changeMail } from "./actions.js";
import { h } from "./dom.js";
import { filtersFor, inWords, tab, TABS } from "./filters.js";
import { bar, button, counted, number, quiet } from "./parts.js";
import { redraw } from "./store.js";

const VERBS = { queue: ["Retry", "Hold", "Release", "Delete"], dead: ["Replay", "Delete"] };
/** As many as fit in one request. */
const MAX_TICKS = 2000;

/** The ticked rows of each store, by key. They last through searches and pages. */
const ticks = { queue: new Map(), dead: new Map() };
/** The listing whose every row is chosen. Any other listing is not. */
let wholeListing = null;
/** The rows of `wholeListing` that were unticked afterwards, by key. */
const leftOut = new Map();
let lastRow = null;

addEventListener("signedout", () => {
  [ticks.queue, ticks.dead, leftOut].forEach((rows) => rows.clear());
  wholeListing = null;
});

const listing = () => JSON.stringify([tab(), filtersFor(tab())]);

export function tickBox(row) {
  const own = ticks[TABS[tab()].store];
  const onchange = ({ target }) => {
    if (wholeListing === listing()) {
      !target.checked && leftOut.size < MAX_TICKS ? leftOut.set(row.key, row) : leftOut.delete(row.key);
    } else {
      target.checked && own.size < MAX_TICKS ? own.set(row.key, row) : own.delete(row.key);
    }
    redraw();
  };
  const checked = wholeListing === listing() ? !leftOut.has(row.key) : own.has(row.key);
  return h("input", { type: "checkbox", checked, onchange, "aria-label": `Select the mail to ${row.recipient}` });
}

/** `list` is the answer on screen; it `isCurrent` unless another has been asked for since. */
export function actionsView(list, isCurrent) {
  const [view, store] = [tab(), TABS[tab()].store];
  const own = ticks[store];
  if (wholeListing !== listing()) wholeListing = null;
  if (!own || (list.items.length === 0 && own.size === 0)) return null;
  const done = () => {
    own.clear();
    wholeListing = null;
    redraw();
  };
  const scope = wholeListing ? wholeScope(view) : own.size > 0 && tickedScope(own, list);
  const act = (verb) => button(verb, scope && changeMail(store, verb.toLowerCase(), { ...scope, done }), { key: verb });
  const chooseAll = () => {
    own.clear();
    leftOut.clear();
    wholeListing = listing();
    redraw();
  };
  const toggle = scope
    ? button("Select none", done, { key: "all" })
    : button("Select all that match", isCurrent && chooseAll, { key: "all" });
  const total = `${number(list.total)}${list.total_is_whole ? "" : " or more"}`;
  const exception = leftOut.size > 0 ? `, except ${number(leftOut.size)} unticked` : "";
  const state = wholeListing
    ? `All ${total} that match are selected, on every page${exception}.`
    : scope
      ? scope.state
      : "Tick rows first.";
  return bar(
    { id: "actions", onkeydown: backToRow },
    VERBS[store].map(act),
    toggle,
    quiet(state),
    h("span", { class: "keys quiet" }, "From a row, A comes here and Esc goes back."),
  );
}

function wholeScope(view) {
  const filters = filtersFor(view);
  const body = { ...filters, stuck: view === "stuck", all: true };
  let words = inWords(view, filters);
  if (leftOut.size > 0) {
    body.except = [...leftOut.keys()];
    words += `, except the unticked mail to ${recipientsOf([...leftOut.values()])}`;
  }
  return { body, words, isWide: true };
}

function recipientsOf(rows) {
  const first = rows.slice(0, 3).map((row) => row.recipient);
  return first.join(", ") + (rows.length > 3 ? ` and ${number(rows.length - 3)} more` : "");
}

function tickedScope(own, list) {
  const rows = [...own.values()];
  const unseen = rows.filter((row) => !list.items.some((item) => item.key === row.key)).length;
  const named = recipientsOf(rows);
  const state = `${counted(rows.length, "row")} ticked${unseen > 0 ? `, ${number(unseen)} not on this page` : ""}.`;
  return { body: { keys: [...own.keys()] }, words: `The ticked mail to ${named}`, isWide: unseen > 0, state };
}

export function toActions(event) {
  if (event.key.toLowerCase() !== "a" || event.ctrlKey || event.metaKey || event.altKey) return;
  lastRow = event.target;
  document.querySelector("#actions button")?.focus();
}

function backToRow({ key }) {
  if (key === "Escape") lastRow?.focus();
}

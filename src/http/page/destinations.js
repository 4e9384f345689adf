// The next hops: every gateway, and each domain that has mail or a fault.

import { changeDestination } from "./actions.js";
import { go, place } from "./address.js";
import { ask } from "./api.js";
import { h } from "./dom.js";
import { filterBy } from "./filters.js";
import { bar, button, number, pager, quiet, staleMark, table, when, word } from "./parts.js";
import { Feed } from "./store.js";

const PAGE = 10;

const start = () => Math.max(Number.parseInt(place().hops_from) || 0, 0);
const question = () =>
  String(new URLSearchParams({ all: true, limit: PAGE, after: start(), search: place().hops ?? "" }));
const destinations = new Feed(question, (query) => ask(`destinations?${query}`));

function controls(row) {
  const toggle =
    row.state === "paused"
      ? button("Resume", changeDestination("resume", row))
      : button("Pause", changeDestination("pause", row));
  return bar({}, toggle, row.state === "failing" && button("Retry now", changeDestination("retry", row)));
}

function state(row) {
  const isUntried = row.state === "up" && row.is_tried === false;
  return isUntried ? quiet("Not tried yet") : word(row.state);
}

const COLUMNS = [
  ["Destination", "", (row) => h("div", {}, filterBy("destination", row.destination), quiet(row.processor))],
  ["State", "short", (row) => h("div", {}, state(row), row.fault && quiet(row.fault))],
  ["Queued", "short", (row) => number(row.queued)],
  ["Since", "short", (row) => when(row.failing_since)],
  ["Next try", "short", (row) => when(row.next_try_at, true)],
  ["Last error", "wide", (row) => row.last_error],
  ["", "short", controls],
];

export function destinationsView() {
  const { items = [], next, total = 0 } = destinations.value ?? {};
  const [search, from] = [place().hops ?? "", start()];
  const oninput = ({ target }) => go({ hops: target.value, hops_from: "" }, "hops");
  const field = h("input", {
    id: "hop-search",
    type: "search",
    value: search,
    oninput,
    placeholder: "Filter",
    "aria-label": "Filter destinations",
  });
  const back = from > 0 && (() => go({ hops_from: Math.max(Math.min(from, total) - PAGE, 0) }));
  const pages = pager({
    start: from,
    shown: items.length,
    total: number(total),
    noun: "destinations",
    back,
    forward: next && (() => go({ hops_from: next })),
  });
  return h(
    "section",
    { id: "hops", class: "card" },
    bar({}, h("h2", {}, "Destinations"), staleMark(destinations), (search || total > PAGE) && field),
    table("destinations", COLUMNS, items, (row) => `${row.processor} ${row.destination}`),
    destinations.value && total === 0 && quiet(search ? "Nothing matches." : "No domain has mail or a fault."),
    (total > PAGE || from > 0) && bar({ id: "hop-pages" }, pages),
  );
}

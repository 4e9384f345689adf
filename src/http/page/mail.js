// The list of stuck mail, queued mail, dead letters or history.

import { go, link, place, redirect } from "./address.js";
import { ask } from "./api.js";
import { h } from "./dom.js";
import { filterBy, filtersFor, filtersView, tab, TABS } from "./filters.js";
import { bar, choice, counted, number, pager, quiet, staleMark, table, when, word } from "./parts.js";
import { actionsView, tickBox, toActions } from "./selection.js";
import { Feed } from "./store.js";

const PAGE = 50;

/** Where each page up to this one began. */
const cursors = () => place().after?.split(",") ?? [];

const mail = new Feed(
  () => JSON.stringify({ view: tab(), filters: filtersFor(tab()), cursors: cursors() }),
  async (question) => {
    const { view, filters, cursors } = JSON.parse(question);
    const list = await fetchList(view, {
      limit: PAGE,
      detail: true,
      ...(cursors.length > 0 && { after: cursors.at(-1) }),
    });
    const hasEmptied = list.items.length === 0 && cursors.length > 0;
    if (hasEmptied && question === mail.wanted()) redirect({ after: cursors.slice(0, -1).join(",") });
    // The relay gives no `before` when the earlier rows are too many to count.
    const start = list.before ?? cursors.length * PAGE;
    // Mail may come or go between the relay's counting and its listing.
    const total = list.items.length > 0 ? Math.max(list.total, start + list.items.length) : list.total;
    const isFruitless = list.total === 0 && Object.keys(filters).length > 0;
    return { ...list, view, start, total, elsewhere: isFruitless ? await tabsWithAMatch(view) : [] };
  },
);

function fetchList(view, options) {
  return ask(
    `${TABS[view].store}?${new URLSearchParams({ ...filtersFor(view), stuck: view === "stuck", ...options })}`,
  );
}

async function tabsWithAMatch(except) {
  const others = Object.keys(TABS).filter(
    (view) => view !== except && Object.keys(filtersFor(view)).length === Object.keys(filtersFor(except)).length,
  );
  const lists = await Promise.all(others.map((view) => fetchList(view, { limit: 1 })));
  return others.filter((_, index) => lists[index].items.length > 0);
}

function columns(view) {
  const title = (row) => h("a", { href: link({ id: row.id }) }, row.subject || "(no subject)");
  const message = [
    "Message",
    "",
    (row) => h("div", {}, title(row), quiet("from ", filterBy("sender", row.sender || "<>"))),
  ];
  const via = (row) => row.destination && quiet("via ", filterBy("destination", row.destination));
  const to = ["To", "address", (row) => h("div", {}, filterBy("recipient", row.recipient), via(row))];
  const state = (field) => [
    "State",
    "short",
    (row) => h("div", {}, word(row[field]), quiet(counted(row.attempts, "attempt"))),
  ];
  const received = ["Received", "short", (row) => when(row.received_at)];
  const why = (label, field) => [label, "wide", (row) => row[field] && filterBy("error", row[field])];
  if (view === "history") {
    return [
      message,
      to,
      state("outcome"),
      received,
      ["Finished", "short", (row) => when(row.finished_at)],
      why("Last reply", "reply"),
    ];
  }
  const rest =
    view === "dead"
      ? [state("cause"), received, ["Given up", "short", (row) => when(row.failed_at)], why("Why", "last_error")]
      : [
          state("state"),
          received,
          ["Next try", "short", (row) => when(row.next_attempt_at, true)],
          why("Why", "reason"),
        ];
  return [["", "short", tickBox], message, to, ...rest];
}

export function mailView() {
  const view = tab();
  const list = mail.value?.view === view && mail.value;
  const oninput = ({ target }) => go({ search: target.value, after: "" }, "search");
  const placeholder = "Address, subject, Message-ID or error";
  const search = h("input", {
    id: "search",
    type: "search",
    value: place().search ?? "",
    oninput,
    placeholder,
    "aria-label": "Search",
  });
  const tabs = choice(
    "view",
    "Which mail",
    Object.entries(TABS).map(([name, { label }]) => [name, label]),
    view,
    (view) => go({ view, after: "" }),
  );
  const rows = table("mail", columns(view), list ? list.items : [], (row) => row.key);
  return h(
    "section",
    { id: "list", class: "card" },
    bar({}, h("h2", {}, "Mail"), staleMark(mail), search, tabs),
    filtersView(mail.error),
    list && actionsView(list, mail.isCurrent),
    h("div", { key: "rows", class: !mail.isCurrent && "outdated", onkeydown: toActions }, rows),
    bar({ id: "pages" }, mail.error ? quiet(mail.error.message) : list ? footer(view, list) : quiet("Looking…")),
  );
}

function footer(view, { items, start, total, total_is_whole, next, elsewhere }) {
  const turnTo = (trail) => () => {
    go({ after: trail.join(",") });
    document.getElementById("list").scrollIntoView();
  };
  if (total > 0 || start > 0) {
    const [back, forward] = [
      start > 0 && turnTo(cursors().slice(0, -1)),
      next && mail.isCurrent && turnTo([...cursors(), next]),
    ];
    const [previous, following, position] = pager({
      start,
      shown: items.length,
      total: number(total) + (total_is_whole ? "" : " or more"),
      noun: "recipients",
      back,
      forward,
    });
    return [previous, following, items.length > 0 ? position : quiet("Nothing is left on this page.")];
  }
  if (Object.keys(filtersFor(view)).length === 0) return quiet(TABS[view].nothing);
  const links = elsewhere.map((other) =>
    h("a", { key: other, href: link({ view: other, after: "" }) }, TABS[other].label),
  );
  return [quiet("Nothing matches.", links.length > 0 && " There is a match in:"), links];
}

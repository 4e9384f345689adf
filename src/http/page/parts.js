// The small pieces that every view is made of.

import { h } from "./dom.js";

/** The browser's clock may be wrong, so ages go by the relay's. */
export const relayClock = { now: Date.now() };

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const instant = (text) => Date.parse(`${text.replace(" ", "T")}Z`);

export function span(millis) {
  const units = [
    [86400e3, "d"],
    [3600e3, "h"],
    [60e3, "min"],
  ];
  const [size, unit] = units.find(([size]) => millis >= 2 * size) ?? [1e3, "s"];
  return `${Math.floor(Math.max(millis, 0) / size)} ${unit}`;
}

/** "in 5 min" or "5 min ago". With `isDue`, a time that has passed is "now". */
export function when(text, isDue = false) {
  if (!text) return null;
  const ahead = instant(text) - relayClock.now;
  const words = !isDue ? `${span(-ahead)} ago` : ahead > 0 ? `in ${span(ahead)}` : "now";
  return h("time", { title: `${text} UTC` }, words);
}

export const quiet = (...text) => h("div", { class: "quiet" }, text);
export const staleMark = (feed) =>
  feed.isStale &&
  h("span", { key: "stale", class: "word waiting" }, `Stale: from ${feed.answeredAt.toLocaleTimeString()}`);
export const word = (text) => h("span", { class: `word ${text}` }, text);
export const bar = (props, ...children) => h("div", { class: "bar", ...props }, children);
export const terms = (pairs) =>
  pairs.filter(([, value]) => value != null).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]);
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

/** With no `onclick` it is greyed out, but keeps the focus, which a disabled button would lose. */
export const button = (label, onclick, props = {}) =>
  h(
    "button",
    { class: label === "Delete" && "delete", "aria-disabled": !onclick && "true", onclick: onclick || null, ...props },
    label,
  );

/** `options` are pairs of a value and its label. */
export function choice(name, label, options, chosen, choose) {
  const option = ([value, text]) =>
    h(
      "label",
      { key: value },
      h("input", { type: "radio", name, value, checked: value === chosen, onchange: () => choose(value) }),
      text,
    );
  return h("fieldset", { class: "choice", "aria-label": label }, options.map(option));
}

/** Each column is its title, its class, and what it shows of a row. */
export function table(id, columns, rows, keyOf) {
  const cells = (row) => columns.map(([title, kind, show]) => h("td", { class: kind, "data-label": title }, show(row)));
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      columns.map(([title]) => h("th", { scope: "col" }, title)),
    ),
  );
  return h(
    "table",
    { id },
    rows.length > 0 && [
      head,
      h(
        "tbody",
        {},
        rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
      ),
    ],
  );
}

/** "51–100 of 312", between buttons that stay where they are. */
export function pager({ start, shown, total, noun, back, forward }) {
  const place = quiet(`${number(start + 1)}–${number(start + shown)} of ${total} ${noun}`);
  return [button("Previous", back, { key: "back" }), button("Next", forward, { key: "forward" }), place];
}

// Which mail the list shows: a tab, a search, and filters by field.

import { go, place } from "./address.js";
import { h } from "./dom.js";
import { bar, button } from "./parts.js";

export const TABS = {
  stuck: { label: "Stuck", store: "queue", words: "Stuck mail", nothing: "No mail is stuck." },
  queue: { label: "All queued", store: "queue", words: "Queued mail", nothing: "The queue is empty." },
  dead: { label: "Dead letters", store: "dead", words: "Dead letters", nothing: "There are no dead letters." },
  history: { label: "History", store: "history", nothing: "No mail has come lately." },
};
/** Each is its name in the API, its label, and an example. */
const FIELDS = [
  ["sender", "From", "cron@*"],
  ["recipient", "To", "*@example.org"],
  ["destination", "Destination", "example.org"],
  ["error", "Error", "5.1.1"],
  ["older_than", "Older than", "2 hours"],
];

export const NO_FILTERS = Object.fromEntries(
  ["search", "after", ...FIELDS.map(([name]) => name)].map((name) => [name, ""]),
);
export const tab = () => (Object.hasOwn(TABS, place().view) ? place().view : "stuck");

const fieldsOf = (view) => FIELDS.filter(([name]) => view !== "history" || name !== "destination");

/** As the API takes them. */
export function filtersFor(view) {
  const given = ["search", ...fieldsOf(view).map(([name]) => name)].map((name) => [name, place()[name]?.trim()]);
  return Object.fromEntries(given.filter(([, value]) => value));
}

export function inWords(view, filters) {
  const parts = FIELDS.filter(([name]) => filters[name]).map(
    ([name, label]) => `${label.toLowerCase()} ${filters[name]}`,
  );
  if (filters.search)
    parts.push(`with “${filters.search}” anywhere: in the sender, a recipient, the subject or an error`);
  return parts.length > 0 ? `${TABS[view].words} ${parts.join(", ")}` : `${TABS[view].words}, with no filter`;
}

/** A value that filters by itself when it is clicked, but not when it is being selected. */
export function filterBy(name, value, text = value) {
  const onclick = () => getSelection().isCollapsed && go({ [name]: value, after: "" });
  return h("span", { class: "value", title: "Show only such mail", onclick }, text);
}

/** `error` is why the listing failed, if it did. The relay begins a complaint about a filter with the filter's name. */
export function filtersView(error) {
  const [faultyName, faultyLabel] = FIELDS.find(([name]) => error?.message.startsWith(`${name}:`)) ?? [];
  const field = ([name, label, placeholder]) => {
    const oninput = ({ target }) => go({ [name]: target.value, after: "" }, name);
    const fault = name === faultyName && { "aria-invalid": "true", "aria-describedby": "filter-error" };
    return h(
      "label",
      { key: name },
      label,
      h("input", { type: "search", name, value: place()[name] ?? "", placeholder, oninput, ...fault }),
    );
  };
  const hasAny = Object.keys(filtersFor(tab())).length > 0;
  return bar(
    { id: "filters" },
    fieldsOf(tab()).map(field),
    button("Clear", hasAny && (() => go(NO_FILTERS)), { key: "clear" }),
    faultyName && h("p", { id: "filter-error", role: "alert" }, error.message.replace(faultyName, faultyLabel)),
  );
}

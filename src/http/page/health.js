// The banner: is mail flowing, and if not, the worst of why. Also the welcome of a relay that has had no mail.

import { changeDestination } from "./actions.js";
import { go, place, redirect } from "./address.js";
import { ask } from "./api.js";
import { h } from "./dom.js";
import { NO_FILTERS } from "./filters.js";
import { bar, button, counted, instant, number, quiet, relayClock, span, terms, withCode } from "./parts.js";
import { Feed } from "./store.js";

/** With the pause between requests, a frozen relay shows within ten seconds. */
const PATIENCE = 6000;
const FEW = 3;
const TONES = { ok: "up", degraded: "waiting", stuck: "failing", down: "failing" };
const FAULTS = ["network", "busy", "setup", "quota"];

export const status = Object.assign(
  new Feed(
    () => "status",
    (path) => ask(path, { patience: PATIENCE }),
  ),
  { isUrgent: true },
);
let hasBeenGreeted = false;
const welcome = new Feed(
  () => "setup",
  async (path) => {
    const [{ items }, setup] = await Promise.all([ask("history?limit=1"), ask(path)]);
    // Captured mail is never stuck, and shows in the history.
    if (setup.is_capturing && !hasBeenGreeted && !location.hash) redirect({ view: "history" });
    hasBeenGreeted = true;
    return items.length === 0 && setup;
  },
);

export const summary = () => (status.error ? "The relay is not answering." : (status.value?.summary ?? "Loading…"));

export function healthView() {
  const known = status.value;
  const tone = status.error ? "failing" : TONES[known?.health];
  const lastHeard = known ? `What you see is stale: it is from ${status.answeredAt.toLocaleTimeString()}.` : "";
  return h(
    "section",
    { id: "health", class: `card ${tone}`, "aria-label": "Health" },
    h("h2", { id: "summary", role: "status" }, summary()),
    status.error && h("p", {}, `${lastHeard} This page keeps asking.`),
    known && [figures(known), problems(known)],
  );
}

function figures({ queued, oldest_received_at, last_hour, dead_letters }) {
  const pairs = [
    ["Queued", number(queued)],
    ["Oldest", oldest_received_at ? span(relayClock.now - instant(oldest_received_at)) : "none"],
    ["Delivered, last hour", number(last_hour.delivered)],
    ["Dead letters", number(dead_letters)],
  ];
  return h(
    "dl",
    { id: "figures" },
    terms(pairs).map((pair) => h("div", {}, pair)),
  );
}

function problems({ problems, problems_left_out }) {
  const [total, isOpen] = [problems.length + problems_left_out, Boolean(place().problems)];
  const shown = problems.slice(0, isOpen ? undefined : FEW);
  const nameOf = ({ cause, processor, destination }) => [cause, processor, destination].join();
  const keyOf = (problem) =>
    nameOf(problem) + shown.filter((other) => nameOf(other) === nameOf(problem)).indexOf(problem);
  const item = (problem) =>
    h(
      "li",
      { key: keyOf(problem), class: TONES[problem.severity] },
      h("div", {}, problem.text, quiet(withCode(problem.advice))),
      remedy(problem),
    );
  const more = button(isOpen ? "Show fewer" : "Show more", () => go({ problems: isOpen ? "" : "all" }));
  return [
    total > 0 && h("ul", { id: "problems" }, shown.map(item)),
    total > FEW &&
      bar({ id: "problem-count" }, more, quiet(`${counted(total, "problem")}; these are the worst ${shown.length}.`)),
  ];
}

function remedy(problem) {
  const show = (view, destination = problem.destination ?? problem.processor) => () => {
    go({ ...NO_FILTERS, view, destination });
    document.getElementById("search").focus();
  };
  if (problem.cause === "paused") return button("Resume", changeDestination("resume", problem));
  if (FAULTS.includes(problem.cause)) return button("Retry now", changeDestination("retry", problem));
  if (problem.cause === "kept") return button("Retry now", changeDestination("retry", problem));
  if (problem.cause === "untold") return button("Show mail", show("dead", ""));
  const retryOrShow = (view) =>
    bar(
      {},
      problem.processor ? button("Retry now", changeDestination("retry", problem)) : null,
      button("Show mail", show(view)),
    );
  if (problem.cause === "refusing") return retryOrShow("dead");
  if (problem.cause === "silent" || problem.cause === "standstill") return retryOrShow("queue");
  if (problem.cause === "deferred" && problem.severity === "stuck") return retryOrShow("stuck");
  return problem.recipients > 0 && button("Show mail", show("stuck"));
}

export function welcomeView() {
  if (!welcome.value) return null;
  const { listeners, processors } = welcome.value;
  const { address, tls } = listeners[0];
  const target = `${tls === "implicit" ? "smtps" : "smtp"}://${address.replace(/^(0\.0\.0\.0|\[::\]):/, "127.0.0.1:")}`;
  const test = `printf 'Subject: Test\\n\\nIt works.\\n' | curl -sS --crlf ${tls === "none" ? "" : "-k --ssl-reqd "}${target} --mail-from you@example.org --mail-rcpt you@example.org -T -`;
  const facts = [
    ["It listens on", listeners.map((listener) => listener.address).join(", ")],
    ["It delivers to", processors.map(({ name, gateway }) => `${gateway ?? "each domain's MX"} (${name})`).join("; ")],
    ["To send a test", [h("code", {}, test), quiet("Run it on the relay's machine, with your own address.")]],
  ];
  return h(
    "section",
    { id: "welcome", class: "card" },
    h("h2", {}, "No mail has come lately"),
    h("dl", { class: "facts" }, terms(facts)),
  );
}

// One message: what can be done, where it stands, and then what has happened to it.

import { changeMail } from "./actions.js";
import { place } from "./address.js";
import { ask, request } from "./api.js";
import { h } from "./dom.js";
import { messageView, saveAs } from "./message.js";
import { bar, button, number, quiet, terms, when, word } from "./parts.js";
import { Feed, tell } from "./store.js";

const story = new Feed(
  () => place().id || null,
  (id) => ask(`queue/${encodeURIComponent(id)}`),
);

const line = (...parts) => h("div", {}, parts);

export function storyView(close) {
  const known = story.isCurrent && story.value;
  const first = known ? [...known.history, ...known.dead_letters, ...known.attempts][0] : {};
  return [
    bar({}, h("h2", { id: "story-title" }, first.subject || `Message ${place().id}`), button("Close", close)),
    h(
      "div",
      { id: "story-body" },
      story.error && quiet(story.error.message),
      known && [
        actions(known),
        standing(known),
        known.is_stored && messageView(known.id),
        facts(first),
        timeline(known, first),
      ],
    ),
  ];
}

/** Captured mail counts as delivered, but has no remote. */
const howItLeft = ({ outcome, remote, reply, tls }) =>
  outcome === "delivered" && !remote ? `, ${reply}` : tls && `, over ${tls}`;

function standing({ queue, dead_letters, history }) {
  const ruled = ({ recipient }) => {
    const { rule, original_recipient } = history.find((row) => row.recipient === recipient) ?? {};
    return rule && quiet(original_recipient && `Written to ${original_recipient}. `, `Rules: ${rule}.`);
  };
  const item = (state, row, ...lines) =>
    h("li", { class: state }, line(word(state), ` ${row.recipient}`), lines, ruled(row));
  const times = (row) => [
    row.next_attempt_at && ["Next try ", when(row.next_attempt_at, true), ". "],
    row.gives_up_at && ["Gives up ", when(row.gives_up_at, true), "."],
  ];
  const owed = queue.map((row) =>
    item(row.state, row, line(row.reason), quiet(`For ${row.destination}. `, times(row))),
  );
  const dead = dead_letters.map((row) =>
    item(
      row.cause,
      row,
      line(row.last_error),
      quiet(`Kept as a dead letter by ${row.processor}, `, when(row.failed_at)),
    ),
  );
  const isOver = (row) => row.finished_at && !dead_letters.some((letter) => letter.recipient === row.recipient);
  const over = history
    .filter(isOver)
    .map((row) => item(row.outcome, row, quiet(when(row.finished_at), howItLeft(row))));
  return h("ul", { id: "standing", class: "timeline" }, owed, dead, over);
}

function actions({ id, queue, dead_letters, is_stored }) {
  const scope = { body: { ids: [id] }, words: `The message ${id}` };
  const act = (store, verb, key, applies = true) =>
    button(verb, applies && changeMail(store, verb.toLowerCase(), scope), { key });
  const save = () => download(id).catch((error) => tell(`That failed. ${error.message}`));
  const [isQueued, isDead] = [queue.length > 0, dead_letters.length > 0];
  const has = (state) => queue.some((row) => row.state === state);
  const forQueued = [
    act("queue", "Retry", "retry", has("waiting")),
    act("queue", "Hold", "hold", has("waiting") || has("sending")),
    act("queue", "Release", "release", has("held")),
    act("queue", "Delete", "delete"),
  ];
  const saver = button("Download", save, { key: "save" });
  return [
    isQueued && bar({ key: "queue" }, forQueued, saver, isDead && quiet("queued recipients")),
    isDead &&
      bar(
        { key: "dead" },
        act("dead", "Replay", "replay"),
        act("dead", "Delete", "delete"),
        isQueued ? quiet("dead letters") : saver,
      ),
    is_stored && !isQueued && !isDead && bar({ key: "captured" }, saver),
  ];
}

function facts(row) {
  const pairs = [
    ["Id", row.id],
    ["From", row.sender || "<>"],
    ["Message-ID", row.message_id],
    ["Bytes", row.size && number(row.size)],
    ["Client", row.client],
    ["User", row.username],
  ];
  return h("dl", { key: "facts", class: "facts" }, terms(pairs));
}

/** A recipient's run of attempts that ended alike becomes its last, with a count. Numbers in replies vary, and are ignored. */
function folded(attempts) {
  const [runs, latest] = [[], new Map()];
  for (const attempt of attempts) {
    const gist = [
      attempt.outcome,
      attempt.processor,
      attempt.reply.slice(0, 10),
      attempt.reply.replace(/\S*\d\S*/g, ""),
    ].join();
    const run = latest.get(attempt.recipient);
    if (run?.gist === gist) {
      Object.assign(run, attempt, { count: run.count + 1 });
    } else {
      runs.push({ ...attempt, gist, count: 1, since: attempt.attempted_at });
      latest.set(attempt.recipient, runs.at(-1));
    }
  }
  return runs;
}

function timeline({ attempts, commands }, first) {
  const tried = (run) => ({
    at: run.attempted_at,
    tone: run.outcome,
    lines: [
      line(
        word(run.outcome),
        run.count > 1 && ` ${number(run.count)} times since ${run.since} UTC:`,
        ` ${run.recipient}, by ${run.processor}`,
        run.remote && ` at ${run.remote}`,
      ),
      line(run.reply),
    ],
  });
  const ordered = (row) => ({ at: row.made_at, lines: line(`${row.command} by the operator: ${row.recipient}`) });
  const received = first.received_at ? [{ at: first.received_at, lines: line("received") }] : [];
  const steps = [...received, ...folded(attempts).map(tried), ...commands.map(ordered)].sort((a, b) =>
    a.at.localeCompare(b.at),
  );
  return h(
    "ol",
    { id: "timeline", class: "timeline" },
    steps.map(({ at, tone, lines }) => h("li", { class: tone }, quiet(`${at} UTC, `, when(at)), lines)),
  );
}

/** A plain link could not carry the token. */
async function download(id) {
  saveAs(`${id}.eml`, await (await request(`queue/${id}/raw`)).blob());
}

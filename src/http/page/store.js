// What is known of the relay, and keeping it fresh. Each part is asked for on its own, so a slow search never makes the
// health look stale.

import { NeedsToken } from "./api.js";

const REFRESH = 2000;
const STALE_AFTER = 15e3;

export const session = { needsToken: false, notice: "" };
const feeds = [];

export const redraw = () => dispatchEvent(new Event("redraw"));

export class Feed {
  /** The last answer, the question that it was to, and when it came. */
  value;
  question;
  answeredAt;
  /** Set while the latest request has failed. */
  error;
  #turn = 0;
  #timer;
  #lastCost = 0;

  /** `wanted` gives the question as text, or null if there is none now. `load` answers it. */
  constructor(wanted, load) {
    this.wanted = wanted;
    this.load = load;
    feeds.push(this);
  }

  get isCurrent() {
    return this.question === this.wanted();
  }

  get isStale() {
    return this.value !== undefined && Date.now() - this.answeredAt > STALE_AFTER;
  }

  async refresh() {
    const [question, turn, started] = [this.wanted(), ++this.#turn, performance.now()];
    clearTimeout(this.#timer);
    if (question === null) return Object.assign(this, { value: undefined, question, error: undefined });
    const result = await this.load(question).then(
      (value) => ({ value, question, answeredAt: new Date(), error: undefined }),
      (error) => ({ error }),
    );
    if (turn !== this.#turn) return;
    Object.assign(this, result);
    if (result.error instanceof NeedsToken) return signOut(false);
    // A dear question is asked less often. One slow answer may only mean that the relay froze, so it takes two.
    const latestCost = result.error || this.isUrgent ? 0 : performance.now() - started;
    const cost = Math.min(latestCost, this.#lastCost);
    this.#lastCost = latestCost;
    this.#timer = setTimeout(() => (this.isUrgent || !document.hidden) && this.refresh(), Math.max(REFRESH, 10 * cost));
    redraw();
  }

  forget() {
    this.#turn++;
    clearTimeout(this.#timer);
    Object.assign(this, { value: undefined, question: undefined, error: undefined });
  }
}

export const isLoaded = () => feeds.every((feed) => feed.isCurrent || feed.error);
export const refreshAll = () => Promise.all(feeds.map((feed) => session.needsToken || feed.refresh()));
export const refreshOutdated = () => feeds.forEach((feed) => session.needsToken || feed.isCurrent || feed.refresh());

export function signIn(token) {
  sessionStorage.setItem("token", token.trim());
  session.needsToken = false;
  refreshAll();
}

export function signOut(isAsked) {
  if (isAsked) {
    sessionStorage.removeItem("token");
    history.replaceState(null, "", location.pathname);
  }
  session.needsToken = true;
  feeds.forEach((feed) => feed.forget());
  dispatchEvent(new Event("signedout"));
  tell("");
}

let fading;

export function tell(text, { lasts = false } = {}) {
  session.notice = session.needsToken ? "" : text;
  clearTimeout(fading);
  if (text && !lasts) fading = setTimeout(() => tell(""), 10e3);
  redraw();
}

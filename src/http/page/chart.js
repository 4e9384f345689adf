// Recipients over time, as stacked bars.

import { go, place } from "./address.js";
import { ask } from "./api.js";
import { h } from "./dom.js";
import { bar, choice, instant, number, quiet, relayClock } from "./parts.js";
import { Feed } from "./store.js";

const SERIES = { delivered: "delivered", deferred: "deferred", failed: "failed", reports: "of our reports sent" };
const NAMES = Object.keys(SERIES);
const MARGIN = { left: 46, top: 8, bottom: 20 };
const HEIGHT = 130;

const activity = new Feed(
  () => "activity",
  async (path) => {
    const { now, items } = await ask(path);
    relayClock.now = instant(now);
    return items;
  },
);

const total = (period) => NAMES.reduce((sum, name) => sum + period[name], 0);
const timeOfDay = (millis) => new Date(millis).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });

/** Each minute of an hour, or each half hour of a day. */
function gather(minutes, isDay) {
  const [count, step] = isDay ? [48, 1800e3] : [60, 60e3];
  const first = (Math.floor(relayClock.now / step) - count + 1) * step;
  const periods = Array.from({ length: count }, (_, index) => ({
    at: first + index * step,
    delivered: 0,
    deferred: 0,
    failed: 0,
    reports: 0,
  }));
  for (const minute of minutes) {
    const period = periods[Math.floor((instant(minute.minute) - first) / step)];
    if (period) NAMES.forEach((name) => (period[name] += minute[name]));
  }
  return periods;
}

/** A round number that is at least `most`, and whose half is whole. */
function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 1)));
  return [2, 4, 6, 8, 10].map((factor) => factor * power).find((round) => round >= most);
}

export function chartView() {
  const isDay = place().range === "24";
  const periods = gather(activity.value ?? [], isDay);
  const sums = NAMES.map((name) => `${number(periods.reduce((sum, period) => sum + period[name], 0))} ${SERIES[name]}`);
  const legend = h(
    "ul",
    { id: "legend" },
    sums.map((text, index) => h("li", { class: NAMES[index] }, text)),
  );
  const range = choice(
    "range",
    "Period",
    [
      ["1", "Hour"],
      ["24", "Day"],
    ],
    place().range,
    (range) => go({ range }),
  );
  return h(
    "section",
    { id: "activity", class: "card" },
    bar({}, h("h2", {}, "Activity"), legend, range),
    h("svg", { id: "chart", role: "img", height: HEIGHT, "aria-label": sums.join(", ") }, shapes(periods)),
    quiet(
      `Recipients in each ${isDay ? "half hour" : "minute"}, by how a try ended. One that is deferred counts at each try.`,
    ),
  );
}

function shapes(periods) {
  const width = document.getElementById("chart")?.getBoundingClientRect().width ?? 0;
  const [top, slot] = [ceiling(Math.max(...periods.map(total))), Math.max(width - MARGIN.left, 0) / periods.length];
  const x = (index) => MARGIN.left + index * slot;
  const y = (value) => HEIGHT - MARGIN.bottom - (value / top) * (HEIGHT - MARGIN.bottom - MARGIN.top);
  const grid = [0, top / 2, top].map((value) => [
    h("line", { x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }),
    h(
      "text",
      { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" },
      value.toLocaleString("en", { notation: "compact" }),
    ),
  ]);
  const every = periods.length / (width < 600 ? 3 : 6);
  const times = periods.map(
    (period, index) => index % every === 0 && h("text", { x: x(index), y: HEIGHT - 4 }, timeOfDay(period.at)),
  );
  const stack = (period, index) => {
    let base = y(0);
    const parts = NAMES.filter((name) => period[name] > 0).map((name) => {
      // One failure among thousands must still show.
      const height = Math.max(y(0) - y(period[name]), 1.5);
      base -= height;
      return h("rect", { class: name, x: x(index), width: slot * 0.78, y: base, height });
    });
    const words = NAMES.map((name) => `${number(period[name])} ${SERIES[name]}`).join(", ");
    return h("g", {}, h("title", {}, `${timeOfDay(period.at)}: ${words}`), parts);
  };
  return [grid, times, periods.map(stack)];
}

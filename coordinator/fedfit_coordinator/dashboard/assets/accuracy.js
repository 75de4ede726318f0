import { coordinator, read } from "./api.js";
import { h, svg } from "./dom.js";
import { certainty, command, percent, plural, size } from "./format.js";
import { card, code, empty, hint, tabs } from "./parts.js";

const VERSIONS = 200;
const COLOURS = 6;
const MOST_DOTS = 60;
const MARGIN = { left: 42, right: 12, top: 10, bottom: 36 };

const SOURCES = { validation: "Validation set", hold_out_before: "Shared", hold_out_after: "Personal" };

export class AccuracySection {
  constructor(path, refresh) {
    Object.assign(this, { path, refresh, chosen: null });
  }

  load() {
    return read(`${this.path}/versions`, { limit: VERSIONS });
  }

  render(status, versions) {
    const source = this.chosen ?? usualSource(status);
    const lines = linesOf(status.ladder, versions.items, source);
    const choose = (chosen) => {
      this.chosen = chosen;
      this.refresh();
    };
    const rollbacks = versions.items.filter((version) => version.rollback_of != null);
    const cut = versions.next != null && ` The last ${VERSIONS} versions.`;
    return card(
      "Accuracy",
      { tools: tabs("Accuracy shown", SOURCES, source, choose) },
      lines.length
        ? [chart(lines, rollbacks), legend(lines, status), hint(meaning(status, source), latest(versions.items, source), cut)]
        : lack(status, source),
    );
  }
}

const isPrivate = ({ privacy }) => privacy.epsilon != null || privacy.secure_aggregation;
const usualSource = (status) => (status.validation_images ? "validation" : "hold_out_after");

// The latest figure for each size that has one.
export const bySize = (status, versions) =>
  linesOf(status.ladder, versions.items, usualSource(status)).map(({ label, points }) => [`Accuracy: ${label}`, percent(points.at(-1)[1], 0)]);

function linesOf(ladder, versions, source) {
  const tone = (rung) => `tone-${rung % COLOURS}${rung < COLOURS ? "" : " dashed"}`;
  const lines = ladder.map((_, rung) => ({ label: size(ladder, rung), tone: tone(rung), points: [] }));
  for (const version of [...versions].reverse()) {
    for (const one of version.accuracy) {
      if (one[source] != null) lines[one.rung].points.push([version.round, one[source]]);
    }
  }
  return lines.filter((line) => line.points.length);
}

function meaning(status, source) {
  if (source === "validation") return `The shared model on your ${plural(status.validation_images, "image")}.`;
  const when = source === "hold_out_before" ? "before" : "after";
  return `On the devices' own held-out images, ${when} personalising.`;
}

function latest(versions, source) {
  const key = { hold_out_before: "shared", hold_out_after: "personal" }[source];
  const estimate = versions.find((version) => version[key])?.[key];
  return estimate && ` The latest, with its 95% interval: ${percent(estimate.accuracy)} ${certainty(estimate)}.`;
}

function lack(status, source) {
  const upload = command("fedfit", "validation", status.name, "--data", "photos", "--url", coordinator.url);
  if (source !== "validation") {
    if (!isPrivate(status)) return empty("No figures yet. Devices with labelled images report them as they train.");
    return empty("In a private federation, devices report no accuracy. To score it on samples of your own: ", code(upload));
  }
  if (status.validation_images) return empty("The first version is being scored.");
  if (!status.has_shared_model) return empty(`Method ${status.method} has no shared model to score.`);
  return empty("To score every version, size and class: ", code(upload));
}

function ticks(low, high, most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, (high - low) / most)));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((step) => (high - low) / step <= most);
  const [first, last] = [Math.floor(low / step), Math.ceil(high / step)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

function chart(lines, rollbacks) {
  const width = Math.min(760, document.documentElement.clientWidth - 56);
  const height = Math.max(220, width * 0.4);
  const points = lines.flatMap((line) => line.points);
  const [rounds, shares] = [points.map(([round]) => round), points.map(([, share]) => 100 * share)];
  const xs = ticks(Math.min(...rounds), Math.max(...rounds, Math.min(...rounds) + 1), width / 70);
  const ys = ticks(Math.max(0, Math.min(...shares) - 1), Math.min(100, Math.max(...shares) + 1), 6);
  const scale = (marks, from, to) => (value) =>
    +(from + ((value - marks[0]) / (marks.at(-1) - marks[0])) * (to - from)).toFixed(1);
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const [x, y] = [scale(xs, left, right), scale(ys, bottom, MARGIN.top)];
  const draw = ({ label, tone, points }) =>
    svg(
      "g",
      { class: `line ${tone}`, "data-key": label },
      svg("polyline", { points: points.map(([round, share]) => `${x(round)},${y(100 * share)}`).join(" ") }),
      (points.length > MOST_DOTS ? points.slice(-1) : points).map(([round, share]) =>
        svg(
          "circle",
          { cx: x(round), cy: y(100 * share), r: 2.5 },
          svg("title", {}, `${label}, round ${round}: ${percent(share)}`),
        ),
      ),
    );
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Accuracy by round and size" },
    ys.map((mark) => [
      svg("line", { x1: left, x2: right, y1: y(mark), y2: y(mark) }),
      svg("text", { x: left - 6, y: y(mark) + 4, "text-anchor": "end" }, `${mark}%`),
    ]),
    xs.map((mark) => svg("text", { x: x(mark), y: bottom + 16, "text-anchor": "middle" }, mark)),
    svg("text", { x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, "Round"),
    rollbacks
      .filter(({ round }) => xs[0] <= round && round <= xs.at(-1))
      .map(({ round, rollback_of }) =>
        svg(
          "line",
          { class: "rollback", x1: x(round), x2: x(round), y1: MARGIN.top, y2: bottom },
          svg("title", {}, `Rollback to version ${rollback_of}`),
        ),
      ),
    [...lines].reverse().map(draw),
  );
}

function legend(lines, status) {
  const entry = ({ label, tone, points }) => {
    const [round, share] = points.at(-1);
    const age = round < status.rounds_completed - 1 && ` in round ${round}`;
    return h("li", { class: tone }, `${label} `, h("b", {}, percent(share)), age);
  };
  return h("ul", { class: "legend", "aria-label": "Latest accuracy" }, lines.map(entry));
}

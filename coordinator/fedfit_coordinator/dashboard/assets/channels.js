import { read } from "./api.js";
import { h, svg } from "./dom.js";
import { plural } from "./format.js";
import { card, empty, hint, name } from "./parts.js";

const SHADES = 20;
const LETTER_PIXELS = 7;

export class ChannelsSection {
  constructor(path, devices) {
    Object.assign(this, { path, devices, use: null, version: null });
  }

  // It follows the table of devices, page for page.
  async load(status) {
    if (status.version !== this.version) {
      this.use = (await read(`${this.path}/channels`)).updates;
      this.version = status.version;
    }
    return read(`${this.path}/holdings`, this.devices.query);
  }

  render(status, holdings) {
    let total = 0;
    const groups = Object.entries(this.use).map(([group, counts]) => {
      total += counts.length;
      return { group, counts, start: total - counts.length };
    });
    const counts = groups.flatMap((one) => one.counts);
    const most = counts.reduce((a, b) => Math.max(a, b), 0);
    if (!total) return card("Channels", { wide: true }, empty("This model has no channel that could be pruned."));
    if (!most) return card("Channels", { wide: true }, empty("Once a round closes, this shows who trains which channels."));

    const seams = svg("path", { class: "seams", d: groups.slice(1).map(({ start }) => `M${start} 0v1`).join("") });
    const strip = (label, ...paths) =>
      svg(
        "svg",
        { class: "strip", viewBox: `0 0 ${total} 1`, preserveAspectRatio: "none", role: "img", "aria-label": label },
        svg("title", {}, label),
        paths,
        seams.cloneNode(),
      );
    const shades = Array.from({ length: SHADES }, (_, shade) => {
      const d = runs(counts.map((count) => Math.ceil((SHADES * count) / most) === shade + 1));
      return d ? svg("path", { class: "use", d, "fill-opacity": (shade + 1) / SHADES }) : null;
    });
    const holder = ({ device_id, device, selection }) => {
      const held = heldOf(groups, selection, total);
      const label = `${held.filter(Boolean).length} of ${plural(total, "channel")}`;
      return row(device_id, name(device), strip(label, svg("path", { class: "held", d: runs(held) })));
    };
    return card(
      "Channels",
      { wide: true },
      row("names", "", names(groups, total)),
      row("use", h("b", {}, "Times trained"), strip(`Up to ${plural(most, "update")} a channel`, shades)),
      holdings.items.filter((one) => one.selection).map(holder),
      hint(
        `Each layer's channels, left to right. The strongest colour is ${plural(most, "update")}. `,
        "Below it, what the devices listed above held in their last update.",
      ),
    );
  }
}

const row = (key, label, content) => h("div", { class: "channels", "data-key": key }, h("span", {}, label), content);

// Only the names that fit above their layer.
function names(groups, total) {
  const width = Math.min(1200, document.documentElement.clientWidth) * 0.72 - 56;
  const fits = ({ group, counts }) => (width * counts.length) / total >= LETTER_PIXELS * group.length + 4;
  const label = ({ group, start }) => svg("text", { x: `${(100 * start) / total}%`, dx: 2, y: 12 }, group);
  return svg("svg", { class: "names", "aria-hidden": "true" }, groups.filter(fits).map(label));
}

function heldOf(groups, selection, total) {
  const held = new Array(total).fill(false);
  for (const { group, start } of groups) {
    const kept = selection[group];
    if (Array.isArray(kept)) for (const channel of kept) held[start + channel] = true;
    else held.fill(true, start, start + kept);
  }
  return held;
}

// One rectangle for each run of neighbours, so that thousands of channels make a short path.
function runs(marked) {
  let path = "";
  for (let start = marked.indexOf(true); start >= 0; ) {
    const after = marked.indexOf(false, start);
    const end = after < 0 ? marked.length : after;
    path += `M${start} 0H${end}V1H${start}z`;
    start = marked.indexOf(true, end);
  }
  return path;
}

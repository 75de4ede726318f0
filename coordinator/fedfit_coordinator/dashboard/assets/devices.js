import { act, ask } from "./actions.js";
import { read } from "./api.js";
import { h } from "./dom.js";
import { ago, bytes, certainty, figure, percent, plural, size } from "./format.js";
import { Pager, badge, bar, button, card, code, empty, name, table, tabs } from "./parts.js";

const TYPING_MS = 200;

const STATES = { "": "All", training: "Training", waiting: "Waiting", idle: "Idle", revoked: "Revoked" };

const COSTS = {
  macs_fraction: ["Size", (share) => `${figure(100 * share)}%`],
  memory_mb: ["Memory", (mib) => bytes(mib * 2 ** 20)],
  round_seconds: ["Round", (seconds) => `${figure(seconds)} s`],
  upload_bytes: ["Upload", bytes],
  latency_ms: ["Latency", (ms) => `${figure(ms)} ms`],
  file_bytes: ["File", bytes],
};

export class DevicesSection {
  constructor(path, refresh) {
    Object.assign(this, { path, refresh, search: "", state: "", pager: new Pager(15, refresh) });
  }

  get query() {
    return { ...this.pager.query, search: this.search, state: this.state };
  }

  load() {
    return read(`${this.path}/devices`, this.query);
  }

  filter(change, delay) {
    Object.assign(this, change);
    this.pager.reset();
    clearTimeout(this.timer);
    this.timer = setTimeout(this.refresh, delay);
  }

  async revoke(device) {
    const warning = h("p", {}, "It can neither train nor fetch models again. What it has taught the model stays.");
    if (await ask(["Revoke ", name(device.name), "?"], warning, "Revoke")) {
      await act("DELETE", `${this.path}/devices/${device.id}/token`, `Revoked device ${device.id}.`);
      this.refresh();
    }
  }

  render(status, page) {
    if (!status.devices) {
      const token = code(`fedfit token create join --federation ${status.name}`);
      const advice = ["No device has joined. Run ", code("fedfit join"), " on one, with a token from ", token];
      return card("Devices", { wide: true }, empty(advice));
    }
    const columns = {
      Device: (one) => [name(one.name), h("small", {}, hardware(one))],
      State: (one) => [badge(one.state), h("small", {}, one.reason && name(one.reason))],
      Trains: (one) => (one.rung == null ? "–" : [size(status.ladder, one.rung), h("small", {}, `rung ${one.rung}`)]),
      "Used, of its budget": usage,
      Accuracy: accuracy,
      Seen: (one) => ago(one.last_seen_at),
      Action: (one) =>
        one.state !== "revoked" &&
        button("Revoke", () => this.revoke(one), { class: "for-admins", "aria-label": `Revoke ${one.name}` }),
    };
    const search = h("input", {
      type: "search",
      maxlength: 200,
      value: this.search,
      placeholder: "Search by name",
      "aria-label": "Search devices",
      oninput: (event) => this.filter({ search: event.target.value.trim() }, TYPING_MS),
    });
    const states = tabs("Devices shown", STATES, this.state, (state) => this.filter({ state }, 0));
    return card(
      "Devices",
      { wide: true, tools: h("div", { class: "tools" }, search, states) },
      page.items.length ? table(columns, page.items, (one) => one.id) : empty("No device matches."),
      this.pager.controls("devices", page),
    );
  }
}

function hardware({ id, profile }) {
  const parts = profile ? [profile.board ?? profile.machine, plural(profile.cores, "core"), bytes(profile.memory_bytes)] : [];
  return name([`#${id}`, ...parts].join(" · "));
}

function usage({ budget, used }) {
  const rows = Object.entries(COSTS)
    .filter(([key]) => budget[key])
    .map(([key, [label, format]]) => {
      const text = `${used[key] == null ? "–" : format(used[key])} of ${format(budget[key])}`;
      const share = (used[key] ?? 0) / budget[key];
      return h("div", { class: "usage" }, h("span", {}, label), bar(share, share > 1 ? "bad" : ""), h("span", {}, text));
    });
  return rows.length ? rows : "–";
}

function accuracy({ hold_out_before: before, hold_out_in_use: after, hold_out: estimate }) {
  return [
    percent(after),
    h("small", {}, estimate && certainty(estimate)),
    h("small", {}, before != null && `${percent(before)} shared`),
  ];
}

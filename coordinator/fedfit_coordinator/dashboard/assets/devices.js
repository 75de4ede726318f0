import { ask, attempt } from "./actions.js";
import { read, send } from "./api.js";
import { h } from "./dom.js";
import { ago, bytes, certainty, figure, percent, plural, shareOfSize, size } from "./format.js";
import { Pager, badge, bar, button, card, empty, name, table, tabs } from "./parts.js";
import { stateOf } from "./tokens.js";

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

const ORDERS = { Device: "name", "Round time": "round_seconds", Trains: "trains", "Predicts with": "predicts", Version: "version", Seen: "last_seen" };

export class DevicesSection {
  constructor(path, refresh, invite) {
    Object.assign(this, { path, refresh, invite, pager: new Pager(15, refresh) });
    this.only = { search: "", state: "", sort: null, descending: false };
  }

  get query() {
    return { ...this.pager.query, ...this.only };
  }

  load() {
    return this.pager.read(`${this.path}/devices`, this.only);
  }

  filter(change, delay = 0) {
    Object.assign(this.only, change);
    this.pager.reset();
    clearTimeout(this.timer);
    this.timer = setTimeout(this.refresh, delay);
  }

  // The slowest, largest and latest come first.
  heading(text) {
    const sort = ORDERS[text];
    if (!sort) return [{}, text];
    const isChosen = this.only.sort === sort;
    const descending = isChosen ? !this.only.descending : sort !== "name";
    const attributes = { "aria-sort": isChosen && (this.only.descending ? "descending" : "ascending") };
    return [attributes, button(text, () => this.filter({ sort, descending }), { class: "sort" })];
  }

  async revoke(device, status) {
    const canSetAside = status.method === "head" && !status.privacy.secure_aggregation;
    const revoke = async () => {
      const token = await read(`tokens/${device.join_token_id}`);
      const offer = [
        h("p", {}, `It still has join token ${token.id}, and with that it can join again as a new device.`),
        h("label", { class: "check" }, h("input", { type: "checkbox", name: "withToken" }), `Revoke join token ${token.id} too. Other devices stay.`),
      ];
      const content = [
        h("p", {}, "This enrolment can no longer train or fetch models."),
        canSetAside
          ? [
              h("p", {}, "What it has taught is set aside at once. The model loses any class that only this device has taught."),
              h("label", { class: "check" }, h("input", { type: "checkbox", name: "keep" }), "Keep what it has taught"),
            ]
          : h("p", {}, "What it has taught the model stays."),
        stateOf(token) === "valid" ? offer : h("p", {}, `Its join token is ${stateOf(token)}, so it needs a new one to join again.`),
      ];
      const form = await ask(["Revoke ", name(device.name), `, device ${device.id}?`], content, "Revoke");
      if (!form) return false;
      if (form.withToken) await send("DELETE", `tokens/${token.id}`);
      await send("DELETE", `${this.path}/devices/${device.id}/token`, { keep: form.keep && true });
      return form.withToken ? ` and join token ${token.id}` : "";
    };
    await attempt(revoke, (also) => `Revoked device ${device.id}${also}.`);
    this.refresh();
  }

  render(status, page) {
    if (!page.items.length && !page.view.search && !page.view.state && !this.only.search) {
      const invite = button("Get a join command", this.invite, { class: "primary for-admins" });
      return card("Devices", { wide: true }, empty("No device has joined. ", invite));
    }
    const columns = {
      Device: (one) => [name(one.name), h("small", {}, hardware(one))],
      State: (one) => [
        badge(one.state),
        [one.set_aside, one.reason].filter(Boolean).map((text) => h("small", { class: "reason", title: text }, name(text))),
      ],
      "Round time": (one) => (one.round_seconds == null ? "–" : `${figure(one.round_seconds)} s`),
      Trains: (one) => (one.rung == null ? "–" : size(status.ladder, one.rung)),
      "Predicts with": ({ used }) => [
        used.macs_fraction == null ? "–" : shareOfSize(used.macs_fraction),
        h("small", {}, used.file_bytes != null && bytes(used.file_bytes)),
      ],
      Version: (one) => one.version ?? "–",
      "Used, of its budget": usage,
      Accuracy: accuracy,
      Seen: (one) => ago(one.last_seen_at),
      Action: (one) =>
        one.state !== "revoked" &&
        button("Revoke", () => this.revoke(one, status), { class: "for-admins", "aria-label": `Revoke ${one.name}` }),
    };
    const search = h("input", {
      type: "search",
      maxlength: 200,
      value: this.only.search,
      placeholder: "Search by name",
      "aria-label": "Search devices",
      oninput: (event) => this.filter({ search: event.target.value.trim() }, TYPING_MS),
    });
    const states = tabs("Devices shown", STATES, this.only.state, (state) => this.filter({ state }));
    const options = { view: page.view, heading: (text) => this.heading(text) };
    return card(
      "Devices",
      { wide: true, tools: h("div", { class: "tools" }, search, states) },
      page.items.length ? table(columns, page.items, (one) => one.id, options) : empty("No device matches."),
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

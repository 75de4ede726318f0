import { read } from "./api.js";
import { h } from "./dom.js";
import { ago, count, rounds, state } from "./format.js";
import { Pager, badge, card, code, empty, name, table } from "./parts.js";

const FEDERATION = {
  Name: (one) => h("a", { href: `#/${encodeURIComponent(one.name)}` }, name(one.name)),
  State: (one) => badge(state(one)),
  Method: (one) => one.method,
  Rounds: rounds,
  Devices: (one) => count(one.devices),
};

const ENTRY = {
  When: (entry) => ago(entry.at),
  Who: (entry) => name(entry.actor),
  Federation: (entry) => name(entry.federation ?? "–"),
  What: (entry) => entry.action,
  Detail: (entry) => Object.entries(entry.detail).map(([key, value]) => `${key}: ${value}`).join(", ") || "–",
};

export class OverviewPage {
  constructor(refresh) {
    this.federations = new Pager(50, refresh);
    this.audit = new Pager(10, refresh);
  }

  load() {
    return Promise.all([read("federations", this.federations.query), read("audit", this.audit.query)]);
  }

  render([federations, audit]) {
    const list = federations.items.length
      ? table(FEDERATION, federations.items, (one) => one.name)
      : empty("No federations yet. Create one: ", code("fedfit create pets --classes cat,dog"));
    const log = audit.items.length
      ? table(ENTRY, audit.items, (entry) => entry.id)
      : empty("Whatever an admin changes is recorded here.");
    return [
      h("h1", {}, "Coordinator"),
      card("Federations", { wide: true }, list, this.federations.controls("federations", federations)),
      card("Audit log", { wide: true }, log, this.audit.controls("the audit log", audit)),
    ];
  }
}

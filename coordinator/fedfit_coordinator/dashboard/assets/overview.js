import { createFederation } from "./creation.js";
import { h } from "./dom.js";
import { ago, count, rounds, state } from "./format.js";
import { Pager, badge, button, card, empty, name, table } from "./parts.js";
import { TokensSection } from "./tokens.js";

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
  Detail: (entry) => Object.entries(entry.detail).map(([key, value]) => `${key}: ${inWords(value)}`).join("; ") || "–",
};

function inWords(value) {
  if (value === null || typeof value !== "object") return String(value ?? "none");
  return (Array.isArray(value) ? value : Object.entries(value).map(([from, to]) => `${from} to ${inWords(to)}`)).join(", ");
}

export class OverviewPage {
  constructor(refresh) {
    this.federations = new Pager(50, refresh);
    this.audit = new Pager(10, refresh);
    this.tokens = new TokensSection(null, refresh);
  }

  load() {
    return Promise.all([this.federations.read("federations"), this.audit.read("audit"), this.tokens.load()]);
  }

  render([federations, audit, tokens]) {
    const list = federations.items.length ? table(FEDERATION, federations.items, (one) => one.name) : empty("No federations yet.");
    const log = audit.items.length
      ? table(ENTRY, audit.items, (entry) => entry.id)
      : empty("Whatever an admin changes is recorded here.");
    const create = button("Create a federation", createFederation, { class: "primary for-admins" });
    return [
      h("h1", {}, "Coordinator"),
      card("Federations", { wide: true, tools: create }, list, this.federations.controls("federations", federations)),
      this.tokens.render(null, tokens),
      card("Audit log", { wide: true }, log, this.audit.controls("the audit log", audit)),
    ];
  }
}

// List, make and revoke tokens, and show the command that joins with one.

import { act, ask, notify } from "./actions.js";
import { coordinator, now, send } from "./api.js";
import { h } from "./dom.js";
import { ago, command, count, duration } from "./format.js";
import { Pager, badge, button, card, empty, field, hint, name, option, table } from "./parts.js";

const ROLES = { join: "Join", read: "Read-only", admin: "Admin" };

function stateOf({ revoked_at, expires_at, uses, max_uses }) {
  if (revoked_at != null) return "revoked";
  if (expires_at != null && expires_at <= now()) return "expired";
  return max_uses != null && uses >= max_uses ? "used up" : "valid";
}

function showSecret(title, text, ...explanation) {
  const shown = h("code", { class: "secret", tabindex: 0 }, text);
  const copy = async (event) => {
    getSelection().selectAllChildren(shown);
    // A page on plain HTTP has no clipboard, and then the text is at least selected.
    const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
    event.target.textContent = copied ? "Copied" : "Selected: press Ctrl+C";
  };
  const content = [explanation, shown, button("Copy", copy), hint("The token is shown only now.")];
  return ask(title, content, "Done", { tone: "primary", cancel: null });
}

export function showJoinCommand(token) {
  const words = ["fedfit", "join", coordinator.url, "--token", token, "--data", "photos", "--out", "model.onnx"];
  const { hostname, protocol } = new URL(coordinator.url);
  const [isLocal, isPlain] = [/^(localhost|127\.|\[::1\])/.test(hostname), protocol === "http:"];
  if (isPlain && !isLocal) words.push("--plain-http");
  return showSecret(
    "Join a device",
    command(...words),
    h("p", {}, "Run this on each device, beside a folder named photos that has a folder for each class."),
    isLocal && hint(isPlain ? "That address is local. For other machines, serve with --host 0.0.0.0." : `On other machines, put this one's name or address in place of ${hostname}.`),
  );
}

// A join token for `federation`, or without one a token for people and programs.
export async function makeToken(federation) {
  const number = { type: "number", min: 0, step: "any" };
  const fields = [
    !federation && h("label", {}, "Role", h("select", { name: "role" }, option("read", ROLES.read), option("admin", ROLES.admin))),
    field("Label, to recognise it by", "label", { maxlength: 200 }),
    field("Days until it expires; 0 is never", "days", { ...number, value: federation ? 30 : 0 }),
    federation ? field("Devices that it admits", "max_uses", { type: "number", min: 1, placeholder: "Any number" }) : null,
  ];
  const submit = async ({ role = "join", label, days, max_uses }) => {
    const request = { role, federation, label: label.trim() || null, days: days ? +days : null, max_uses: +max_uses || null };
    return (await send("POST", "tokens", {}, request)).json();
  };
  const made = await ask(federation ? "Make a join token" : "Make a token", fields, "Make it", { tone: "primary", submit });
  if (!made) return;
  notify(`Made token ${made.id}.`);
  await (federation ? showJoinCommand(made.token) : showSecret(`${ROLES[made.role]} token`, made.token));
}

export class TokensSection {
  constructor(federation, refresh) {
    Object.assign(this, { federation, refresh, made: 0, pager: new Pager(8, refresh) });
  }

  load() {
    return this.pager.read("tokens", { federation: this.federation });
  }

  async make() {
    await makeToken(this.federation);
    this.made += 1;
    this.refresh();
  }

  async revoke({ id, role }) {
    const effect = role === "join" ? "It admits no more devices. Those that have joined stay." : "It stops working at once.";
    if (await ask(`Revoke token ${id}?`, h("p", {}, effect), "Revoke")) {
      await act("DELETE", `tokens/${id}`, `Revoked token ${id}.`);
      this.refresh();
    }
  }

  render(_, page) {
    const columns = {
      Token: (one) => [`#${one.id} `, one.label && name(one.label)],
      Role: (one) => [ROLES[one.role], h("small", {}, !this.federation && one.federation && name(one.federation))],
      State: (one) => badge(stateOf(one)),
      Admitted: (one) => (one.role === "join" ? count(one.uses) + (one.max_uses ? ` of ${count(one.max_uses)}` : "") : "–"),
      Made: (one) => ago(one.created_at),
      Expires: (one) => (one.expires_at > now() ? `in ${duration(one.expires_at - now())}` : one.expires_at ? ago(one.expires_at) : "never"),
      Action: (one) =>
        one.revoked_at == null &&
        button("Revoke", () => this.revoke(one), { class: "for-admins", "aria-label": `Revoke token ${one.id}` }),
    };
    const make = button(this.federation ? "Make a join token" : "Make a token", () => this.make(), { class: "for-admins" });
    return card(
      "Tokens",
      { wide: true, tools: make },
      page.items.length ? table(columns, page.items, (one) => one.id, { view: [page.view, this.made] }) : empty("None yet."),
      this.pager.controls("tokens", page),
      !this.federation && hint("The first admin token is not listed: it is set where the coordinator starts."),
    );
  }
}

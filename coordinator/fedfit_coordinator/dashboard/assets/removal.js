// Revoke or erase a device, after saying what that does in this federation.

import { ask, attempt } from "./actions.js";
import { send } from "./api.js";
import { h } from "./dom.js";
import { name } from "./parts.js";

const TOKEN_GOES = "Its join token is revoked too, or it could come back. Other devices stay, and new ones need a new token.";
const LOSES = "The model loses any class that only this device has taught.";
const STAYS = "What it has taught the model stays.";

const paragraphs = (...texts) => texts.map((text) => h("p", {}, text));

async function remove(verb, device, content, request) {
  const title = [`${verb} `, name(device.name), `, device ${device.id}?`];
  const done = `${verb}d device ${device.id}. New devices need a new join token.`;
  await attempt(async () => Boolean(await ask(title, content, verb, { submit: request })), done);
}

export function revokeDevice(path, device, { can_set_aside }) {
  const keep = h("label", { class: "check" }, h("input", { type: "checkbox", name: "keep" }), "Keep what it has taught");
  const effect = can_set_aside ? `What it has taught is set aside at once, unless you keep it. ${LOSES}` : STAYS;
  const content = [paragraphs("It can no longer train or fetch models.", TOKEN_GOES, effect), can_set_aside && keep];
  return remove("Revoke", device, content, (form) => send("DELETE", `${path}/devices/${device.id}/token`, { keep: form.keep && true }));
}

export function eraseDevice(path, device, { can_set_aside }) {
  const effect = can_set_aside ? `What it has taught is deleted, from kept versions too. ${LOSES}` : STAYS;
  const content = paragraphs("Its name, profile, reports and updates are deleted. That cannot be undone.", TOKEN_GOES, effect);
  return remove("Erase", device, content, () => send("DELETE", `${path}/devices/${device.id}`));
}

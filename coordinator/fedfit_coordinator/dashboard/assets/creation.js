import { ask } from "./actions.js";
import { coordinator, ownUrl, send } from "./api.js";
import { h } from "./dom.js";
import { command } from "./format.js";
import { code, field, hint } from "./parts.js";
import { showJoinCommand } from "./tokens.js";

const DOWNLOAD_MS = 900_000;

export async function createFederation() {
  const whole = { type: "number", min: 1 };
  const other = command("fedfit", "create", "pets", "--classes", "cat,dog", "--model", "cnn", "--url", coordinator.url);
  const progress = h("p", { "aria-live": "polite" });
  const fields = [
    field("Name", "name", { required: true, maxlength: 64, placeholder: "pets" }),
    field("Classes, with commas between them", "classes", { required: true, placeholder: "cat, dog" }),
    field("Rounds; empty for no end", "rounds", whole),
    field("Fewest devices in a round", "quorum", { ...whole, value: 1, required: true }),
    h("label", { class: "check" }, h("input", { type: "checkbox", name: "secure" }), "Secure aggregation, with at least 3 devices in a round"),
    h("label", { class: "check" }, h("input", { type: "checkbox", name: "teacher", checked: true }), "A teacher: a large network that each device fetches once"),
    hint("It starts from networks that are pre-trained on photos. Other models come from the command line: ", code(other)),
    progress,
  ];
  const submit = async ({ name, classes, teacher, rounds, quorum, secure }) => {
    const request = {
      name: name.trim(),
      classes: classes.split(",").filter((one) => one.trim()),
      teacher: Boolean(teacher),
      rounds: +rounds || null,
      quorum: Math.max(+quorum, secure ? 3 : 1),
      secure_aggregation: Boolean(secure),
    };
    progress.textContent = "The coordinator is fetching and pruning the networks.";
    const sent = send("POST", "federations", { called_as: ownUrl }, request, DOWNLOAD_MS);
    return (await sent.finally(() => (progress.textContent = ""))).json();
  };
  const created = await ask("Create a federation", fields, "Create", { tone: "primary", submit });
  if (!created) return;
  const before = location.hash;
  await showJoinCommand(created.join_token);
  if (location.hash === before) location.hash = `#/${encodeURIComponent(created.name)}`;
}

import { ask } from "./actions.js";
import { coordinator, ownUrl, send } from "./api.js";
import { h } from "./dom.js";
import { command } from "./format.js";
import { code, field, hint } from "./parts.js";
import { showJoinCommand } from "./tokens.js";

export async function createFederation() {
  const whole = { type: "number", min: 1 };
  const pretrained = command("fedfit", "create", "pets", "--classes", "cat,dog", "--preset", "photos", "--url", coordinator.url);
  const fields = [
    field("Name", "name", { required: true, maxlength: 64, placeholder: "pets" }),
    field("Classes, with commas between them", "classes", { required: true, placeholder: "cat, dog" }),
    field("Side of the images, in pixels", "image_size", { ...whole, value: 32, required: true }),
    field("Rounds; empty for no end", "rounds", { ...whole, value: 20 }),
    field("Fewest devices in a round", "quorum", { ...whole, value: 1, required: true }),
    h("label", { class: "check" }, h("input", { type: "checkbox", name: "secure" }), "Secure aggregation, with at least 3 devices in a round"),
    hint(
      "This trains a small network from nothing, which needs hundreds of images. ",
      "With fewer, start from a pre-trained one. That is prepared on your own machine: ",
      code(pretrained),
    ),
  ];
  const submit = async ({ name, classes, image_size, rounds, quorum, secure }) => {
    const request = {
      name: name.trim(),
      classes: classes.split(",").filter((one) => one.trim()),
      image_size: +image_size,
      rounds: +rounds || null,
      quorum: Math.max(+quorum, secure ? 3 : 1),
      secure_aggregation: Boolean(secure),
    };
    return (await send("POST", "federations", { called_as: ownUrl }, request)).json();
  };
  const created = await ask("Create a federation", fields, "Create", { tone: "primary", submit });
  if (!created) return;
  const before = location.hash;
  await showJoinCommand(created.join_token);
  if (location.hash === before) location.hash = `#/${encodeURIComponent(created.name)}`;
}

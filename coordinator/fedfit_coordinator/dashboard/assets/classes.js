// Change a federation's classes, after saying by name what that will do.

import { ask, attempt } from "./actions.js";
import { send } from "./api.js";
import { h } from "./dom.js";
import { hint, name, option } from "./parts.js";

function changeIn({ add, changed, name, action }) {
  if (action === "rename" && !name.trim()) throw new Error("give the class's new name");
  return {
    add: add.split(",").map((one) => one.trim()).filter(Boolean),
    rename: action === "rename" ? { [changed]: name.trim() } : {},
    remove: action === "remove" ? [changed] : [],
  };
}

function effects({ add, rename, remove }) {
  const item = (...content) => h("li", {}, content);
  return [
    ...add.map((one) => item("Add ", name(one), ". It is not predicted until a device has taught it.")),
    ...Object.entries(rename).map(([old, now]) => item("Rename ", name(old), " to ", name(now), ". Folders under the old name still count.")),
    ...remove.map((one) => item("Remove ", name(one), ". It is no longer predicted. Devices keep its samples.")),
  ];
}

export async function changeClasses(path, status) {
  const actions = [option("", "Keep it"), option("rename", "Rename it"), option("remove", "Remove it")];
  const fields = [
    h("label", {}, "Classes to add, with commas between them", h("input", { name: "add" })),
    h("label", {}, "An existing class", h("select", { name: "changed" }, status.classes.map((one) => option(one)))),
    h("label", {}, "What to do with it", h("select", { name: "action" }, actions)),
    h("label", {}, "Its new name, to rename it", h("input", { name: "name" })),
  ];
  // The form stays open below the question, so that a refusal or a second thought loses nothing.
  const submit = async (form) => {
    const change = changeIn(form);
    if (!effects(change).length) throw new Error("that changes nothing: name a class to add, or choose to rename or remove one");
    const post = (dry_run) => send("POST", `${path}/classes`, {}, { ...change, dry_run });
    const { classes } = await (await post(true)).json();
    const outcome = [h("ul", {}, effects(change)), hint(`It will have ${classes.length} classes.`)];
    return (await ask("Change the classes?", outcome, "Change", { cancel: "Back" })) ? post(false) : undefined;
  };
  await attempt(async () => Boolean(await ask("Change classes", fields, "Continue", { tone: "primary", submit })), "Changed the classes.");
}

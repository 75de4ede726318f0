// Change a federation's classes, after a dry run has said what that will do.

import { ask, attempt } from "./actions.js";
import { send } from "./api.js";
import { h } from "./dom.js";
import { option } from "./parts.js";

function changeIn({ add, changed, name, action }) {
  return {
    add: add.split(",").filter((one) => one.trim()),
    rename: action === "rename" ? { [changed]: name } : {},
    remove: action === "remove" ? [changed] : [],
  };
}

export async function changeClasses(path, status) {
  const actions = [option("", "Keep it"), option("rename", "Rename it"), option("remove", "Remove it")];
  const fields = [
    h("label", {}, "Classes to add, with commas between them", h("input", { name: "add" })),
    h("label", {}, "An existing class", h("select", { name: "changed" }, status.classes.map((one) => option(one)))),
    h("label", {}, "What to do with it", h("select", { name: "action" }, actions)),
    h("label", {}, "Its new name, to rename it", h("input", { name: "name" })),
  ];
  const form = await ask("Change classes", fields, "Continue", { tone: "primary" });
  if (!form) return;
  const change = changeIn({ ...form, action: form.action || (form.name.trim() && "rename") });
  const post = (dry_run) => send("POST", `${path}/classes`, {}, { ...change, dry_run });
  await attempt(async () => {
    const { classes } = await (await post(true)).json();
    const outcome = [h("p", {}, `It will have ${classes.length} classes.`)];
    return Boolean(await ask("Change the classes?", outcome, "Change")) && post(false);
  }, "Changed the classes.");
}

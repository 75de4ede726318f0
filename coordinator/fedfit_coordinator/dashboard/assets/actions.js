// What an admin does: ask first, send, and say how it went.

import { send } from "./api.js";
import { h } from "./dom.js";
import { plural, sentence, size } from "./format.js";
import { button } from "./parts.js";

const NOTICE_MS = 8000;

let noticeTimer;

function notify(text, isBad = false) {
  const notice = document.querySelector("#notice");
  notice.textContent = text;
  notice.classList.toggle("bad", isBad);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), (isBad ? 4 : 1) * NOTICE_MS);
}

export async function attempt(work, done) {
  try {
    if ((await work()) !== false) notify(done);
  } catch (error) {
    notify(`${sentence(error.message)}.`, true);
  }
}

export const act = (method, path, done) => attempt(() => send(method, path), done);

// Resolves to the form's values, or to null if it is dismissed.
export function ask(title, content, verb, tone = "danger") {
  return new Promise((resolve) => {
    const dialog = h("dialog", { "aria-labelledby": "question" });
    const form = h(
      "form",
      { method: "dialog" },
      h("h2", { id: "question" }, title),
      content,
      h("footer", {}, button("Cancel", () => dialog.close()), h("button", { class: tone, value: "yes" }, verb)),
    );
    dialog.append(form);
    dialog.addEventListener("close", () => {
      resolve(dialog.returnValue ? Object.fromEntries(new FormData(form)) : null);
      dialog.remove();
    });
    document.body.append(dialog);
    dialog.showModal();
  });
}

export async function download(path, status, { number: version, rounds_trained }) {
  const choice = (label, name, options) => h("label", {}, label, h("select", { name }, options));
  const option = (value, text) => h("option", { value }, text);
  const sizes = status.ladder.map(({ parameters }, rung) => {
    const untrained = !rounds_trained[rung] ? ", not trained by any device" : "";
    return option(rung, `${size(status.ladder, rung)}: ${plural(parameters, "parameter")}${untrained}`);
  });
  const fields = [
    choice("Size", "rung", [option("", "The largest that is trained"), sizes]),
    choice("Format", "format", [option("onnx", "ONNX"), option("safetensors", "safetensors")]),
  ];
  const chosen = await ask(`Download version ${version}`, fields, "Download", "primary");
  if (!chosen) return;
  notify(`Downloading version ${version}…`);
  await attempt(async () => {
    const response = await send("GET", `${path}/model.${chosen.format}`, { version, rung: chosen.rung });
    const filename = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download: filename }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }, `Downloaded version ${version}.`);
}

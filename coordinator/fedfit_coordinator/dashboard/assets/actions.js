// What an admin does: ask first, send, and say how it went.

import { send } from "./api.js";
import { h } from "./dom.js";
import { bytes, sentence, size } from "./format.js";
import { button, option } from "./parts.js";

const NOTICE_MS = 8000;
const BYTES_A_PARAMETER = 4;

let noticeTimer;

export function notify(text, isBad = false) {
  const notice = document.querySelector("#notice");
  notice.textContent = text;
  notice.classList.toggle("bad", isBad);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), (isBad ? 4 : 1) * NOTICE_MS);
}

// `done` is a message, or makes one from the work's result.
export async function attempt(work, done) {
  try {
    const result = await work();
    if (result !== false) notify(typeof done === "function" ? done(result) : done);
  } catch (error) {
    notify(`${sentence(error.message)}.`, true);
  }
}

export const act = (method, path, done) => attempt(() => send(method, path), done);

// Resolves to the form's values, or to null if it is dismissed. With `submit` it resolves to that
// function's result. A refusal leaves the form open with its reason, and so does no result.
export function ask(title, content, verb, { tone = "danger", submit = (values) => values, cancel = "Cancel" } = {}) {
  return new Promise((resolve) => {
    let [result, isBusy] = [null, false];
    const id = `question-${document.querySelectorAll("dialog").length}`;
    const dialog = h("dialog", { "aria-labelledby": id });
    const mistake = h("p", { class: "mistake", "aria-live": "assertive" });
    const onsubmit = async (event) => {
      event.preventDefault();
      if (isBusy) return;
      isBusy = true;
      try {
        mistake.textContent = "";
        result = (await submit(Object.fromEntries(new FormData(event.target)))) ?? null;
        if (result) dialog.close();
      } catch (error) {
        mistake.textContent = `${sentence(error.message)}.`;
      }
      isBusy = false;
    };
    const buttons = [cancel && button(cancel, () => dialog.close()), h("button", { class: tone }, verb)];
    dialog.append(h("form", { onsubmit }, h("h2", { id }, title), content, mistake, h("footer", {}, buttons)));
    dialog.addEventListener("close", () => {
      resolve(result);
      dialog.remove();
    });
    document.body.append(dialog);
    dialog.showModal();
  });
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

// Without a `number`, it is whichever version is the latest when the form is sent.
export async function download(path, status, { number: version, rounds_trained }) {
  const choice = (label, name, options) => h("label", {}, label, h("select", { name }, options));
  const sizes = status.ladder.map(({ parameters }, rung) => {
    const untrained = !rounds_trained[rung] ? ", not trained by any device" : "";
    return option(rung, `${size(status.ladder, rung)}: about ${bytes(BYTES_A_PARAMETER * parameters)}${untrained}`);
  });
  const fields = [
    choice("Size", "rung", [option("", "The largest that is trained"), sizes]),
    choice("Format", "format", [option("onnx", "ONNX"), option("safetensors")]),
  ];
  const which = version == null ? "the latest version" : `version ${version}`;
  const chosen = await ask(`Download ${which}`, fields, "Download", { tone: "primary" });
  if (!chosen) return;
  notify(`Downloading ${which}…`);
  const fetchFile = (version) => send("GET", `${path}/model.${chosen.format}`, { version, rung: chosen.rung });
  const orLatest = async (error) => {
    if (error.status !== 404 || version == null) throw error;
    const offer = h("p", {}, "Newer rounds have replaced it. Only recent and pinned versions are kept.");
    return (await ask(`Version ${version} has gone`, offer, "Download the latest", { tone: "primary" })) && fetchFile();
  };
  await attempt(async () => {
    const response = await fetchFile(version).catch(orLatest);
    if (!response) return false;
    const filename = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download: filename }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    return filename;
  }, (filename) => `Downloaded ${filename}.`);
}

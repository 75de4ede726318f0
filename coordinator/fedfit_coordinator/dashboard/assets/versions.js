import { act, ask, download } from "./actions.js";
import { h } from "./dom.js";
import { ago, percent } from "./format.js";
import { Pager, badge, button, card, table } from "./parts.js";

export class VersionsSection {
  constructor(path, refresh) {
    Object.assign(this, { path, refresh, rollbacks: 0, pager: new Pager(8, refresh) });
  }

  // Only those that still have their weights, so that an old pinned one is not pages away.
  async load() {
    const rollbacks = this.rollbacks;
    const page = await this.pager.read(`${this.path}/versions`, { kept: true });
    return { ...page, view: [page.view, rollbacks] };
  }

  async rollBack({ number }, status) {
    const effect = status.finished
      ? [
          "The federation has finished, so devices whose run has ended keep the model that they have. ",
          "Each takes the new version when it runs again. Apps that still run in the background, new devices and downloads get it at once.",
        ]
      : "Each device takes it at its next contact. The round under way starts again.";
    const again = status.privacy.secure_aggregation ? " They went into masked sums, so devices cannot send them again." : "";
    const what = status.taught ? `The samples that came after it are set aside, and a new version is made without them.${again}` : "Its weights are published as a new version.";
    const warning = [h("p", {}, what), h("p", {}, effect)];
    if (await ask(`Roll back to version ${number}?`, warning, "Roll back")) {
      await act("POST", `${this.path}/versions/${number}/rollback`, `Rolled back to version ${number}.`);
      this.pager.reset();
      this.rollbacks += 1;
      this.refresh();
    }
  }

  async togglePin({ number, pinned }) {
    const warning = h("p", {}, "If it is not among the latest, its weights are deleted at once.");
    if (pinned && !(await ask(`Unpin version ${number}?`, warning, "Unpin"))) return;
    const done = `${pinned ? "Unpinned" : "Pinned"} version ${number}.`;
    await act(pinned ? "DELETE" : "PUT", `${this.path}/versions/${number}/pin`, done);
    this.refresh();
  }

  render(status, page) {
    const action = (key, text, version, onclick, joint = "") =>
      button(text, onclick, {
        class: key === "download" ? key : `${key} for-admins`,
        "aria-label": `${text}${joint} version ${version.number}`,
        "data-key": key,
      });
    const columns = {
      Version: (one) => [
        `${one.number} `,
        one.pinned && badge("pinned"),
        h("small", {}, one.rollback_of != null && `rollback to ${one.rollback_of}`),
      ],
      Published: (one) => [ago(one.created_at), h("small", {}, `after round ${one.round}`)],
      "Best validation": (one) => {
        const scores = one.accuracy.map((size) => size.validation).filter((score) => score != null);
        return percent(scores.length ? Math.max(...scores) : null);
      },
      Actions: (one) =>
        h(
          "div",
          { class: "tools" },
          action("pin", one.pinned ? "Unpin" : "Pin", one, () => this.togglePin(one)),
          status.has_shared_model && action("download", "Download", one, () => download(this.path, status, one)),
          status.can_roll_back &&
            one.number !== status.version &&
            action("back", "Roll back", one, () => this.rollBack(one, status), " to"),
        ),
    };
    const list = table(columns, page.items, (one) => one.number, { view: page.view });
    return card("Kept versions", { wide: true }, list, this.pager.controls("versions", page));
  }
}

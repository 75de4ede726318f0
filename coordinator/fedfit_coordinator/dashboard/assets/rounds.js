import { read } from "./api.js";
import { h } from "./dom.js";
import { ago, bytes, count } from "./format.js";
import { Pager, button, card, hint, name, table } from "./parts.js";

const REFUSALS_SHOWN = 20;

export class RoundsSection {
  constructor(path, refresh) {
    Object.assign(this, { path, refresh, opened: null, pager: new Pager(8, refresh) });
  }

  load() {
    const refused = { state: "refused", limit: REFUSALS_SHOWN };
    return Promise.all([
      this.pager.read(`${this.path}/rounds`),
      this.opened,
      this.opened && read(`${this.path}/rounds/${this.opened}/tasks`, refused),
    ]);
  }

  toggle(number) {
    this.opened = this.opened === number ? null : number;
    this.refresh();
  }

  render(status, [page, opened, refusals]) {
    const reason = (task) => h("li", {}, h("b", {}, name(task.device)), ": ", name(task.reason));
    const refused = ({ number, refused }) => [
      button(`${count(refused)}: why?`, () => this.toggle(number), { "aria-expanded": String(number === opened) }),
      number === opened && [
        h("ul", { class: "reasons" }, refusals.items.map(reason)),
        refusals.next != null && hint(`The first ${REFUSALS_SHOWN}.`),
      ],
    ];
    const columns = {
      Round: (one) => [one.number, h("small", {}, one.flaw && `thrown away: ${one.flaw}`)],
      Closed: (one) => (one.closed_at ? ago(one.closed_at) : one.state),
      Accepted: (one) => count(one.accepted) + (one.clipped ? `, ${count(one.clipped)} clipped` : ""),
      Refused: (one) => (one.refused ? refused(one) : "0"),
      ...(status.method !== "head" && { Loss: (one) => one.loss?.toFixed(3) ?? "–" }),
      Traffic: (one) => bytes(one.upload_bytes + one.download_bytes),
    };
    const list = table(columns, page.items, (one) => one.number, { view: page.view });
    return card("Rounds", { wide: true }, list, this.pager.controls("rounds", page));
  }
}

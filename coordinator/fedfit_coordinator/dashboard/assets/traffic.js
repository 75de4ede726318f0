import { h } from "./dom.js";
import { bytes, percent } from "./format.js";
import { bar, card, empty, hint } from "./parts.js";

export class TrafficSection {
  load() {}

  render({ traffic }) {
    if (!traffic.dense) return card("Traffic", {}, empty("It is counted as rounds close."));
    const own = traffic.uploaded + traffic.downloaded;
    const row = (label, value, tone) => [
      h("p", { class: "pair" }, h("span", {}, label), h("b", {}, bytes(value))),
      bar(value / Math.max(own, traffic.dense), tone),
    ];
    return card(
      "Traffic",
      {},
      row("These rounds", own),
      row("Dense FedAvg", traffic.dense, "muted"),
      hint(
        `${percent(own / traffic.dense, 0)} of what the same updates would move at full size. `,
        `Models to predict with took another ${bytes(traffic.served)}.`,
      ),
    );
  }
}

import { h } from "./dom.js";
import { bytes, percent } from "./format.js";
import { bar, card, empty, hint } from "./parts.js";

export class TrafficSection {
  load() {}

  render({ traffic }) {
    if (!traffic.dense_bytes) return card("Traffic", {}, empty("It is counted as rounds close."));
    const own = traffic.uploaded_bytes + traffic.downloaded_bytes;
    const row = (label, value, tone) => [
      h("p", { class: "pair" }, h("span", {}, label), h("b", {}, bytes(value))),
      bar(value / Math.max(own, traffic.dense_bytes), tone),
    ];
    return card(
      "Traffic",
      {},
      row("These rounds", own),
      row("Dense FedAvg", traffic.dense_bytes, "muted"),
      hint(
        `${percent(own / traffic.dense_bytes, 0)} of what the same updates would move at full size. `,
        `Models to predict with took another ${bytes(traffic.served_bytes)}.`,
      ),
    );
  }
}

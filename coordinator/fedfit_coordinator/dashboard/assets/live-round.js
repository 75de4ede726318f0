import { now, read } from "./api.js";
import { h } from "./dom.js";
import { count, duration, plural, sentence } from "./format.js";
import { bar, card, code, empty, hint, name } from "./parts.js";

const LOOKED_AT = 200;
const SHOWN = 4;

export class LiveRoundSection {
  constructor(path) {
    this.path = path;
  }

  load(status) {
    return status.round && read(`${this.path}/devices`, { state: "training", limit: LOOKED_AT });
  }

  render(status, training) {
    if (!status.round) {
      const advice = ["Finished, and still serving latecomers. To go on: ", code(`fedfit extend ${status.name} 10`)];
      return card("Live round", {}, empty(advice));
    }
    const { accepted, refused } = status.round;
    const wanted = status.policy.updates_per_round ?? accepted + training.items.length;
    const slowest = [...training.items].sort((a, b) => a.training_since - b.training_since).slice(0, SHOWN);
    const others = training.items.length - slowest.length;
    const straggler = (device) =>
      h("li", { "data-key": device.id }, name(device.name), h("span", {}, `for ${duration(now() - device.training_since)}`));
    return card(
      "Live round",
      {},
      h("p", {}, `${sentence(status.waiting_for)}.`),
      bar(accepted / Math.max(1, wanted)),
      refused > 0 && hint(`${plural(refused, "update")} refused.`),
      slowest.length > 0 && [h("h3", {}, "Still training"), h("ul", { class: "pairs" }, slowest.map(straggler))],
      others > 0 && hint(`And ${training.next == null ? "" : "over "}${count(others)} more.`),
    );
  }
}

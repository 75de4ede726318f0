import { coordinator } from "./api.js";
import { h } from "./dom.js";
import { command, count, duration, plural, sentence } from "./format.js";
import { bar, card, code, empty, hint, name } from "./parts.js";

export class LiveRoundSection {
  load() {}

  render(status) {
    if (!status.round) {
      const advice = ["Finished, and still serving latecomers. To go on: ", code(command("fedfit", "extend", status.name, "10", "--url", coordinator.url))];
      return card("Live round", {}, empty(advice));
    }
    const { accepted, refused, wanted, training, stragglers } = status.round;
    const straggler = ({ device_id, device, seconds }) =>
      h("li", { "data-key": device_id }, name(device), h("span", {}, `for ${duration(seconds)}`));
    return card(
      "Live round",
      {},
      h("p", {}, `${sentence(status.waiting_for)}.`),
      bar(accepted / wanted),
      refused > 0 && hint(`${plural(refused, "update")} refused.`),
      stragglers.length > 0 && [h("h3", {}, "Still training"), h("ul", { class: "pairs" }, stragglers.map(straggler))],
      training > stragglers.length && hint(`And ${count(training - stragglers.length)} more.`),
    );
  }
}

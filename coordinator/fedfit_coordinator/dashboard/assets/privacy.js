import { h } from "./dom.js";
import { plural } from "./format.js";
import { card, hint } from "./parts.js";

export class PrivacySection {
  load() {}

  render({ privacy: { epsilon, secure_aggregation }, epsilon_spent, devices_that_spent }) {
    const pair = (term, value) => h("li", {}, term, h("b", {}, value));
    const noise = secure_aggregation ? "shared out among the devices" : "added on each device";
    return card(
      "Privacy",
      { wide: true },
      h(
        "ul",
        { class: "pairs" },
        pair("Differential privacy", epsilon ? `ε = ${epsilon} for each photo, burst or recording, with noise ${noise}` : "Off"),
        epsilon != null && pair("Spent", `ε = ${epsilon_spent}, by ${plural(devices_that_spent, "device")}`),
        pair("Secure aggregation", secure_aggregation ? "On: only sums of three devices or more" : "Off"),
      ),
      hint(
        epsilon || secure_aggregation
          ? "Devices report no accuracy here. A validation set shows how well it learns."
          : "Images stay on the devices, but this coordinator sees each one's update.",
      ),
    );
  }
}

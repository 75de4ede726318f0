// What each class has been taught from, where the coordinator can know that.

import { h } from "./dom.js";
import { count, sentence } from "./format.js";
import { badge, card, hint, name, table } from "./parts.js";

const MOST_CLASSES = 20;

export class TaughtSection {
  load() {}

  render({ taught, caution }) {
    const warning = caution && h("p", { class: "mistake" }, `${sentence(caution)}.`);
    if (!taught) return warning ? card("Taught", { wide: true }, warning) : [];
    const isCut = taught.length > MOST_CLASSES;
    const shown = isCut ? taught.toSorted((a, b) => a.images - b.images).slice(0, MOST_CLASSES) : taught;
    const columns = {
      Class: (one) => [name(one.name), " ", !one.images && badge("nobody has taught it")],
      Samples: (one) => count(one.images),
      Devices: (one) => (one.devices == null ? "hidden by masks" : count(one.devices)),
    };
    const cut = isCut && ` These are the ${MOST_CLASSES} classes with the fewest.`;
    return card("Taught", { wide: true }, warning, table(columns, shown, (one) => one.name), hint("In the latest version. A class with none is never the answer.", cut));
  }
}

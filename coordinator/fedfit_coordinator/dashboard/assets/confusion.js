// Accuracy for each class of the validation set, and what its images were taken for.

import { read } from "./api.js";
import { h } from "./dom.js";
import { count, percent, plural, size } from "./format.js";
import { bar, card, empty, hint, name, table, tabs } from "./parts.js";

const MOST_CLASSES = 20;
const SHADES = 5;

export class ConfusionSection {
  constructor(path, refresh) {
    Object.assign(this, { path, refresh, rung: null });
  }

  async load(status) {
    if (!status.validation_images) return null;
    return read(`${this.path}/confusion`, { rung: this.rung }).catch((error) => {
      if (error.status !== 404) throw error;
    });
  }

  render(status, confusion) {
    if (!status.validation_images) return [];
    if (!confusion) return card("Classes", { wide: true }, empty("The first version is being scored."));
    const scored = confusion.classes.filter((one) => one.images);
    const isCut = scored.length > MOST_CLASSES;
    const shown = isCut ? scored.sort((a, b) => a.accuracy - b.accuracy).slice(0, MOST_CLASSES) : confusion.classes;
    const choose = (rung) => {
      this.rung = rung;
      this.refresh();
    };
    const sizes = Object.fromEntries(status.ladder.map((_, rung) => [rung, size(status.ladder, rung)]));
    const columns = {
      Class: (one) => name(one.name),
      Images: (one) => count(one.images),
      Accuracy: (one) => [percent(one.accuracy), one.images > 0 && bar(one.accuracy)],
    };
    return card(
      "Classes",
      { wide: true, tools: tabs("Size shown", sizes, String(confusion.rung), choose) },
      h("div", { class: "halves" }, table(columns, shown, (one) => one.name), matrix(shown.slice(0, MOST_CLASSES))),
      hint(
        `Version ${confusion.version} on your ${plural(status.validation_images, "image")}. `,
        "In the matrix, a row is the true class and a column the answer.",
        isCut && ` These are the ${MOST_CLASSES} weakest classes.`,
      ),
    );
  }
}

function matrix(classes) {
  const cell = (row, column) => {
    const images = Object.hasOwn(row.taken_for, column.name) ? row.taken_for[column.name] : 0;
    const shade = `${row === column ? "right" : "wrong"} shade-${Math.ceil((SHADES * images) / (row.images || 1))}`;
    return h("td", { class: shade, title: `${row.name} taken for ${column.name}` }, count(images));
  };
  const heading = (scope, one) => h("th", { scope, title: one.name }, name(one.name));
  return h(
    "div",
    { class: "matrix", tabindex: 0 },
    h(
      "table",
      { "aria-label": "Confusion matrix" },
      h("thead", {}, h("tr", {}, h("td"), classes.map((one) => heading("col", one)))),
      h("tbody", {}, classes.map((row) => h("tr", {}, heading("row", row), classes.map((column) => cell(row, column))))),
    ),
  );
}

// Pieces that several sections use.

import { read } from "./api.js";
import { h, svg } from "./dom.js";

export function card(title, { wide = false, tools = null }, ...content) {
  const id = title.toLowerCase().replaceAll(" ", "-");
  return h(
    "section",
    { class: wide ? "card wide" : "card", "aria-labelledby": id, "data-key": id, tabindex: -1 },
    h("header", {}, h("h2", { id }, title), tools),
    content,
  );
}

export const hint = (...content) => h("p", { class: "hint" }, content);

export const empty = (...content) => h("p", { class: "empty" }, content);

export const code = (text) => h("code", {}, text);

export const badge = (state) => h("span", { class: `badge ${state.split(" ")[0]}` }, state);

// Isolated, so that a right-to-left name cannot reorder the text around it.
export const name = (text) => h("bdi", {}, text);

export const button = (text, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, text);

export const tabs = (label, choices, chosen, choose) =>
  h(
    "div",
    { class: "tabs", role: "group", "aria-label": label },
    Object.entries(choices).map(([key, text]) =>
      button(text, () => choose(key), { "aria-pressed": String(key === chosen), "data-key": key }),
    ),
  );

export const bar = (share, tone = "") =>
  svg(
    "svg",
    { class: `bar ${tone}`, "aria-hidden": "true" },
    svg("rect", { width: `${100 * Math.min(1, share)}%`, height: "100%" }),
  );

export const field = (label, name, attributes = {}) => h("label", {}, label, h("input", { name, ...attributes }));
export const option = (value, text = value) => h("option", { value }, text);

// `columns` maps a heading to a cell's content. On a phone each row becomes a list with them.
// With a `view`, rows hold still under the pointer until that changes. `heading` can replace a heading's text.
export function table(columns, items, keyOf, { view, heading = (text) => [{}, text] } = {}) {
  const cells = (item) =>
    Object.entries(columns).map(([heading, cell]) => h("td", { "data-label": heading }, h("div", {}, cell(item))));
  const head = ([attributes, content]) => h("th", { scope: "col", ...attributes }, content);
  const steady = view && { "data-steady": true, "data-key": JSON.stringify(view) };
  return h(
    "table",
    { class: view && "steady" },
    h("thead", {}, h("tr", {}, Object.keys(columns).map(heading).map(head))),
    h("tbody", { ...steady }, items.map((item) => h("tr", { "data-key": keyOf(item) }, cells(item)))),
  );
}

export class Pager {
  #cursors = [];

  constructor(limit, refresh) {
    this.limit = limit;
    this.refresh = refresh;
  }

  get query() {
    return { limit: this.limit, cursor: this.#cursors.at(-1) };
  }

  reset() {
    this.#cursors = [];
  }

  // A later page that has lost all its rows gives way to the one before it.
  async read(path, query = {}) {
    for (;;) {
      const asked = { ...query, ...this.query };
      const page = await read(path, asked);
      if (page.items.length || !this.#cursors.length) return { ...page, view: asked };
      if (asked.cursor === this.query.cursor) this.#cursors.pop();
    }
  }

  // `aria-disabled` and not `disabled`, which would throw the keyboard's focus off the last page.
  controls(label, page) {
    const [isFirst, isLast] = [!this.#cursors.length, page.next == null];
    const turn = (text, isOff, change) =>
      button(text, () => isOff || (change(), this.refresh()), { "aria-disabled": String(isOff) });
    const forward = () => this.#cursors.at(-1) === page.next || this.#cursors.push(page.next);
    return (
      !(isFirst && isLast) &&
      h(
        "nav",
        { class: "pager", "aria-label": `Pages of ${label}` },
        turn("Previous", isFirst, () => this.#cursors.pop()),
        h("span", {}, `Page ${this.#cursors.length + 1}`),
        turn("Next", isLast, forward),
      )
    );
  }
}

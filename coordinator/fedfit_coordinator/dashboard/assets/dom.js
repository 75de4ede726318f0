// Build elements, and update a page in place. Strings only ever become text nodes or attributes.

import { isHeld } from "./steady.js";

const HANDLERS = ["onclick", "oninput", "onsubmit"];

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Nodes that stay are kept, so that a refresh disturbs neither focus, typing nor scrolling.
export function patch(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(keyOf(node))) spare.set(keyOf(node), []);
    spare.get(keyOf(node)).push(node);
  }
  const nodes = wanted.map((node) => {
    const old = spare.get(keyOf(node))?.shift();
    return old ? update(old, node) : node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function update(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = node[name];
  if (isHeld(old)) patchHeldRows(old, [...node.childNodes]);
  else patch(old, [...node.childNodes]);
  return old;
}

// New rows wait, and one that has gone stays as a ghost.
function patchHeldRows(body, wanted) {
  const fresh = new Map(wanted.map((row) => [keyOf(row), row]));
  const rows = [...body.childNodes];
  for (const row of rows) {
    if (fresh.has(keyOf(row))) update(row, fresh.get(keyOf(row)));
    else row.setAttribute("inert", "");
  }
  body.toggleAttribute("data-held", rows.map(keyOf).join() !== wanted.map(keyOf).join());
}

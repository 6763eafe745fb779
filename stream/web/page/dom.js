// DOM helpers. Vertex ids are untrusted input, so they are used only as text nodes or attributes.
import { buildFragment } from "./address.js";

export const $ = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A screen reader announces every write to a live region, so unchanged text is not written.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const createVertexLink = (id, label, model) =>
  createElement("a", { className: "vertex", href: buildFragment({ id, model }), title: id }, label);

// Creates a list item, which `updateList` matches by `key`.
export function createListItem(key, ...children) {
  const node = createElement("li", {}, ...children);
  node.dataset.key = key;
  return node;
}

// Updates `list` to show `rows`, and preserves keyboard focus. If the focused link is removed,
// the focus moves to the link at the same index.
export function updateList(list, rows) {
  const getLinks = () => [...list.querySelectorAll("a")];
  const focused = document.activeElement;
  const focusedIndex = getLinks().indexOf(focused);

  const old = new Map([...list.children].map((node) => [node.dataset.key, node]));
  const next = rows.map((node) => {
    const existing = old.get(node.dataset.key);
    old.delete(node.dataset.key);
    return existing ? updateChildren(existing, node) : node;
  });
  for (const node of old.values()) node.remove();
  if (!next.every((node, index) => node === list.children[index])) {
    // Moving an element drops its focus, so the other rows are arranged around the focused one.
    const index = next.findIndex((node) => node.contains(focused));
    if (index < 0) list.replaceChildren(...next);
    else {
      next[index].before(...next.slice(0, index));
      next[index].after(...next.slice(index + 1));
    }
  }
  if (focusedIndex >= 0 && !focused.isConnected) {
    (getLinks()[focusedIndex] ?? getLinks().index(-1))?.focus({ preventScroll: true });
  }
}

function updateChildren(existing, desired) {
  [...desired.childNodes].forEach((child, index) => {
    if (!child.isEqualNode(existing.childNodes[index])) existing.childNodes[index].replaceWith(child);
  });
  return existing;
}

// The list of conversations. On a narrow screen it takes the place of the open one.

import { byId, element, setChildren, setText } from "../dom.js";
import { recall, remember } from "../preferences.js";
import { currentId } from "../route.js";
import { focusComposer } from "./composer.js";

/** @import { Conversation, Reply } from "../messages.js" */

const sidebar = byId("sidebar", HTMLElement);
const toggle = byId("sidebar-toggle", HTMLElement);
/** This width is also in the styles. */
const narrow = matchMedia("(max-width: 720px)");

/** @type {Map<string, ReturnType<typeof newItem>>} */
let items = new Map();

/** @param {boolean} open */
function setOpen(open) {
  toggle.ariaExpanded = String(open);
  document.body.dataset.sidebar = open ? "open" : "closed";
}

function reset() {
  setOpen(!narrow.matches && recall("sidebar") !== "closed");
}

export function setUpSidebar() {
  reset();
  narrow.onchange = reset;
  toggle.onclick = () => {
    setOpen(toggle.ariaExpanded !== "true");
    if (!narrow.matches) remember("sidebar", document.body.dataset.sidebar ?? null);
  };
  sidebar.onclick = ({ target }) => {
    if (!(target instanceof Element) || !target.closest("a")) return;
    reset();
    focusComposer();
  };
  addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || !narrow.matches || toggle.ariaExpanded !== "true") return;
    reset();
    toggle.focus();
  });
}

/** @param {string} id */
function newItem(id) {
  const title = element("bdi");
  const dot = element("span", { className: "dot", role: "img", ariaLabel: "A reply is running" });
  const link = element("a", { href: `#${id}` }, title, dot);
  return { root: element("li", {}, link), link, title, dot };
}

/**
 * @param {Conversation[]} conversations
 * @param {Reply[]} unfinished
 */
export function showSidebar(conversations, unfinished) {
  const old = items;
  items = new Map();
  for (const { id, title, updated } of conversations) {
    const item = old.get(id) ?? newItem(id);
    setText(item.title, title);
    item.link.title = new Date(updated).toLocaleString();
    item.link.ariaCurrent = id === currentId() ? "page" : null;
    item.dot.hidden = !unfinished.some((reply) => reply.conversation === id);
    items.set(id, item);
  }
  setChildren(
    byId("conversations", HTMLElement),
    Array.from(items.values(), ({ root }) => root),
  );
}

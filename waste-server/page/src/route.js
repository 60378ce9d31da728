// Which conversation is open. It is named by the URL's fragment, so Back and bookmarks work.

import { NEW } from "./conversations.js";
import { recall, remember } from "./preferences.js";

/** @type {(() => void)[]} */
const listeners = [];

export function currentId() {
  return /^#[0-9a-f]{32}$/.test(location.hash) ? location.hash.slice(1) : NEW;
}

function changed() {
  remember("open", currentId());
  for (const listener of listeners) listener();
}

/** @param {string} id A conversation's id, or `NEW`. */
export function navigate(id) {
  if (id === currentId()) return;
  history.pushState(null, "", `#${id}`);
  changed();
}

/**
 * Calls `listener` now and after each change. The bare address opens the last conversation.
 * @param {() => void} listener
 */
export function watchRoute(listener) {
  if (location.hash === "") history.replaceState(null, "", `#${recall("open") ?? NEW}`);
  listeners.push(listener);
  onhashchange = changed;
  changed();
}

// Text that has been typed but not sent, under the id of its conversation or of the edited message.

import { onRemembered, recall, remember } from "./preferences.js";

/**
 * The drafts that the browser had no room for. They last as long as this tab.
 * @type {Map<string, string>}
 */
const unsaved = new Map();

addEventListener("beforeunload", (event) => {
  if (unsaved.size > 0) event.preventDefault();
});

/** @param {string} id */
export function loadDraft(id) {
  return unsaved.get(id) ?? recall(`draft:${id}`);
}

/**
 * @param {string} id
 * @param {string | null} text Null removes the draft.
 */
export function saveDraft(id, text) {
  if (remember(`draft:${id}`, text) || text === null) unsaved.delete(id);
  else unsaved.set(id, text);
}

/** @param {(id: string) => void} listener Called when another tab changes a draft. */
export function onDraftChanged(listener) {
  onRemembered((name) => {
    if (name.startsWith("draft:")) listener(name.slice("draft:".length));
  });
}

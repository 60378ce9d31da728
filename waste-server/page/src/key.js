// Holds the API key: for this tab, or for this browser if the user asks.

import { SCOPE, recall, remember } from "./preferences.js";

const NAME = "key";

export function apiKey() {
  try {
    return sessionStorage.getItem(SCOPE + NAME) ?? recall(NAME);
  } catch {
    // The browser blocks the site's data, which must not look as if the server were away.
    return null;
  }
}

/**
 * @param {string} key
 * @param {boolean} lasting
 */
export function setApiKey(key, lasting) {
  forgetApiKey();
  if (!lasting || !remember(NAME, key)) sessionStorage.setItem(SCOPE + NAME, key);
}

export function forgetApiKey() {
  sessionStorage.removeItem(SCOPE + NAME);
  remember(NAME, null);
}

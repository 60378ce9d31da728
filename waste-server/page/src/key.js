// Holds the API key: for this tab, or for this browser if the user asks.

import { SCOPE, recall, remember } from "./preferences.js";

const NAME = "key";

export function apiKey() {
  return sessionStorage.getItem(SCOPE + NAME) ?? recall(NAME);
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

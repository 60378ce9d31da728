// The user's settings for replies. What is not set is left to the server.

import { recall, remember } from "./preferences.js";

/**
 * @typedef {object} Settings
 * @property {string} [system]
 * @property {string} [thinking] `on`, `off` or an effort.
 * @property {Record<string, number>} [sampling] Fields of a request, such as `temperature`.
 */

/** @returns {Settings} */
export function loadSettings() {
  try {
    /** @type {unknown} */
    const settings = JSON.parse(recall("settings") ?? "{}");
    return typeof settings === "object" ? { ...settings } : {};
  } catch {
    return {};
  }
}

/**
 * @param {Settings} settings
 * @returns {boolean} False if the browser has no room for them.
 */
export function saveSettings(settings) {
  return remember("settings", JSON.stringify(settings));
}

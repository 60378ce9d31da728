// Small strings in `localStorage`. A write is synchronous, so it survives a reload that follows.

/** Servers under different prefixes of one proxy share an origin, so names start with the path. */
export const SCOPE = `waste:${location.pathname}`;

/**
 * @param {string} name
 * @returns {string | null}
 */
export function recall(name) {
  try {
    return localStorage.getItem(SCOPE + name);
  } catch {
    return null;
  }
}

/**
 * @param {string} prefix
 * @returns {string[]} The rest of each name that starts with it.
 */
export function recallNames(prefix) {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(SCOPE + prefix));
    return keys.map((key) => key.slice((SCOPE + prefix).length));
  } catch {
    return [];
  }
}

/**
 * @param {string} name
 * @param {string | null} value Null removes the entry.
 * @returns {boolean} False if the browser's storage is full or blocked.
 */
export function remember(name, value) {
  try {
    if (value === null) localStorage.removeItem(SCOPE + name);
    else localStorage.setItem(SCOPE + name, value);
    return true;
  } catch {
    return false;
  }
}

/** @param {(name: string) => void} listener Called when another tab changes an entry. */
export function onRemembered(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(SCOPE)) listener(key.slice(SCOPE.length));
  });
}

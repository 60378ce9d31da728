// What the page knows of the server: its model, and whether it answers.

import { fetchInfo, needsKey } from "./api.js";

/** @import { Info } from "./api.js" */
/** @typedef {"connecting" | "online" | "offline" | "locked"} Connection */

const RETRY_MS = 2000;

/** @type {{info: Info | undefined, connection: Connection}} */
export const server = { info: undefined, connection: "connecting" };

/** @type {(() => void)[]} */
const listeners = [];
let retry = 0;

/** @param {() => void} listener */
export function onServerChanged(listener) {
  listeners.push(listener);
}

/** Asks the server about itself, and goes on asking while it cannot be reached. */
export async function connect() {
  clearTimeout(retry);
  try {
    server.info = await fetchInfo();
    server.connection = "online";
  } catch (error) {
    server.connection = needsKey(error) ? "locked" : "offline";
    clearTimeout(retry);
    if (server.connection === "offline") retry = window.setTimeout(() => void connect(), RETRY_MS);
  }
  for (const listener of listeners) listener();
}

/** Finds out why a request has failed. The server may also be back with another model or key. */
export function checkConnection() {
  if (server.connection === "online") void connect();
}

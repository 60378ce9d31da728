// Tells the server of replies that are no longer wanted. One that is still running would take the
// engine's time for hours, so the page goes on trying, also after a reload.

import { deleteReply, isRefusal } from "./api.js";
import { recallNames, remember } from "./preferences.js";
import { checkConnection, server } from "./server.js";

const PREFIX = "forget:";
const RETRY_MS = 2000;

/**
 * Has the server stop and forget a reply, as soon as it can be reached.
 * @param {string} id An attempt's id.
 */
export async function forgetReply(id) {
  remember(PREFIX + id, "");
  while (server.connection !== "online" || !(await tryToDelete(id))) {
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
  remember(PREFIX + id, null);
}

/** Goes on with what closed tabs have left undone. */
export function resumeForgetting() {
  for (const id of recallNames(PREFIX)) void forgetReply(id);
}

/**
 * @param {string} id
 * @returns {Promise<boolean>} False if it is worth another try.
 */
async function tryToDelete(id) {
  try {
    await deleteReply(id);
    return true;
  } catch (error) {
    if (isRefusal(error)) return true;
    checkConnection();
    return false;
  }
}

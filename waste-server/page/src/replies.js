// Keeps one follower for each stored reply that has not ended, whichever tab has asked for it.

import { Follower } from "./follower.js";
import { onServerChanged, server } from "./server.js";

/** @import { Reply } from "./messages.js" */

/**
 * The followers by their attempt's id.
 * @type {Map<string, Follower>}
 */
const followers = new Map();
/** @type {(() => void)[]} */
const listeners = [];
let lastConnection = server.connection;

onServerChanged(() => {
  const back = server.connection === "online" && lastConnection !== "online";
  lastConnection = server.connection;
  if (back) for (const follower of followers.values()) follower.resume();
});

/** @param {() => void} listener Called when a reply has new text or progress. */
export function onProgress(listener) {
  listeners.push(listener);
}

/** @param {Reply} reply */
export function followerOf(reply) {
  return followers.get(reply.attempt.id);
}

/**
 * @param {Reply[]} unfinished
 * @param {string | undefined} inView The id of the message that the user can see.
 */
export function follow(unfinished, inView) {
  for (const [id, follower] of followers) {
    if (unfinished.some((reply) => reply.attempt.id === id)) continue;
    follower.close();
    followers.delete(id);
  }
  for (const reply of unfinished) {
    const known = followerOf(reply);
    const follower =
      known ??
      new Follower(reply, () => {
        for (const listener of listeners) listener();
      });
    follower.watch(reply.id === inView);
    if (known) continue;
    followers.set(reply.attempt.id, follower);
    follower.run().catch((/** @type {unknown} */ error) => {
      // The storage has failed. Its next change starts a new follower.
      followers.delete(reply.attempt.id);
      reportError(error);
    });
  }
}

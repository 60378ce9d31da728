// A conversation is a tree of messages. An edit or a retry adds a version beside the old message.

/** @import { End, Failure } from "./api.js" */
/** @import { Attachment } from "./attachments.js" */
/** @import { Settings } from "./settings.js" */

/**
 * @typedef {object} Conversation
 * @property {string} id
 * @property {string} title
 * @property {number} updated
 * @property {string} leaf The last message of the thread that is shown.
 */

/**
 * @typedef {object} TreeNode
 * @property {string} id
 * @property {string} conversation
 * @property {string | null} parent
 * @property {number} created
 */

/** @typedef {TreeNode & {role: "user", text: string, attachments: Attachment[]}} Question */
/** @typedef {{text: string, thinking: string}} Output */

/**
 * One request to the server. A reply that is continued gets a new one.
 * @typedef {object} Attempt
 * @property {string} id The server's name for it.
 * @property {Settings} settings
 * @property {Output} prefix What earlier attempts have written.
 */

/**
 * @typedef {object} ReplyFields
 * @property {"assistant"} role
 * @property {"starting" | "running" | "ended"} state
 * @property {Attempt} attempt
 * @property {string} [model]
 * @property {Partial<End>} [end]
 * @property {Failure} [failure]
 */

/** @typedef {TreeNode & Output & ReplyFields} Reply */
/** @typedef {Question | Reply} Message */

/** Draws 32 hex digits. `crypto.randomUUID` is missing on plain HTTP. */
export function randomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * @param {Message | undefined} message
 * @returns {message is Reply & {state: "starting" | "running"}}
 */
export function isUnfinished(message) {
  return message?.role === "assistant" && message.state !== "ended";
}

/** @param {Output} output */
export function isEmpty(output) {
  return output.text === "" && output.thinking === "";
}

/**
 * The messages from the first to `leaf`.
 * @param {Message[]} messages
 * @param {string | null} leaf
 */
export function threadTo(messages, leaf) {
  const byId = new Map(messages.map((message) => [message.id, message]));
  const thread = [];
  for (let at = byId.get(leaf ?? ""); at; at = byId.get(at.parent ?? "")) thread.push(at);
  return thread.reverse();
}

/**
 * The messages that follow `parent`, oldest first. They are versions of each other.
 * @param {Message[]} messages
 * @param {string | null} parent
 */
export function childrenOf(messages, parent) {
  return messages.filter((other) => other.parent === parent).sort((a, b) => a.created - b.created);
}

/**
 * The end of the thread that goes from a message through the newest versions after it.
 * @param {Message[]} messages
 * @param {string} id
 * @returns {string}
 */
export function newestLeaf(messages, id) {
  const child = childrenOf(messages, id).at(-1);
  return child ? newestLeaf(messages, child.id) : id;
}

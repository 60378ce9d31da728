// Reads and changes the stored conversations. Each change rereads what it depends on in its own
// transaction, so two tabs never overwrite each other.

import { read, result, write, writeQuietly } from "./database.js";
import { isEmpty, isUnfinished, newestLeaf, randomId } from "./messages.js";

/** @import { Attachment } from "./attachments.js" */
/** @import { Stores } from "./database.js" */
/** @import { Conversation, Message, Output, Question, Reply } from "./messages.js" */
/** @import { Settings } from "./settings.js" */
/** @typedef {{text: string, attachments: Attachment[]}} Content */

/** The id under which the draft of a conversation waits for its first message. */
export const NEW = "new";
const TITLE_LENGTH = 80;

/** @type {(stores: Stores, id: string) => Promise<Conversation | undefined>} */
const getConversation = async (stores, id) =>
  /** @type {Conversation | undefined} */ (await result(stores.conversations.get(id)));

/** @type {(stores: Stores, id: string) => Promise<Message | undefined>} */
const getMessage = async (stores, id) =>
  /** @type {Message | undefined} */ (await result(stores.messages.get(id)));

/** @type {(stores: Stores, index: "conversation" | "state", key: string) => Promise<Message[]>} */
const getMessages = async (stores, index, key) =>
  /** @type {Message[]} */ (await result(stores.messages.index(index).getAll(key)));

/** @type {(stores: Stores, id: string) => Promise<Attachment[]>} */
const getAttachments = async (stores, id) =>
  /** @type {Attachment[] | undefined} */ (await result(stores.attachments.get(id))) ?? [];

/** All conversations, the latest first, and the replies that have not ended. */
export function loadOverview() {
  return read(async (stores) => {
    const all = /** @type {Conversation[]} */ (await result(stores.conversations.getAll()));
    const starting = await getMessages(stores, "state", "starting");
    const running = await getMessages(stores, "state", "running");
    return {
      conversations: all.sort((a, b) => b.updated - a.updated),
      unfinished: [...starting, ...running].filter(isUnfinished),
    };
  });
}

/** @param {string} id */
export function loadConversation(id) {
  return read(async (stores) => ({
    conversation: await getConversation(stores, id),
    messages: await getMessages(stores, "conversation", id),
    attachments: await getAttachments(stores, id),
  }));
}

/**
 * Stores a reply that is about to start, and makes it the end of the thread.
 * @param {Stores} stores
 * @param {Conversation} conversation
 * @param {{id: string, parent: string | null, created: number} & Partial<Output>} place
 * @param {Settings} settings
 */
function putReply(stores, conversation, place, settings) {
  const { id, parent, created, text = "", thinking = "" } = place;
  /** @type {Reply} */
  const reply = {
    ...{ id, conversation: conversation.id, parent, created, text, thinking },
    role: "assistant",
    state: "starting",
    attempt: { id: randomId(), settings, prefix: { text, thinking } },
  };
  stores.messages.put(reply);
  stores.conversations.put({ ...conversation, leaf: id, updated: Date.now() });
}

/**
 * @param {Stores} stores
 * @param {Conversation} conversation
 * @param {Content & {parent: string | null}} content
 * @param {Settings} settings
 */
function putQuestion(stores, conversation, content, settings) {
  const [id, created] = [randomId(), Date.now()];
  /** @type {Question} */
  const question = { id, conversation: conversation.id, created, role: "user", ...content };
  stores.messages.put(question);
  const title = content.parent === null ? titleOf(content) : conversation.title;
  putReply(stores, { ...conversation, title }, { id: randomId(), parent: id, created }, settings);
}

/** @param {Content} content */
function titleOf({ text, attachments }) {
  const line = text.trim().slice(0, 1000) || attachments.map(({ name }) => name).join(", ");
  const characters = Array.from(line.replace(/\s+/g, " "));
  return characters.slice(0, TITLE_LENGTH).join("") + (characters.length > TITLE_LENGTH ? "…" : "");
}

/**
 * Adds a question, with the files that wait for it, and a reply to be started.
 * @param {string} draftId A conversation's id, or `NEW`.
 * @param {string} text
 * @param {Settings} settings
 * @returns {Promise<{id: string} | "busy" | "empty">} The conversation, or why nothing was added.
 */
export function ask(draftId, text, settings) {
  return write(async (stores) => {
    const attachments = await getAttachments(stores, draftId);
    if (text.trim() === "" && attachments.length === 0) return "empty";
    const found = await getConversation(stores, draftId);
    if (found && isUnfinished(await getMessage(stores, found.leaf))) return "busy";
    const conversation = found ?? { id: randomId(), title: "", updated: 0, leaf: "" };
    putQuestion(stores, conversation, { text, attachments, parent: found?.leaf ?? null }, settings);
    stores.attachments.delete(draftId);
    return { id: conversation.id };
  });
}

/**
 * Adds another version of a question. The old one and its replies stay.
 * @param {Question} question
 * @param {Content} content
 * @param {Settings} settings
 */
export function edit(question, content, settings) {
  return write(async (stores) => {
    const conversation = await getConversation(stores, question.conversation);
    if (!conversation) throw new Error("this conversation has been deleted");
    putQuestion(stores, conversation, { ...content, parent: question.parent }, settings);
  });
}

/**
 * Asks again. A retry adds another version, unless the reply is empty; `continue` adds to its text.
 * @param {string} id
 * @param {"retry" | "continue"} how
 * @param {Settings} settings
 */
export function askAgain(id, how, settings) {
  return write(async (stores) => {
    const reply = await getMessage(stores, id);
    if (reply?.role !== "assistant" || reply.state !== "ended") return;
    const conversation = await getConversation(stores, reply.conversation);
    if (!conversation || isUnfinished(await getMessage(stores, conversation.leaf))) return;
    const inPlace = conversation.leaf === id && (how === "continue" || isEmpty(reply));
    const version = { id: randomId(), parent: reply.parent, created: Date.now() };
    putReply(stores, conversation, inPlace ? reply : version, settings);
  });
}

/** @param {Message} version The version to show, with the newest messages after it. */
export function showVersion(version) {
  return write(async (stores) => {
    const conversation = await getConversation(stores, version.conversation);
    const messages = await getMessages(stores, "conversation", version.conversation);
    const leaf = newestLeaf(messages, version.id);
    if (conversation) stores.conversations.put({ ...conversation, leaf });
  });
}

/**
 * Records how far a reply has come. Its text never gets shorter, since another tab may be ahead.
 * @param {Reply} reply
 * @param {Partial<Reply>} changes
 * @returns {Promise<boolean>} False if this attempt has ended already, or has been deleted.
 */
export function updateReply(reply, changes) {
  return (changes.state ? write : writeQuietly)(async (stores) => {
    const stored = await getMessage(stores, reply.id);
    if (!isUnfinished(stored) || stored.attempt.id !== reply.attempt.id) return false;
    stores.messages.put({ ...stored, ...changes, ...furthest(stored, { ...stored, ...changes }) });
    return true;
  });
}

/**
 * @param {Output} a
 * @param {Output} b
 * @returns {Output} The longer text and the longer thoughts of two views of one reply.
 */
export function furthest(a, b) {
  return {
    text: a.text.length > b.text.length ? a.text : b.text,
    thinking: a.thinking.length > b.thinking.length ? a.thinking : b.thinking,
  };
}

/**
 * @param {string} id A conversation's id, or `NEW`.
 * @param {(attachments: Attachment[]) => Attachment[]} change
 */
export function changeAttachments(id, change) {
  return write(async (stores) => {
    stores.attachments.put(change(await getAttachments(stores, id)), id);
  });
}

/**
 * @param {string} id
 * @returns {Promise<Message[]>} The messages that it had.
 */
export function deleteConversation(id) {
  return write(async (stores) => {
    const messages = await getMessages(stores, "conversation", id);
    for (const message of messages) stores.messages.delete(message.id);
    stores.conversations.delete(id);
    stores.attachments.delete(id);
    return messages;
  });
}

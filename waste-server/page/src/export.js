// Saves a conversation as a file.

import { element } from "./dom.js";
import { threadTo } from "./messages.js";
import { chatMessages } from "./request.js";

/** @import { Attachment } from "./attachments.js" */
/** @import { Conversation, Message } from "./messages.js" */

/** @param {string} text */
function literal(text) {
  return text.replace(/[\\`*_[\]<>#&]/g, "\\$&");
}

/** @param {Attachment} attachment */
function attachmentAsMarkdown({ kind, name, data }) {
  if (kind === "image") return `![${literal(name)}](${data})`;
  const longest = (data.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `File ${literal(name)}:\n\n${fence}\n${data.replace(/\n$/, "")}\n${fence}`;
}

/** @param {Message} message */
function messageAsMarkdown(message) {
  if (message.role === "user") {
    return ["## You", ...message.attachments.map(attachmentAsMarkdown), message.text];
  }
  const thoughts = message.thinking.trim().replace(/^(?=.)|(?<=\n)/g, "> ");
  return [`## ${literal(message.model ?? "Model")}`, thoughts, message.text];
}

/**
 * @param {Conversation} conversation
 * @param {string} extension
 * @param {Blob} content
 */
function download({ title }, extension, content) {
  const words = title.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["conversation"];
  const name = Array.from(words.join("-")).slice(0, 48).join("");
  const href = URL.createObjectURL(content);
  element("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => {
    URL.revokeObjectURL(href);
  }, 60_000);
}

/**
 * Saves the thread that is shown.
 * @param {Conversation} conversation
 * @param {Message[]} messages
 */
export function exportMarkdown(conversation, messages) {
  const blocks = threadTo(messages, conversation.leaf).flatMap(messageAsMarkdown).filter(Boolean);
  const text = [`# ${literal(conversation.title)}`, ...blocks].join("\n\n");
  download(conversation, "md", new Blob([text, "\n"], { type: "text/markdown" }));
}

/**
 * Saves the thread that is shown as OpenAI's `messages`, and every version as `tree`.
 * @param {Conversation} conversation
 * @param {Message[]} messages
 */
export function exportJson(conversation, messages) {
  const thread = threadTo(messages, conversation.leaf);
  const last = thread.findLast((message) => message.role === "assistant");
  const file = {
    version: 1,
    title: conversation.title,
    messages: chatMessages(thread, last?.attempt.settings.system),
    // A question and its first reply have the same time.
    tree: messages.toSorted((a, b) => a.created - b.created || (a.role === "user" ? -1 : 1)),
  };
  const text = JSON.stringify(file, null, 2);
  download(conversation, "json", new Blob([text, "\n"], { type: "application/json" }));
}

// Turns a thread into a request for a chat completion.

import { isEmpty } from "./messages.js";

/** @import { Info } from "./api.js" */
/** @import { Attempt, Message, Output, Question } from "./messages.js" */

/** @param {Question} question */
function userMessage({ text, attachments }) {
  const files = attachments.filter(({ kind }) => kind === "text");
  const images = attachments.filter(({ kind }) => kind === "image");
  const texts = [...files.map(({ name, data }) => `File ${name}:\n${data}`), text];
  const joined = texts.filter(Boolean).join("\n\n");
  const parts = [
    ...images.map(({ data }) => ({ type: "image_url", image_url: { url: data } })),
    ...(joined ? [{ type: "text", text: joined }] : []),
  ];
  return { role: "user", content: images.length > 0 ? parts : joined };
}

/** @param {Output} output */
function assistantMessage({ text, thinking }) {
  return { role: "assistant", content: text, ...(thinking ? { reasoning_content: thinking } : {}) };
}

/**
 * The thread in OpenAI's form, without the replies that ended before any text.
 * @param {Message[]} thread
 * @param {string | undefined} system
 */
export function chatMessages(thread, system) {
  const turns = thread
    .filter((message) => message.role === "user" || !isEmpty(message))
    .map((message) => (message.role === "user" ? userMessage(message) : assistantMessage(message)));
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}

/** @param {string | undefined} choice */
function thinkingFields(choice) {
  if (!choice) return {};
  if (choice === "on" || choice === "off") return { thinking: choice === "on" };
  return { reasoning_effort: choice };
}

/**
 * @param {Message[]} thread The messages before the reply.
 * @param {Attempt} attempt
 * @param {Info} info
 */
export function chatRequest(thread, { settings, prefix }, info) {
  const continued = isEmpty(prefix) ? [] : [assistantMessage(prefix)];
  return {
    model: info.model,
    messages: [...chatMessages(thread, settings.system), ...continued],
    ...(continued.length > 0 ? { continue_final_message: true } : {}),
    ...settings.sampling,
    // The settings may date from another model at this address.
    ...(info.thinking ? thinkingFields(settings.thinking) : {}),
  };
}

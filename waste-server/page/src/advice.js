// Says what has become of a reply, and what the user can do about it.

import { formatCount, formatDuration, plural } from "./format.js";
import { isEmpty } from "./messages.js";

/** @import { Failure } from "./api.js" */
/** @import { Phase } from "./follower.js" */
/** @import { Reply } from "./messages.js" */

/** How the server names a part of a message. Only one with images has parts, and they come first. */
const IMAGE_FIELD = /^messages\[\d+\]\.content\[(\d+)\]: /;

/** @param {string} text */
export function sentence(text) {
  // The name of a field, as in `top_k: …`, keeps its case.
  const start = text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase());
  return /[.!?]$/.test(text) ? start : `${start}.`;
}

/**
 * @param {Failure} failure
 * @param {string} again How to go on: by retrying or by continuing.
 */
function remedy({ status, code, message }, again) {
  if (code === "reply_lost") return `It was restarted, or has made room for newer ones. ${again}.`;
  if (code === "context_length_exceeded") {
    return "Edit the message to shorten it, or start a new conversation.";
  }
  if (code === "vision_disabled") return "Edit the message to remove its images.";
  if (IMAGE_FIELD.test(message)) return "Edit the message to remove that image.";
  if (status === 413) return "Edit a message to remove a file, or start a new conversation.";
  if (status === 403) return "Open the address that “waste serve” printed.";
  if (status === 429) return `${again} in a moment.`;
  if (status === 503) return `${again} when the server is ready.`;
  if (status >= 500) return `The server's log may say more. ${again} once that is fixed.`;
  return "Change the settings or edit the message, and retry.";
}

/**
 * @param {Reply} reply One that has ended.
 * @returns {{text: string, canContinue: boolean} | undefined} Nothing if the reply is whole.
 */
export function explainEnding(reply) {
  const { failure, end } = reply;
  const started = !isEmpty(reply);
  if (failure) {
    const canContinue = started && failure.code !== "context_length_exceeded";
    const advice = remedy(failure, canContinue ? "Continue from the text so far" : "Retry");
    const cause = failure.message
      .replace(/^messages: /, "")
      .replace(IMAGE_FIELD, (_, part) => `Image ${Number(part) + 1}: `);
    return { text: `${sentence(cause)} ${advice}`, canContinue };
  }
  switch (end?.reason) {
    case "stopped":
      return { text: "You stopped this reply.", canContinue: started };
    case "length":
      return {
        text: "This reply was cut at the limit on its tokens, which the settings can raise.",
        canContinue: started,
      };
    case "context":
      return {
        text: "This reply was cut because the context is full. Start a new conversation, or give the server a larger --budget or --ctx.",
        canContinue: false,
      };
    default:
      return reply.text === ""
        ? { text: "The model ended its reply without an answer.", canContinue: false }
        : undefined;
  }
}

/** @param {Phase} phase */
export function explainPhase(phase) {
  switch (phase.type) {
    case "starting":
      return "Starting";
    case "thinking":
      return "Thinking";
    case "text":
      return "Writing";
    case "unstored":
      return "This reply has ended, but the browser cannot store it yet. Copy it, or make room.";
    case "queued":
      return phase.ahead > 0 ? `Waiting behind ${plural(phase.ahead, "request")}` : "Next in line";
    case "prefill": {
      const parts = [
        `Reading the prompt: ${formatCount(phase.done)} of ${plural(phase.total, "token")}`,
      ];
      if (phase.cached > 0) parts.push(`${formatCount(phase.cached)} from the cache`);
      if (phase.seconds_left !== null) {
        const left = phase.seconds_left - (performance.now() - phase.at) / 1000;
        if (left > 0) parts.push(`about ${formatDuration(left)} left`);
      }
      return parts.join(", ");
    }
  }
}

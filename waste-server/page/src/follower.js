// Starts one reply on the server, follows it through broken connections, and stores it.

import { ApiError, isRefusal, replyEvents, startReply, stopReply } from "./api.js";
import { furthest, loadConversation, updateReply } from "./conversations.js";
import { forgetReply } from "./forgetting.js";
import { formatSize } from "./format.js";
import { isUnfinished, threadTo } from "./messages.js";
import { chatRequest } from "./request.js";
import { checkConnection, connect, server } from "./server.js";

/** @import { Failure, Prefill, Queued } from "./api.js" */
/** @import { Output, Reply } from "./messages.js" */
/** @typedef {Pick<Reply, "end" | "failure">} Outcome */
/**
 * @typedef {Queued | (Prefill & {at: number})
 *   | {type: "starting" | "thinking" | "text" | "unstored"}} Phase
 */

const SAVE_MS = 1000;
const RECONNECT_MS = 1000;
/** A reply that is not in view is read for `PEEK_MS` at intervals of `POLL_MS`. */
const [PEEK_MS, POLL_MS] = [500, 4000];

/** @type {Failure} */
const LOST = { status: 404, code: "reply_lost", message: "The server no longer has this reply" };

export class Follower {
  /** @type {Phase} */
  phase = { type: "starting" };
  /** @type {Output} */
  output;

  #reply;
  #onProgress;
  #started;
  /** @type {Outcome | undefined} How the reply has ended. */
  #outcome;
  #watched = false;
  #closed = false;
  #saveTimer = 0;
  #connection = new AbortController();
  /** @type {(() => void) | undefined} */
  #wake;

  /**
   * @param {Reply} reply
   * @param {() => void} onProgress
   */
  constructor(reply, onProgress) {
    this.#reply = reply;
    this.#onProgress = onProgress;
    this.#started = reply.state === "running";
    this.output = { text: reply.text, thinking: reply.thinking };
  }

  /**
   * A browser opens only six connections to a server, for all tabs together. So only the reply in
   * view holds one, and the others are polled.
   * @param {boolean} watched
   */
  watch(watched) {
    if (watched === this.#watched) return;
    this.#watched = watched;
    if (watched) this.#wake?.();
    else this.#connection.abort();
  }

  /** Stops following. The reply goes on. */
  close() {
    this.#closed = true;
    this.#connection.abort();
    this.#wake?.();
  }

  /** Stops the reply and keeps its text. */
  async stop() {
    try {
      await stopReply(this.#reply.attempt.id);
      this.#wake?.();
    } catch {
      // The server is away or has no such reply yet, so no last event will come.
      await this.#finish((this.#outcome ??= { end: { reason: "stopped" } }));
    }
  }

  /** Resolves when the reply is stored or the follower is closed. It fails if storage cannot be read. */
  async run() {
    while (!this.#closed) {
      const outcome = this.#outcome ?? (await this.#advance());
      this.#outcome ??= outcome;
      if (this.#outcome && (await this.#finish(this.#outcome))) return;
      await new Promise((resolve) => {
        this.#wake = () => {
          resolve(null);
        };
        setTimeout(resolve, this.#watched ? RECONNECT_MS : POLL_MS);
      });
    }
  }

  /** Tries again now, since the server is back. */
  resume() {
    this.#wake?.();
  }

  /** @returns {Promise<Outcome | undefined>} Nothing if the reply has not ended. */
  async #advance() {
    if (server.connection === "online" && !this.#started) {
      const start = await this.#start();
      if (typeof start === "object") return { failure: start };
      this.#started = start;
    }
    return server.connection === "online" && this.#started ? this.#read() : undefined;
  }

  /** @returns {Promise<boolean | Failure>} Whether the reply runs, or why it never will. */
  async #start() {
    const { id, conversation, parent, attempt } = this.#reply;
    // The server may have been restarted with another model or limit since the last reply.
    await connect();
    const { messages } = await loadConversation(conversation);
    const { info, connection } = server;
    const stored = messages.find((message) => message.id === id);
    if (!info || connection !== "online" || !isUnfinished(stored)) return false;
    if (stored.attempt.id !== attempt.id) return false;
    if (stored.state === "running") return true;

    const body = new Blob([JSON.stringify(chatRequest(threadTo(messages, parent), attempt, info))]);
    // A browser reports a body that is refused halfway only as a broken connection.
    if (body.size > info.max_body_bytes) {
      const [size, limit] = [formatSize(body.size), formatSize(info.max_body_bytes)];
      const message = `The conversation takes ${size}, and the server accepts ${limit}`;
      return { status: 413, code: null, message };
    }
    try {
      await startReply(attempt.id, body);
    } catch (error) {
      if (error instanceof ApiError && isRefusal(error)) return error.failure;
      checkConnection();
      return false;
    }
    const running = updateReply(this.#reply, { state: "running", model: info.model });
    // A reply for which there is no room is still shown, and can be stopped.
    const wanted = await running.catch(() => true);
    if (!wanted) void forgetReply(attempt.id);
    return wanted;
  }

  /** @returns {Promise<Outcome | undefined>} Nothing if the connection ends before the reply. */
  async #read() {
    const connection = (this.#connection = new AbortController());
    const replayed = { ...this.#reply.attempt.prefix };
    const peek = setInterval(() => {
      if (!this.#watched && this.phase !== before) connection.abort();
    }, PEEK_MS);
    const before = this.phase;
    try {
      for await (const event of replyEvents(this.#reply.attempt.id, connection.signal)) {
        if (event.type === "end") return { end: event };
        if (event.type === "error") return { failure: event.status === 404 ? LOST : event };
        if (event.type === "queued") this.phase = event;
        else if (event.type === "prefill") this.phase = { ...event, at: performance.now() };
        else {
          this.phase = { type: event.type };
          replayed[event.type] += event.text;
          this.output = furthest(this.output, replayed);
          this.#saveSoon();
        }
        this.#onProgress();
      }
    } catch (error) {
      const refused = error instanceof ApiError && error.fromServer;
      if (refused && error.failure.status === 404) return { failure: LOST };
    } finally {
      clearInterval(peek);
    }
    if (!connection.signal.aborted) checkConnection();
    return undefined;
  }

  #saveSoon() {
    if (this.#saveTimer) return;
    this.#saveTimer = window.setTimeout(() => {
      this.#saveTimer = 0;
      // The server still has the text, and a failure to store it is reported at the end.
      updateReply(this.#reply, this.output).catch(() => undefined);
    }, SAVE_MS);
  }

  /**
   * @param {Outcome} outcome
   * @returns {Promise<boolean>} False if the storage has failed. The server then keeps its copy.
   */
  async #finish(outcome) {
    try {
      const stored = await updateReply(this.#reply, { ...this.output, ...outcome, state: "ended" });
      if (stored) void forgetReply(this.#reply.attempt.id);
      return true;
    } catch (error) {
      if (this.phase.type !== "unstored") reportError(error);
      this.phase = { type: "unstored" };
      this.#onProgress();
      return false;
    }
  }
}

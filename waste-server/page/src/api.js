// The server's routes for this page. Their URLs are relative, so a proxy may add a prefix.

import { apiKey } from "./key.js";

/**
 * @typedef {object} Info
 * @property {string} model
 * @property {string} version
 * @property {number} context
 * @property {boolean} thinking
 * @property {boolean} thinks_by_default
 * @property {string[]} efforts
 * @property {boolean} images
 * @property {string | null} system
 * @property {Record<string, number | null>} sampling
 * @property {number} max_tokens
 * @property {number} max_body_bytes
 * @property {number} kept_replies
 */

/**
 * @typedef {object} Snapshot
 * @property {number} uptime_s
 * @property {number} generated_tokens
 * @property {number} prompt_tokens
 * @property {number} bytes_read
 * @property {number} hits
 * @property {number} misses
 * @property {number} resident_bytes Zero if the system does not tell.
 * @property {number} budget_bytes
 * @property {number} cache_bytes
 * @property {number} running
 * @property {number} queued
 * @property {number} clock
 * @property {{layers: number[], experts: number, cells: string}} map
 */

/**
 * @typedef {{status: number, code: string | null, message: string}} Failure
 * @typedef {{type: "queued", ahead: number}} Queued
 * @typedef {{type: "prefill", done: number, total: number, cached: number,
 *   seconds_left: number | null}} Prefill
 * @typedef {{type: "end", reason: "stop" | "length" | "context" | "stopped",
 *   prompt_tokens: number, reply_tokens: number, tokens_per_second: number | null}} End
 * @typedef {Queued | Prefill | {type: "thinking" | "text", text: string} | End
 *   | ({type: "error"} & Failure)} ReplyEvent
 */

/** The server sends something every few seconds, so a connection that is silent this long is dead. */
const SILENCE_MS = 30_000;

/** A response with an error status. */
export class ApiError extends Error {
  /**
   * @param {Failure} failure
   * @param {boolean} fromServer False if a proxy has answered in the server's place.
   */
  constructor(failure, fromServer) {
    super(failure.message);
    this.failure = failure;
    this.fromServer = fromServer;
  }
}

/** @param {unknown} error */
export function needsKey(error) {
  return error instanceof ApiError && error.failure.status === 401;
}

/**
 * Whether a request has been refused for good. One that lacks the key, or that a proxy could not
 * pass on, is sent again.
 * @param {unknown} error
 */
export function isRefusal(error) {
  if (!(error instanceof ApiError) || needsKey(error)) return false;
  return error.fromServer || error.failure.status < 500;
}

/** @param {Response} response */
async function toError(response) {
  const { status, statusText } = response;
  /** @type {unknown} */
  const body = await response.json().catch(() => null);
  const error = /** @type {{error?: Partial<Failure>} | null} */ (body)?.error;
  const message = error?.message ?? `The response was ${status} ${statusText}`.trim();
  return new ApiError({ status, code: error?.code ?? null, message }, Boolean(error?.message));
}

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function call(path, options = {}) {
  const headers = new Headers(options.body ? { "Content-Type": "application/json" } : {});
  const key = apiKey();
  // A header is bytes, which `Headers` takes as one character each.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  if (key) headers.set("Authorization", `Bearer ${bytes}`);
  const response = await fetch(`ui/${path}`, { ...options, headers, cache: "no-store" });
  if (!response.ok) throw await toError(response);
  return response;
}

/** @returns {Promise<Info>} */
export async function fetchInfo() {
  /** @type {unknown} */
  const info = await (await call("info", { signal: AbortSignal.timeout(SILENCE_MS) })).json();
  return /** @type {Info} */ (info);
}

/**
 * @param {number | undefined} since The clock of the snapshot before.
 * @param {AbortSignal} signal
 */
export async function fetchSnapshot(since, signal) {
  const path = since === undefined ? "engine" : `engine?since=${since}`;
  /** @type {unknown} */
  const snapshot = await (await call(path, { signal })).json();
  return /** @type {Snapshot} */ (snapshot);
}

/**
 * Starts a reply, unless the server has one of this id already.
 * @param {string} id
 * @param {Blob} body
 */
export async function startReply(id, body) {
  await (await call(`replies/${id}`, { method: "PUT", body })).text();
}

/** @param {string} id */
export async function stopReply(id) {
  await call(`replies/${id}/stop`, { method: "POST", signal: AbortSignal.timeout(5000) });
}

/** @param {string} id */
export async function deleteReply(id) {
  const signal = AbortSignal.timeout(SILENCE_MS);
  await call(`replies/${id}`, { method: "DELETE", keepalive: true, signal });
}

/**
 * Yields the text of a response as it comes, and throws if the connection falls silent.
 * @param {string} path
 * @param {AbortSignal} signal
 */
async function* streamText(path, signal) {
  const silence = new AbortController();
  /** @type {<T>(step: Promise<T>) => Promise<T>} */
  const inTime = (step) => {
    const timer = setTimeout(() => {
      silence.abort();
    }, SILENCE_MS);
    return step.finally(() => {
      clearTimeout(timer);
    });
  };
  const { body } = await inTime(call(path, { signal: AbortSignal.any([signal, silence.signal]) }));
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  while (reader) {
    const chunk = await inTime(reader.read());
    if (chunk.done) return;
    yield chunk.value;
  }
}

/**
 * Yields a reply's events from its start. `EventSource` would not send the key.
 * @param {string} id
 * @param {AbortSignal} signal
 */
export async function* replyEvents(id, signal) {
  let rest = "";
  for await (const text of streamText(`replies/${id}`, signal)) {
    const lines = (rest + text).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      /** @type {unknown} */
      const event = JSON.parse(line.slice("data:".length));
      yield /** @type {ReplyEvent} */ (event);
    }
  }
}

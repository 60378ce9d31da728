// A proxy before the real server, under a prefix, that lets a test write the replies itself.

import { once } from "node:events";
import { createServer, request as forward } from "node:http";
import { json } from "node:stream/consumers";
import { expect } from "@playwright/test";

/** @import { IncomingMessage, ServerResponse } from "node:http" */
/** @import { AddressInfo } from "node:net" */
/** @import { End, Info, ReplyEvent, Snapshot } from "../../src/api.js" */
/** @typedef {{messages: {role: string, content: unknown}[]} & Record<string, unknown>} Body */

const PREFIX = "/behind/proxy";

export class ScriptedReply {
  /** @type {ReplyEvent[]} */
  #events = [];
  /** @type {Set<ServerResponse>} */
  followers = new Set();
  forgotten = false;

  /** @param {Body} body */
  constructor(body) {
    this.body = body;
  }

  /** @param {ReplyEvent} event */
  send(event) {
    this.#events.push(event);
    for (const follower of this.followers) write(follower, event);
  }

  /**
   * @param {string} text
   * @param {End["reason"]} reason
   */
  finish(text, reason = "stop") {
    if (text) this.send({ type: "text", text });
    this.send({ type: "end", reason, prompt_tokens: 9, reply_tokens: 12, tokens_per_second: 3.5 });
  }

  /** @param {ServerResponse} response */
  follow(response) {
    response.writeHead(200, { "Content-Type": "text/event-stream" }).write(": keep-alive\n\n");
    this.followers.add(response.on("close", () => this.followers.delete(response)));
    for (const event of this.#events) write(response, event);
  }
}

/**
 * @param {ServerResponse} response
 * @param {ReplyEvent} event
 */
function write(response, event) {
  if (response.writableEnded) return;
  response.write(`data: ${JSON.stringify(event)}\n\n`);
  if (event.type === "end" || event.type === "error") response.end();
}

export class Script {
  url = "";
  /** @type {Map<string, ScriptedReply>} */
  replies = new Map();
  /** @type {Partial<Info>} Overrides what the real server says of itself. */
  info = {};
  /** @type {(() => Snapshot) | undefined} */
  engine;
  /** @type {{status: number, code: string | null, message: string} | undefined} */
  refusal;
  /** Whether the answer to the next request to start a reply is lost on its way. */
  losesAnswer = false;
  /** Whether requests to stop or forget a reply are lost on their way. */
  losesStops = false;

  #taken = 0;
  #upstream;
  #server = createServer((request, response) => void this.#handle(request, response));

  /** @param {string} upstream */
  constructor(upstream) {
    this.#upstream = upstream;
  }

  async start() {
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    const { port } = /** @type {AddressInfo} */ (this.#server.address());
    this.url = `http://127.0.0.1:${port}${PREFIX}/`;
  }

  close() {
    this.#server.close().closeAllConnections();
  }

  /** Waits for the page to start one more reply. */
  async next() {
    await expect.poll(() => this.replies.size, { intervals: [10] }).toBeGreaterThan(this.#taken);
    return /** @type {ScriptedReply} */ ([...this.replies.values()][this.#taken++]);
  }

  /**
   * @param {IncomingMessage} request
   * @param {ServerResponse} response
   */
  async #handle(request, response) {
    const { url = "", method, headers } = request;
    const path = url.slice(PREFIX.length);
    const id = /^\/ui\/replies\/([0-9a-f]{32})(\/stop)?$/.exec(path)?.[1];
    if (!url.startsWith(PREFIX)) response.writeHead(404).end();
    else if (id) await this.#handleReply(id, request, response);
    else if (path.startsWith("/ui/engine") && this.engine)
      response.end(JSON.stringify(this.engine()));
    else {
      const onward = forward(new URL(path, this.#upstream), { method, headers }, (answer) => {
        if (path !== "/ui/info")
          answer.pipe(response.writeHead(answer.statusCode ?? 502, answer.headers));
        else
          void json(answer).then((info) =>
            response.end(JSON.stringify(Object.assign({}, info, this.info))),
          );
      });
      request.pipe(onward.on("error", () => response.destroy()));
    }
  }

  /**
   * @param {string} id
   * @param {IncomingMessage} request
   * @param {ServerResponse} response
   */
  async #handleReply(id, request, response) {
    const reply = this.replies.get(id);
    if (request.method === "PUT") {
      const body = /** @type {Body} */ (await json(request));
      if (this.refusal) {
        response.writeHead(this.refusal.status).end(JSON.stringify({ error: this.refusal }));
        return;
      }
      if (!reply) this.replies.set(id, new ScriptedReply(body));
      response.writeHead(this.losesAnswer ? 502 : 202).end("{}");
      this.losesAnswer = false;
    } else if (request.method === "GET") {
      if (reply && !reply.forgotten) reply.follow(response);
      else response.writeHead(404).end(JSON.stringify({ error: { message: "no such reply" } }));
    } else if (this.losesStops) response.writeHead(502).end();
    else {
      reply?.finish("", "stopped");
      if (reply && request.method === "DELETE") reply.forgotten = true;
      response.writeHead(204).end();
    }
  }
}

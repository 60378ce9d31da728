// Runs the real `waste serve` on loopback.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { createInterface } from "node:readline";

function binary() {
  const path = process.env.WASTE_BINARY;
  if (!path) throw new Error("set WASTE_BINARY to the path of `waste`");
  return path;
}

/** @param {string} folder Gets a tiny container with random weights, which can think. */
export function writeTinyModel(folder) {
  execFileSync(binary(), ["synth", "tiny", folder, "-q"]);
}

/**
 * @param {string} model
 * @param {string[]} flags
 */
export async function serve(model, flags) {
  const child = spawn(binary(), ["serve", model, "--port=0", "--threads=1", ...flags], {
    env: { ...process.env, WASTE_API_KEY: undefined },
    stdio: ["ignore", "ignore", "pipe"],
  });
  const exited = once(child, "exit");
  const log = [];
  for await (const line of createInterface(child.stderr)) {
    log.push(line);
    const url = /in a browser, open (http:\S+)/.exec(line)?.[1];
    if (!url) continue;
    child.stderr.resume();
    const kill = async () => {
      child.kill("SIGKILL");
      await exited;
    };
    return { url: new URL(url).href, port: new URL(url).port, kill };
  }
  throw new Error(`the server did not start:\n${log.join("\n")}`);
}

/**
 * @param {string} tiny The tiny container.
 * @param {string} folder Gets one of the same shape that can see.
 */
export function writeVisionModel(tiny, folder) {
  /** @type {unknown} */
  const manifest = JSON.parse(readFileSync(join(tiny, "manifest.json"), "utf8"));
  const config = {
    .../** @type {{config: object}} */ (manifest).config,
    // This leaves room for the tokens that mark an image.
    eos_token_id: 312,
    vision_config: {
      ...{ vt_hidden_size: 32, vt_intermediate_size: 48, vt_num_hidden_layers: 1 },
      ...{ vt_num_attention_heads: 2, init_pos_emb_width: 3, init_pos_emb_height: 4 },
    },
  };
  const file = join(dirname(folder), "config.json");
  writeFileSync(file, JSON.stringify(config));
  execFileSync(binary(), ["synth", file, folder, "-q"]);
}

/**
 * Flags under which the tiny model writes at most 32 tokens a second on any machine. The cache is
 * too small for one token's experts, and reads are limited.
 * @param {string} tiny The tiny container.
 */
export function slowFlags(tiny) {
  const flags = ["--ctx=8192", "--max-tokens=8000", "--no-drafts", "--read-limit=1M"];
  const args = ["serve", tiny, "--threads=1", "--plan", "--json", ...flags];
  /** @type {unknown} */
  const plan = JSON.parse(execFileSync(binary(), args, { encoding: "utf8" }));
  return [...flags, `--budget=${/** @type {{floor_bytes: number}} */ (plan).floor_bytes}`];
}

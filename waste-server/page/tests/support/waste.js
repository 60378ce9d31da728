// Runs the real `waste serve` on loopback.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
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

// Copies the libraries from their pinned packages into `vendor/`. With `--check` it only compares.

import { copyFileSync, readFileSync, readdirSync } from "node:fs";

/** Each file in `vendor/`, and its source in `node_modules/`. */
const SOURCES = new Map([
  ["marked.js", "marked/lib/marked.esm.js"],
  ["marked-LICENSE.txt", "marked/LICENSE"],
  ["dompurify.js", "dompurify/dist/purify.es.mjs"],
  ["dompurify-LICENSE.txt", "dompurify/LICENSE"],
  ["dompurify-LICENSE-MPL.txt", "dompurify/LICENSE-MPL"],
]);

const vendor = new URL("../vendor/", import.meta.url);
const faults = [];
for (const [name, source] of SOURCES) {
  const [from, to] = [new URL(`../node_modules/${source}`, vendor), new URL(name, vendor)];
  if (!process.argv.includes("--check")) copyFileSync(from, to);
  if (!readFileSync(from).equals(readFileSync(to))) {
    faults.push(`vendor/${name} differs from ${source}; run \`npm run vendor\``);
  }
}
for (const name of readdirSync(vendor)) {
  if (!SOURCES.has(name) && !name.endsWith(".d.ts")) faults.push(`vendor/${name} has no source`);
}
if (faults.length > 0) {
  console.error(faults.join("\n"));
  process.exitCode = 1;
}

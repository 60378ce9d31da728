// The live view of the engine. It asks the server nothing while it is closed or its tab is hidden.

import { fetchSnapshot } from "../api.js";
import { byId, setText } from "../dom.js";
import { formatCount, formatDiskRate, formatRate, formatSize } from "../format.js";
import { recall, remember } from "../preferences.js";
import { Rates } from "../rates.js";
import { checkConnection, onServerChanged, server } from "../server.js";
import { drawMap } from "./map.js";

/** @import { Snapshot } from "../api.js" */

const POLL_MS = 500;

const panel = byId("engine", HTMLElement);
const toggle = byId("engine-toggle", HTMLElement);
/** @type {AbortController | undefined} */
let polling;

/**
 * @param {string} name
 * @param {string} text
 */
function put(name, text) {
  setText(byId(`engine-${name}`, HTMLElement), text);
}

/**
 * @param {Snapshot} snapshot
 * @param {ReturnType<Rates["add"]>} rates
 */
function show(snapshot, { tokens, prefill, bytes, hitRate }) {
  const { running, queued, resident_bytes: resident, budget_bytes: budget } = snapshot;
  put("state", running > 0 ? "Working" : "Idle");
  put("tokens", tokens === undefined ? "–" : formatRate(tokens));
  put("prefill", prefill === undefined ? "–" : formatRate(prefill));
  put("disk", bytes === undefined ? "–" : formatDiskRate(bytes));
  put("hits", hitRate === undefined ? "–" : `${(hitRate * 100).toFixed(0)}%`);
  put("running", formatCount(running));
  put("queued", formatCount(queued));
  put("memory", `${resident ? formatSize(resident) : "–"} of ${formatSize(budget)}`);
  put("cache", `${formatSize(snapshot.cache_bytes)} of cache`);
  byId("engine-memory-bar", HTMLProgressElement).value = budget > 0 ? resident / budget : 0;
  drawMap(snapshot.map);
}

/** @param {AbortSignal} signal */
async function poll(signal) {
  const rates = new Rates();
  let clock;
  while (!signal.aborted) {
    /** @type {Snapshot | undefined} */
    const snapshot = await fetchSnapshot(clock, signal).catch(() => {
      if (!signal.aborted) checkConnection();
      return undefined;
    });
    clock = snapshot?.clock;
    if (snapshot) show(snapshot, rates.add(snapshot));
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function update() {
  toggle.ariaExpanded = String(!panel.hidden);
  const online = server.connection === "online";
  panel.classList.toggle("stale", !online);
  if (!online) put("state", "Not connected");
  // A panel that has no boxes is closed, or is covered by the list of conversations.
  if (online && !document.hidden && panel.getClientRects().length > 0) {
    if (!polling) void poll((polling = new AbortController()).signal);
  } else {
    polling?.abort();
    polling = undefined;
  }
}

export function setUpEngine() {
  panel.hidden = recall("engine") !== "open";
  toggle.onclick = () => {
    panel.hidden = !panel.hidden;
    remember("engine", panel.hidden ? null : "open");
    update();
  };
  document.addEventListener("visibilitychange", update);
  new ResizeObserver(update).observe(panel);
  onServerChanged(update);
  update();
}

// Takes rates from the running totals of the engine's snapshots.

/** @import { Snapshot } from "./api.js" */
/** @typedef {Omit<Snapshot, "map">} Totals */

/** A rate covers at least `SECONDS`, and more until it has `TOKENS`, so a slow one is steady. */
const [SECONDS, TOKENS] = [3, 16];
const MOST_SNAPSHOTS = 120;

export class Rates {
  /** @type {Totals[]} */
  #history = [];

  /** @param {Totals} now */
  add(now) {
    const last = this.#history.at(-1);
    if (last && now.uptime_s <= last.uptime_s) this.#history = [];
    // The time before a reply does not count towards its rates.
    else if (last?.running === 0) this.#history = [last];
    this.#history = [...this.#history.slice(-MOST_SNAPSHOTS), now];

    /** @type {(test: (then: Totals) => boolean) => Totals} */
    const since = (test) =>
      this.#history.findLast((then) => now.uptime_s - then.uptime_s >= SECONDS && test(then)) ??
      this.#history[0] ??
      now;
    /** @type {(total: keyof Totals, least: number) => number | undefined} */
    const rate = (total, least) => {
      /** @type {(then: Totals) => number} */
      const gain = (then) => now[total] - then[total];
      const then = since((then) => gain(then) >= least);
      return then === now ? undefined : gain(then) / (now.uptime_s - then.uptime_s);
    };
    // With no recent lookups, the hit rate is that of the server's whole run.
    const recent = since(() => true);
    const active = now.hits + now.misses > recent.hits + recent.misses;
    const hits = now.hits - (active ? recent.hits : 0);
    const misses = now.misses - (active ? recent.misses : 0);
    return {
      tokens: rate("generated_tokens", TOKENS),
      prefill: rate("prompt_tokens", 0),
      bytes: rate("bytes_read", 0),
      hitRate: hits + misses > 0 ? hits / (hits + misses) : undefined,
    };
  }
}

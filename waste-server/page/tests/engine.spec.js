// The live view of the engine.

import { Rates } from "../src/rates.js";
import { button, ended, expect, open, send, test } from "./support/fixtures.js";

/** @import { Page } from "@playwright/test" */
/** @import { Snapshot } from "../src/api.js" */

/**
 * The totals of an engine that has worked evenly for so many seconds.
 * @param {number} seconds
 * @returns {Omit<Snapshot, "map">}
 */
function totals(seconds) {
  return {
    ...{ uptime_s: seconds, generated_tokens: Math.floor(seconds / 2), prompt_tokens: 40 },
    ...{ bytes_read: 2.5e9 * seconds, hits: 300 * seconds, misses: 100 * seconds },
    ...{ resident_bytes: 3 << 28, budget_bytes: 1 << 30, cache_bytes: 1 << 29 },
    ...{ running: 1, queued: 3, clock: seconds },
  };
}

/**
 * Counts the canvas's pixels in the colour of each state.
 * @param {Page} page
 */
function pixelsByState(page) {
  return page.evaluate(() => {
    const canvas = /** @type {HTMLCanvasElement} */ (document.querySelector("canvas"));
    const data =
      canvas.getContext("2d")?.getImageData(0, 0, canvas.width, canvas.height).data ?? [];
    const colours = Array.from(
      { length: data.length / 4 },
      (_, at) => `rgb(${data.slice(at * 4, at * 4 + 3).join(", ")})`,
    );
    return [0, 1, 2, 3].map((state) => {
      const swatch = /** @type {Element} */ (document.getElementById(`swatch-${state}`));
      const { backgroundColor } = getComputedStyle(swatch);
      return colours.filter((colour) => colour === backgroundColor).length;
    });
  });
}

test("a slow rate is steady, an idle one is zero, and a restart is not negative", () => {
  const rates = new Rates();
  for (let seconds = 0; seconds < 60; seconds += 0.5) {
    const { tokens } = rates.add(totals(seconds));
    if (seconds >= 32) expect(tokens).toBeCloseTo(0.5, 1);
  }
  rates.add({ ...totals(60), running: 0 });
  expect(rates.add({ ...totals(60), uptime_s: 61, running: 0 })).toEqual({
    tokens: 0,
    prefill: 0,
    bytes: 0,
    hitRate: 0.75,
  });
  expect(rates.add(totals(1)).tokens).toBeUndefined();
});

test("the figures and the largest map are what the server has sent", async ({ page, script }) => {
  const cells = Buffer.alloc((92 * 896) / 4);
  // The first four experts are in the states 1, 2, 1 and 1, and the very last is in state 3.
  cells[0] = 0b01_01_10_01;
  cells[cells.length - 1] = 0b11_00_00_00;
  const layers = Array.from({ length: 92 }, (_, row) => row + 1);
  let seconds = 0;
  script.engine = () => ({
    ...totals((seconds += 2)),
    map: { layers, experts: 896, cells: cells.toString("base64") },
  });
  await open(page, script.url);
  await button(page, "Engine").click();
  await expect(page.getByRole("definition")).toHaveText(["0.50", "0", "2.5 GB/s", "75%", "1", "3"]);
  await expect(page.getByText("768.0 MiB of 1.00 GiB")).toBeVisible();
  const name = "92 layers by 896 experts: 82,427 on disk, 3 cached, 1 in use, 1 streamed";
  await page.getByRole("img", { name }).hover({ position: { x: 1.5, y: 0.5 } });
  await expect(page.getByText(/^Layer 1, expert \d: /)).toBeVisible();
  const pixels = await pixelsByState(page);
  for (const [state, count] of [82_427, 3, 1, 1].entries()) {
    expect(pixels[state]).toBeGreaterThanOrEqual(count);
    expect(pixels[state]).toBeLessThanOrEqual(count * 2);
  }
});

test("the real engine is polled only while the view is open and visible", async ({
  page,
  server,
}) => {
  await page.clock.install();
  await page.addInitScript(() => {
    const real = fetch;
    window.fetch = (url, options) => {
      const { dataset } = document.body;
      if (typeof url === "string" && url.startsWith("ui/engine"))
        dataset.polls = `${dataset.polls ?? ""}.`;
      return real(url, options);
    };
  });
  const polls = () => page.evaluate(() => document.body.dataset.polls?.length ?? 0);
  const expectNoPolls = async () => {
    const before = await polls();
    await page.clock.runFor(5000);
    expect(await polls()).toBe(before);
    return before;
  };
  /** @param {boolean} value */
  const setHidden = (value) =>
    page.evaluate((value) => {
      Object.defineProperty(document, "hidden", { value, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }, value);

  await open(page, server.url);
  await send(page, "Hi");
  await ended(page);
  expect(await expectNoPolls()).toBe(0);
  await button(page, "Engine").click();
  await expect(
    page.getByRole("img", { name: /3 layers by 16 experts: \d+ on disk, [1-9]\d* cached/ }),
  ).toBeVisible();
  await setHidden(true);
  const before = await expectNoPolls();
  await setHidden(false);
  await expect.poll(polls).toBeGreaterThan(before);
  await button(page, "Engine").click();
  await expectNoPolls();
});

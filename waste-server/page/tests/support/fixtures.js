// What every test gets: servers, and a watch on the browser that fails a test in which a request
// leaves the origin, the content security policy is violated or an error is logged.

import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { test as base, expect } from "@playwright/test";
import { Script } from "./script.js";
import { serve, writeTinyModel } from "./waste.js";

/** @import { BrowserContext, Fixtures, Page } from "@playwright/test" */
/** @import { PlaywrightTestArgs, PlaywrightWorkerArgs } from "@playwright/test" */
/** @typedef {Awaited<ReturnType<typeof serve>>} Server */

/**
 * @typedef {object} TestFixtures
 * @property {Script} script
 * @property {(flags: string[], model?: string) => Promise<Server>} start Starts another server.
 * @property {(pattern: RegExp) => void} expectErrors Allows the errors that a test provokes.
 * @typedef {{tinyModel: string, server: Server}} WorkerFixtures
 */

/** @param {BrowserContext} context Its pages would log errors if they outlived their server. */
async function closePages(context) {
  await Promise.all(context.pages().map((page) => page.close()));
}

/** @type {Fixtures<TestFixtures, WorkerFixtures, PlaywrightTestArgs, PlaywrightWorkerArgs>} */
const fixtures = {
  context: async ({ context }, use) => {
    if (process.env.WASTE_PAGE_SOURCE) {
      await context.route("**/ui/files/**", (route) => {
        const path = route
          .request()
          .url()
          .replace(/.*\/ui\/files\//, "../../");
        return route.fulfill({ path: fileURLToPath(new URL(path, import.meta.url)) });
      });
    }
    await use(context);
  },
  tinyModel: [
    // eslint-disable-next-line no-empty-pattern -- Playwright reads the pattern.
    async ({}, use) => {
      const folder = mkdtempSync(join(tmpdir(), "waste-page-"));
      writeTinyModel(join(folder, "tiny"));
      await use(join(folder, "tiny"));
      rmSync(folder, { recursive: true });
    },
    { scope: "worker" },
  ],
  server: [
    async ({ tinyModel }, use) => {
      const server = await serve(tinyModel, ["--ctx=1024", "--max-tokens=24", "--no-thinking"]);
      await use(server);
      await server.kill();
    },
    { scope: "worker" },
  ],
  start: async ({ tinyModel, context }, use) => {
    /** @type {Server[]} */
    const servers = [];
    await use(async (flags, model = tinyModel) => {
      const server = await serve(model, flags);
      servers.push(server);
      return server;
    });
    await closePages(context);
    await Promise.all(servers.map((server) => server.kill()));
  },
  script: async ({ server, context }, use) => {
    const script = new Script(server.url);
    await script.start();
    await use(script);
    await closePages(context);
    script.close();
  },
  expectErrors: [
    async ({ context }, use) => {
      /** @type {string[]} */
      const faults = [];
      /** @type {RegExp[]} */
      const expected = [];
      let origin = "";
      context.on("request", (request) => {
        const url = new URL(request.url());
        origin ||= url.origin;
        if (url.protocol !== "data:" && url.origin !== origin)
          faults.push(`request to ${url.href}`);
      });
      context.on("console", (message) => {
        if (message.type() === "error") faults.push(message.text());
      });
      context.on("weberror", (error) => faults.push(String(error.error())));
      await context.addInitScript(() => {
        addEventListener("securitypolicyviolation", (event) => {
          console.error(`policy violation: ${event.violatedDirective} ${event.blockedURI}`);
        });
      });
      await use((pattern) => expected.push(pattern));
      expect(faults.filter((fault) => !expected.some((known) => known.test(fault)))).toEqual([]);
    },
    { auto: true },
  ],
};

export const test = base.extend(fixtures);
export { expect };

/** @type {(page: Page) => ReturnType<Page["locator"]>} */
export const messageBox = (page) => page.getByRole("textbox", { name: "Message", exact: true });

/** @type {(page: Page, name: string) => ReturnType<Page["locator"]>} */
export const button = (page, name) => page.getByRole("button", { name, exact: true });

/** @type {(page: Page) => ReturnType<Page["locator"]>} The text of each reply. */
export const answers = (page) => page.locator(".reply > .markdown");

/** @type {(page: Page, text: string) => ReturnType<Page["locator"]>} */
export const inThread = (page, text) => page.locator("#thread").getByText(text);

/**
 * Opens the page, and waits until it knows the server.
 * @param {Page} page
 * @param {string} url
 */
export async function open(page, url) {
  await page.goto(url);
  await expect(page.locator("#model")).not.toBeEmpty();
}

/**
 * @param {Page} page
 * @param {string} text
 */
export async function send(page, text) {
  await messageBox(page).fill(text);
  await messageBox(page).press("Enter");
  await expect(messageBox(page)).toHaveValue("");
}

/** @param {Page} page Waits until its last reply has ended. */
export async function ended(page) {
  await expect(page.locator("article").last()).toHaveAttribute("aria-busy", "false");
}

/**
 * Sends a message, and answers it.
 * @param {Page} page
 * @param {Script} script
 * @param {string} question
 * @param {string} answer
 */
export async function exchange(page, script, question, answer) {
  await send(page, question);
  const reply = await script.next();
  reply.finish(answer);
  await expect.poll(() => reply.forgotten, { intervals: [10] }).toBe(true);
  await ended(page);
  return reply;
}

/**
 * @param {Page} page
 * @param {"Markdown" | "JSON"} format
 */
export async function exported(page, format) {
  await button(page, "Export or delete").click();
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    button(page, `Export as ${format}`).click(),
  ]);
  return { name: download.suggestedFilename(), text: readFileSync(await download.path(), "utf8") };
}

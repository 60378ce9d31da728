// The page against the real server, with a tiny random model.

import { readFileSync, readdirSync } from "node:fs";
import {
  answers,
  button,
  ended,
  expect,
  inThread,
  exported,
  messageBox,
  open,
  send,
  test,
} from "./support/fixtures.js";
import { slowFlags, writeVisionModel } from "./support/waste.js";

/** @import { Page } from "@playwright/test" */

/**
 * Makes each token of a reply an "a", so that no random weights can end it early.
 * @param {Page} page
 */
async function forceLetters(page) {
  await page.addInitScript(() => {
    const sampling = { logit_bias: { 97: 100 } };
    localStorage.setItem("waste:/settings", JSON.stringify({ sampling }));
  });
}

/** @param {Page} page */
async function storedMessages(page) {
  /** @type {unknown} */
  const file = JSON.parse((await exported(page, "JSON")).text);
  return /** @type {{messages: {content: string, reasoning_content?: string}[]}} */ (file).messages;
}

test("the server has every file of the page, as it is in the source", async ({ server }) => {
  const root = new URL("../", import.meta.url);
  const paths = ["src", "vendor"].flatMap((folder) =>
    readdirSync(new URL(folder, root), { recursive: true, encoding: "utf8" })
      .filter((name) => /\.(js|css|txt)$/.test(name))
      .map((name) => `${folder}/${name}`),
  );
  expect(paths).toContain("vendor/marked-LICENSE.txt");
  for (const path of [...paths, "icon.svg", "index.html"]) {
    const served = await (await fetch(`${server.url}ui/files/${path}`)).text();
    expect(served === readFileSync(new URL(path, root), "utf8"), path).toBe(true);
  }
});

test("a reply is what the API gives for the same settings, and is kept", async ({
  page,
  server,
}) => {
  await open(page, server.url);
  await button(page, "Settings").click();
  await page.getByLabel("System text").fill("Be brief.");
  await page.getByLabel("Temperature").fill("0.9");
  await page.getByLabel("Seed").fill("7");
  await page.getByLabel("Token limit").fill("16");
  await button(page, "Done").click();
  await send(page, "Hello");
  await expect(inThread(page, "cut at the limit on its tokens")).toBeVisible();
  await expect(page.getByText("16 tokens")).toBeVisible();

  const messages = [
    { role: "system", content: "Be brief." },
    { role: "user", content: "Hello" },
  ];
  const body = JSON.stringify({ messages, temperature: 0.9, seed: 7, max_tokens: 16 });
  const response = await fetch(`${server.url}v1/chat/completions`, { method: "POST", body });
  /** @type {unknown} */
  const completion = await response.json();
  const content = /** @type {{choices: [{message: {content: string}}]}} */ (completion).choices[0]
    .message.content;
  expect(content).not.toBe("");
  await open(page, server.url);
  expect(await storedMessages(page)).toEqual([...messages, { role: "assistant", content }]);

  await button(page, "Continue").click();
  await expect
    .poll(async () => (await storedMessages(page))[2]?.content.length)
    .toBeGreaterThan(content.length);
  expect((await storedMessages(page))[2]?.content.slice(0, content.length)).toBe(content);
});

test("a full context and a prompt that is too long say what to do", async ({
  page,
  start,
  expectErrors,
}) => {
  expectErrors(/status of 400/);
  await forceLetters(page);
  await open(page, (await start(["--ctx=128", "--no-thinking"])).url);
  await send(page, "x y ".repeat(200));
  await expect(inThread(page, "Edit the message to shorten it")).toBeVisible();
  await button(page, "Edit").click();
  await expect(page.getByLabel("Edited message")).toHaveValue("x y ".repeat(200));
  await page.getByLabel("Edited message").fill("x");
  await button(page, "Send edit").click();
  await expect(inThread(page, "because the context is full")).toBeVisible();
});

test("a reply outlasts a reload, and keeps its text when stopped or killed", async ({
  page,
  start,
  tinyModel,
  expectErrors,
}) => {
  expectErrors(/ERR_CONNECTION|ERR_INCOMPLETE|ERR_EMPTY|status of 404/);
  const flags = [...slowFlags(tinyModel), "--thinking"];
  const server = await start(flags);
  await forceLetters(page);
  await open(page, server.url);
  await send(page, "Go on");
  await expect(inThread(page, "Thinking")).toBeVisible();
  await page.reload();
  await expect(inThread(page, "Thinking")).toBeVisible();
  await button(page, "Stop").click();
  await expect(inThread(page, "You stopped this reply.")).toBeVisible();
  const before = (await storedMessages(page))[1]?.reasoning_content ?? "";
  expect(before).not.toBe("");

  await button(page, "Continue").click();
  await expect(inThread(page, "Thinking")).toBeVisible();
  await server.kill();
  await expect(page.getByText("The server cannot be reached")).toBeVisible();
  await start([...flags, `--port=${server.port}`]);
  await expect(inThread(page, "no longer has this reply")).toBeVisible();
  await expect(page.getByText("The server cannot be reached")).toBeHidden();
  await expect(button(page, "Continue")).toBeVisible();
  const after = (await storedMessages(page))[1]?.reasoning_content ?? "";
  expect(after.length).toBeGreaterThan(before.length);
  expect(after.startsWith(before)).toBe(true);
});

test("a message that is sent while the server is away starts when it is back", async ({
  page,
  start,
  expectErrors,
}) => {
  expectErrors(/ERR_CONNECTION|ERR_EMPTY/);
  const flags = ["--ctx=256", "--max-tokens=8", "--no-thinking"];
  const server = await start(flags);
  await forceLetters(page);
  await open(page, server.url);
  await server.kill();
  await send(page, "Anyone there?");
  await expect(page.getByText("Waiting for the server")).toBeVisible();
  await start([...flags, `--port=${server.port}`]);
  await expect(page.getByText("8 tokens")).toBeVisible();
});

test("a model that can see gets an image, and a damaged one can be edited away", async ({
  page,
  start,
  tinyModel,
  expectErrors,
}, testInfo) => {
  expectErrors(/status of 400/);
  const model = testInfo.outputPath("vision");
  writeVisionModel(tinyModel, model);
  const flags = ["--vision", "--ctx=512", "--max-patches=64", "--max-tokens=4", "--no-thinking"];
  const { url } = await start(flags, model);
  await forceLetters(page);
  await open(page, url);
  const buffer = await page.screenshot();
  await page.locator("#picker").setInputFiles([
    { name: "whole.png", mimeType: "image/png", buffer },
    { name: "cut.png", mimeType: "image/png", buffer: buffer.subarray(0, 20) },
  ]);
  await send(page, "Look");
  await expect(inThread(page, "Image 2: cannot read this PNG image")).toContainText(
    "Edit the message to remove that image.",
  );
  await button(page, "Edit").click();
  await button(page, "Remove cut.png").click();
  await button(page, "Send edit").click();
  await expect(answers(page)).toHaveText("aaaa");
  await ended(page);

  /** @param {string} name */
  const metric = async (name) => {
    const metrics = await (await fetch(`${url}metrics`)).text();
    return Number(new RegExp(`^waste_${name} (\\d+)`, "m").exec(metrics)?.[1]);
  };
  const firstPrompt = await metric("prompt_tokens_total");
  await send(page, "More");
  await expect(answers(page)).toHaveText(["aaaa", "aaaa"]);
  // The next turn reuses all but the last token of the reply, and so the image too.
  expect(await metric("cached_tokens_total")).toBe(firstPrompt + 3);
});

test("on plain HTTP away from localhost, it asks for the key and still copies", async ({
  page,
  start,
  expectErrors,
}) => {
  expectErrors(/status of 401/);
  const server = await start(["--ctx=256", "--max-tokens=8", "--no-thinking", "--api-key=sésame"]);
  await page.goto(`http://waste.test:${server.port}/`);
  expect(await page.evaluate(() => "clipboard" in navigator || "randomUUID" in crypto)).toBe(false);
  const key = page.getByLabel("API key", { exact: true });
  await key.fill("wrong");
  await key.press("Enter");
  await expect(page.getByText("has refused this key")).toBeVisible();
  await key.fill(" sésame ");
  await key.press("Enter");
  await expect(key).toBeHidden();

  await page.reload();
  await send(page, "Copy me");
  await ended(page);
  await expect(answers(page)).not.toBeEmpty();
  expect(await page.evaluate(() => JSON.stringify(localStorage))).not.toContain("sésame");
  await button(page, "Copy message").click();
  await expect(page.getByRole("status")).toHaveText("Copied.");
  await messageBox(page).press("ControlOrMeta+v");
  await expect(messageBox(page)).toHaveValue("Copy me");

  await button(page, "Settings").click();
  await button(page, "Forget the API key").click();
  await expect(key).toBeVisible();
});

test("a server with no key refuses a browser under a foreign name", async ({
  page,
  server,
  expectErrors,
}) => {
  expectErrors(/status of 403/);
  expect((await page.goto(`http://waste.test:${server.port}/`))?.status()).toBe(403);
});

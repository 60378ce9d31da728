// Both themes, a phone's width, the keyboard alone and screen readers.

import axe from "axe-core";
import {
  answers,
  button,
  exchange,
  expect,
  messageBox,
  open,
  send,
  test,
} from "./support/fixtures.js";

/** @import { Locator, Page } from "@playwright/test" */

const WIDE = "w".repeat(120);
const SAMPLE = `## Title\n\n> A [link](https://waste.test/), \`code\` and ${WIDE}\n\n| A | B |\n|-|-|\n| ${WIDE} | 2 |\n\n\`\`\`sh\n${WIDE}\n\`\`\``;

/** @param {Page} page */
async function expectAccessible(page) {
  const violations = await page.evaluate(async () => {
    const injected = /** @type {{axe: typeof axe}} */ (/** @type {unknown} */ (window)).axe;
    const results = await injected.run({ preload: false, resultTypes: ["violations"] });
    return results.violations.flatMap(({ id, nodes }) => nodes.map(({ html }) => `${id}: ${html}`));
  });
  expect(violations).toEqual([]);
  const overflowing = await page.evaluate(() =>
    [...document.querySelectorAll("html, #scroller, #engine, #engine dl div, dialog")]
      .filter((node) => node.scrollWidth > node.clientWidth)
      .map((node) => node.id || node.textContent),
  );
  expect(overflowing).toEqual([]);
}

/**
 * Presses Tab until `target` has the focus, and then Enter.
 * @param {Page} page
 * @param {Locator} target
 * @param {string} key
 */
async function activate(page, target, key = "Shift+Tab") {
  await expect(target).toBeVisible();
  for (let count = 0; count < 20; count++) {
    if (await target.evaluate((node) => node === document.activeElement)) break;
    await page.keyboard.press(key);
  }
  await expect(target).toBeFocused();
  await page.keyboard.press("Enter");
}

for (const [colorScheme, width] of /** @type {const} */ ([
  ["light", 1280],
  ["dark", 360],
])) {
  test(`axe finds no fault in the ${colorScheme} theme at ${width} px`, async ({
    page,
    script,
  }) => {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 800 });
    await open(page, script.url);
    await page.evaluate(axe.source);
    await expectAccessible(page);

    await page
      .locator("#picker")
      .setInputFiles({ name: WIDE, mimeType: "", buffer: Buffer.from("a") });
    await send(page, WIDE);
    const reply = await script.next();
    reply.send({ type: "thinking", text: "Hm." });
    reply.send({ type: "text", text: SAMPLE });
    reply.send({ type: "error", status: 500, code: null, message: "it failed" });
    await page.getByText("Thoughts").click();
    await button(page, "Engine").click();
    await expect(page.getByText("3 layers by 16 experts")).toBeVisible();
    await expectAccessible(page);

    await button(page, "Settings").click();
    await expectAccessible(page);
    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const before = await background();
    await page.getByLabel("Theme").selectOption(colorScheme === "dark" ? "light" : "dark");
    await button(page, "Done").click();
    expect(await background()).not.toBe(before);
    await expectAccessible(page);

    await button(page, "Conversations").click();
    await expect(page.getByRole("navigation")).toBeVisible({ visible: width === 360 });
    await expectAccessible(page);
  });
}

test("the keyboard alone sends, stops, retries, edits and changes conversation", async ({
  page,
  script,
}) => {
  await open(page, script.url);
  await page.keyboard.type("One");
  await page.keyboard.press("Shift+Enter");
  await page.keyboard.type("two\n");
  const first = await script.next();
  expect(first.body.messages).toEqual([{ role: "user", content: "One\ntwo" }]);
  first.send({ type: "text", text: "Half" });
  await expect(answers(page)).toHaveText("Half");
  await activate(page, button(page, "Stop"), "Tab");
  await expect(messageBox(page)).toBeFocused();

  await activate(page, button(page, "Retry"));
  (await script.next()).finish("Whole");
  await expect(page.getByRole("status")).toHaveText("The reply is complete.");
  await activate(page, button(page, "Edit"));
  await page.keyboard.press("Escape");
  await expect(button(page, "Edit")).toBeFocused();
  await activate(page, page.getByRole("link", { name: "New conversation" }));
  await expect(answers(page)).toHaveCount(0);
  await activate(page, button(page, "Settings"));
  await page.keyboard.press("Escape");
  await activate(page, page.getByRole("link", { name: "One two" }), "Tab");
  await expect(answers(page)).toHaveText("Whole");
  await expect(messageBox(page)).toBeFocused();
});

test("the Enter that picks a word in an input method sends nothing", async ({ page, script }) => {
  await open(page, script.url);
  await messageBox(page).fill("にほん");
  await messageBox(page).dispatchEvent("keydown", { key: "Enter", isComposing: true });
  await messageBox(page).dispatchEvent("keydown", { key: "Enter", keyCode: 229 });
  const { body } = await exchange(page, script, "日本", "はい");
  expect(body.messages).toEqual([{ role: "user", content: "日本" }]);
});

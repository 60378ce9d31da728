// Keeping, editing, retrying, exporting and deleting conversations, in one tab and in two.

import {
  answers,
  button,
  ended,
  exchange,
  expect,
  exported,
  messageBox,
  open,
  send,
  test,
} from "./support/fixtures.js";

test.beforeEach(({ page, script }) => open(page, script.url));

test("an edit and a retry keep the old versions, and requests follow the one shown", async ({
  page,
  script,
}) => {
  await exchange(page, script, "One?", "First.");
  await exchange(page, script, "Two?", "Second.");
  await button(page, "Retry").last().click();
  (await script.next()).finish("Second again.");
  await expect(answers(page)).toHaveText(["First.", "Second again."]);
  await ended(page);

  await button(page, "Edit").first().click();
  await page.getByLabel("Edited message").fill("Uno?");
  await page.reload();
  await expect(page.getByLabel("Edited message")).toHaveValue("Uno?");
  await page.getByLabel("Edited message").press("Enter");
  const edited = await script.next();
  expect(edited.body.messages).toEqual([{ role: "user", content: "Uno?" }]);
  edited.finish("Primero.");
  await expect(answers(page)).toHaveText(["Primero."]);

  await button(page, "Previous version").click();
  await expect(answers(page)).toHaveText(["First.", "Second again."]);
  await button(page, "Previous version").last().click();
  await expect(answers(page)).toHaveText(["First.", "Second."]);
  await expect(button(page, "Previous version").last()).toBeFocused();
  const { body } = await exchange(page, script, "Three?", "Third.");
  expect(body.messages.map(({ content }) => content)).toEqual([
    "One?",
    "First.",
    "Two?",
    "Second.",
    "Three?",
  ]);
});

test("each conversation has its own draft, through a reload", async ({ page, script }) => {
  await exchange(page, script, "Apples", "Red.");
  await messageBox(page).fill("about apples\nand more");
  await page.getByRole("link", { name: "New conversation" }).click();
  await expect(messageBox(page)).toHaveValue("");
  await messageBox(page).fill("about pears");
  await page.reload();
  await expect(messageBox(page)).toHaveValue("about pears");
  await page.getByRole("link", { name: "Apples" }).click();
  await expect(messageBox(page)).toHaveValue("about apples\nand more");
  await expect(answers(page)).toHaveText("Red.");
});

test("a message stays in the box if the browser cannot store it", async ({
  page,
  script,
  expectErrors,
}) => {
  expectErrors(/QuotaExceededError|no room/);
  await page.evaluate(() => {
    IDBObjectStore.prototype.put = () => {
      throw new DOMException("no room", "QuotaExceededError");
    };
  });
  await messageBox(page).fill("Precious");
  await button(page, "Send").click();
  await expect(page.getByText("storage is full")).toBeVisible();
  await page.reload();
  await expect(messageBox(page)).toHaveValue("Precious");
  expect(script.replies.size).toBe(0);
});

test("a reply for which there is no room is shown, can be stopped, and is stored later", async ({
  page,
  script,
  expectErrors,
}) => {
  expectErrors(/QuotaExceededError|no room/);
  await page.evaluate(() => {
    // eslint-disable-next-line @typescript-eslint/unbound-method -- It is called on a store.
    const { put } = IDBObjectStore.prototype;
    IDBObjectStore.prototype.put = function (/** @type {{state?: string}} */ value) {
      const isFull =
        !document.body.dataset.room && ["running", "ended"].includes(value.state ?? "");
      if (isFull) throw new DOMException("no room", "QuotaExceededError");
      return put.call(this, value);
    };
  });
  await send(page, "Hi");
  const reply = await script.next();
  reply.send({ type: "text", text: "Precious" });
  await expect(answers(page)).toHaveText("Precious");
  await button(page, "Stop").click();
  await expect(page.getByText("the browser cannot store it yet")).toBeVisible();
  await expect(page.getByText("storage is full")).toBeVisible();
  expect(reply.forgotten).toBe(false);

  await page.evaluate(() => (document.body.dataset.room = "yes"));
  await expect.poll(() => reply.forgotten).toBe(true);
  await page.reload();
  await expect(answers(page)).toHaveText("Precious");
});

test("a browser that blocks site data is told so, and keeps the message", async ({
  page,
  script,
  expectErrors,
}) => {
  expectErrors(/SecurityError|blocked/);
  await page.addInitScript(() => {
    const refuse = () => {
      throw new DOMException("blocked", "SecurityError");
    };
    IDBFactory.prototype.open = refuse;
    Object.defineProperty(window, "localStorage", { get: refuse });
    Object.defineProperty(window, "sessionStorage", { get: refuse });
  });
  await open(page, script.url);
  await button(page, "Dismiss").click();
  await messageBox(page).fill("Precious");
  await button(page, "Send").click();
  await expect(page.getByText("Let it store site data")).toBeVisible();
  await expect(page.getByText("The server cannot be reached")).toBeHidden();
  await expect(messageBox(page)).toHaveValue("Precious");
});

test("exports hold the thread, and the JSON also every version", async ({ page, script }) => {
  await page
    .locator("#picker")
    .setInputFiles({ name: "a_b.md", mimeType: "", buffer: Buffer.from("```\n") });
  await exchange(page, script, "What is ../this?", "Old.");
  await button(page, "Retry").click();
  const reply = await script.next();
  reply.send({ type: "thinking", text: "Hm.\nWell." });
  reply.finish("A **fence**.");
  await expect(answers(page)).toHaveText("A fence.");
  await ended(page);

  expect(await exported(page, "Markdown")).toEqual({
    name: "what-is-this.md",
    text: "# What is ../this?\n\n## You\n\nFile a\\_b.md:\n\n````\n```\n````\n\nWhat is ../this?\n\n## tiny\n\n> Hm.\n> Well.\n\nA **fence**.\n",
  });
  const { text } = await exported(page, "JSON");
  expect(JSON.parse(text)).toMatchObject({
    version: 1,
    messages: [
      { role: "user", content: "File a_b.md:\n```\n\n\nWhat is ../this?" },
      { role: "assistant", content: "A **fence**.", reasoning_content: "Hm.\nWell." },
    ],
    tree: [{ text: "What is ../this?" }, { text: "Old." }, { text: "A **fence**." }],
  });
});

test("a deletion asks first, and stops the reply", async ({ page, script }) => {
  await send(page, "Doomed");
  const reply = await script.next();
  for (const choice of ["Cancel", "Delete"]) {
    await expect(page.getByRole("link", { name: "Doomed" })).toBeVisible();
    await button(page, "Export or delete").click();
    await button(page, "Delete conversation").click();
    await button(page, choice).click();
  }
  await expect.poll(() => reply.forgotten).toBe(true);
  await page.reload();
  await expect(page.getByText("What would you like to ask?")).toBeVisible();
  await expect(page.getByRole("link", { name: "Doomed" })).toBeHidden();
});

test("two tabs share a conversation and its reply, and lose nothing", async ({
  page,
  context,
  script,
  expectErrors,
}) => {
  expectErrors(/status of 404/);
  await exchange(page, script, "One?", "First.");
  const other = await context.newPage();
  await open(other, script.url);
  await send(other, "Two?");
  const reply = await script.next();
  reply.send({ type: "text", text: "Sec" });
  await expect(answers(page)).toHaveText(["First.", "Sec"]);

  await messageBox(page).fill("Three?");
  await messageBox(page).press("Enter");
  await expect(page.getByText("still being written")).toBeVisible();
  await expect(messageBox(other)).toHaveValue("Three?");
  reply.finish("ond.");
  await ended(page);
  await exchange(page, script, "Three?", "Third.");
  for (const tab of [page, other]) {
    await expect(answers(tab)).toHaveText(["First.", "Second.", "Third."]);
    await expect(tab.locator(".reply .note:visible")).toHaveCount(0);
  }
  expect(script.replies.size).toBe(3);
});

test("settings reach the request, and an empty or invalid one does not", async ({
  page,
  script,
}) => {
  script.info = { efforts: ["low", "high"], sampling: { top_p: 0.95 } };
  await open(page, script.url);
  await button(page, "Settings").click();
  await expect(page.getByLabel("Top-p")).toHaveAttribute("placeholder", "0.95");
  await page.getByLabel("Temperature").fill("0");
  await page.getByLabel("Top-k").fill("40");
  await page.getByLabel("Thinking").selectOption("high");
  await page.getByLabel("Min-p").fill("7");
  await button(page, "Done").click();
  await expect(page.getByLabel("Min-p")).toBeFocused();
  await page.reload();
  const { body } = await exchange(page, script, "Hi", "Hello.");
  const messages = [{ role: "user", content: "Hi" }];
  expect(body).toEqual({
    model: "tiny",
    messages,
    temperature: 0,
    top_k: 40,
    reasoning_effort: "high",
  });
});

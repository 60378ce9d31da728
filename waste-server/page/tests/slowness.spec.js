// Replies that take minutes: their progress, leaving and returning, and what can go wrong meanwhile.

import { answers, button, ended, expect, inThread, open, send, test } from "./support/fixtures.js";

test.beforeEach(({ page, script }) => open(page, script.url));

test("the queue, prefill and folded thoughts are shown as they come", async ({ page, script }) => {
  await send(page, "Hi");
  const reply = await script.next();
  reply.send({ type: "queued", ahead: 2 });
  await expect(page.getByText("Waiting behind 2 requests")).toBeVisible();
  reply.send({ type: "prefill", done: 512, total: 2048, cached: 128, seconds_left: 4829 });
  await expect(
    page.getByText("512 of 2,048 tokens, 128 from the cache, about 1 h 20 min left"),
  ).toBeVisible();
  await expect(page.getByRole("progressbar")).toHaveJSProperty("position", 0.25);
  reply.send({ type: "thinking", text: "Let me see." });
  await expect(page.getByText("Thoughts")).toBeVisible();
  await expect(page.getByText("Let me see.")).toBeHidden();
  await page.getByText("Thoughts").click();
  reply.finish("Hello.");
  await expect(page.getByText("12 tokens · 3.5 tokens/s")).toBeVisible();
  await expect(page.getByText("Let me see.")).toBeVisible();
  await expect(page.getByRole("status")).toHaveText("The reply is complete.");
});

test("a reply goes on through a broken connection and a closed tab, once", async ({
  page,
  context,
  script,
  expectErrors,
}) => {
  expectErrors(/status of 502|ERR_INCOMPLETE/);
  script.losesAnswer = true;
  await send(page, "Count");
  const reply = await script.next();
  reply.send({ type: "text", text: "One, " });
  await expect(answers(page)).toHaveText("One,");
  for (const follower of reply.followers) follower.destroy();
  reply.send({ type: "text", text: "two, " });
  await expect(answers(page)).toHaveText("One, two,");
  await page.close();
  reply.finish("three.");
  expect(reply.forgotten).toBe(false);

  const later = await context.newPage();
  await open(later, script.url);
  await expect(answers(later)).toHaveText("One, two, three.");
  await expect.poll(() => reply.forgotten).toBe(true);
  expect(script.replies.size).toBe(1);
});

test("more replies than a browser has connections all run and are stored", async ({
  page,
  script,
}) => {
  const replies = [];
  for (let count = 1; count <= 8; count++) {
    await send(page, `Question ${count}`);
    replies.push(await script.next());
    replies.at(-1)?.send({ type: "text", text: `Answer ${count}` });
    await page.getByRole("link", { name: "New conversation" }).click();
    await expect(page.getByText("What would you like to ask?")).toBeVisible();
  }
  await expect(page.getByRole("img", { name: "A reply is running" })).toHaveCount(8);
  for (const reply of replies) reply.finish(".");
  await expect(page.getByRole("img", { name: "A reply is running" })).toHaveCount(0);
  await page.getByRole("link", { name: "Question 3" }).click();
  await expect(answers(page)).toHaveText("Answer 3.");
});

test("a reply that fails keeps its text, and is continued from there", async ({ page, script }) => {
  await send(page, "Hi");
  const reply = await script.next();
  reply.send({ type: "text", text: "So far" });
  reply.send({ type: "error", status: 500, code: null, message: "cannot read <b>a bank</b>" });
  await expect(inThread(page, "Cannot read <b>a bank</b>. The server's log")).toBeVisible();
  await page.reload();
  await button(page, "Continue").click();
  const rest = await script.next();
  expect(rest.body.continue_final_message).toBe(true);
  expect(rest.body.messages.at(-1)).toEqual({ role: "assistant", content: "So far" });
  rest.finish(", so good.");
  await expect(answers(page)).toHaveText("So far, so good.");
});

test("a refused request says what to do, and leaves no empty version", async ({
  page,
  script,
  expectErrors,
}) => {
  expectErrors(/status of 429/);
  script.refusal = { status: 429, code: null, message: "the queue is full" };
  await send(page, "Hi");
  await expect(inThread(page, "The queue is full. Retry in a moment.")).toBeVisible();
  script.refusal = undefined;
  script.info = { max_body_bytes: 20 };
  await button(page, "Try again").click();
  await expect(inThread(page, "the server accepts 20 B. Edit a message")).toBeVisible();
  script.info = {};
  await button(page, "Try again").click();
  (await script.next()).finish("Hello.");
  await expect(answers(page)).toHaveText("Hello.");
  await ended(page);
  await expect(button(page, "Previous version")).toBeHidden();
});

test("the view follows new text until the user scrolls up", async ({ page, script }) => {
  await send(page, "Hi");
  const reply = await script.next();
  reply.send({ type: "text", text: `Top\n\n${"Line\n\n".repeat(60)}Middle\n\n` });
  await expect(page.getByText("Middle")).toBeInViewport();
  await page.getByText("Top", { exact: true }).scrollIntoViewIfNeeded();
  await expect(button(page, "Go to the latest message")).toBeVisible();
  await page.getByText("Top", { exact: true }).selectText();
  reply.finish("Bottom");
  await ended(page);
  await expect(page.getByText("Top", { exact: true })).toBeInViewport();
  expect(await page.evaluate(() => getSelection()?.toString().trim())).toBe("Top");
  await button(page, "Go to the latest message").click();
  await expect(page.getByText("Bottom")).toBeInViewport();
});

test("a connection that falls silent is replaced", async ({ page, script }) => {
  await page.clock.install();
  await open(page, script.url);
  await send(page, "Count");
  const reply = await script.next();
  reply.send({ type: "text", text: "One, " });
  await expect(answers(page)).toHaveText("One,");
  reply.followers.clear();
  reply.finish("two.");
  await page.clock.fastForward(31_000);
  await expect(answers(page)).toHaveText("One, two.");
});

test("a stop that does not reach the server is sent again, also after a reload", async ({
  page,
  script,
  expectErrors,
}) => {
  expectErrors(/status of 502/);
  await send(page, "Count");
  const reply = await script.next();
  reply.send({ type: "text", text: "One" });
  await expect(answers(page)).toHaveText("One");
  script.losesStops = true;
  await button(page, "Stop").click();
  await expect(inThread(page, "You stopped this reply.")).toBeVisible();
  await page.reload();
  await expect(answers(page)).toHaveText("One");
  expect(reply.forgotten).toBe(false);
  script.losesStops = false;
  await expect.poll(() => reply.forgotten).toBe(true);
});

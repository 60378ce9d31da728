// A real model, if WASTE_PAGE_MODEL names a container of Granite 3.1 1B.

import { answers, button, ended, expect, inThread, open, send, test } from "./support/fixtures.js";

const model = process.env.WASTE_PAGE_MODEL;
/**
 * This budget caches only some of the experts. So a limit on reads keeps each stage of a reply on
 * the screen for seconds, however fast the machine is.
 */
const FLAGS = ["--budget=520M", "--ctx=1024", "--chunk=64", "--temp=0", "--precision=fast"];

test.skip(!model, "WASTE_PAGE_MODEL is not set");

test("a long prompt shows its progress, and its file is understood", async ({ page, start }) => {
  await open(page, (await start([...FLAGS, "--read-limit=400M"], model)).url);
  const filler = "The weather was mild, and nothing happened in the village that day.\n".repeat(16);
  const buffer = Buffer.from(`\ufeff${filler}The mayor's cat is called Biscuit.`, "utf16le");
  await page.locator("#picker").setInputFiles({ name: "diary.txt", mimeType: "", buffer });
  await send(page, "What is the mayor's cat called? Answer in one word.");
  await page.getByText(/Reading the prompt: [1-9]\d* of \d+ tokens.*, about .* left/).waitFor();
  await ended(page);
  await expect(answers(page)).toContainText("Biscuit");
});

test("a reply goes on through a reload and a closed tab, and lights the map", async ({
  page,
  context,
  start,
}) => {
  const { url } = await start([...FLAGS, "--read-limit=800M"], model);
  await open(page, url);
  await button(page, "Engine").click();
  await send(page, "Count from 1 to 40, with commas between the numbers.");
  await page.getByRole("img", { name: /24 layers by 32 experts: .* [1-9]\d* in use/ }).waitFor();
  await page.getByText("1, 2").waitFor();
  await page.reload();
  await inThread(page, "Writing").waitFor();
  await page.close();
  const running = async () =>
    /^waste_replies_running (\d+)/m.exec(await (await fetch(`${url}metrics`)).text())?.[1];
  await expect.poll(running).toBe("0");

  const later = await context.newPage();
  await open(later, url);
  await ended(later);
  await expect(answers(later)).toContainText(
    Array.from({ length: 40 }, (_, at) => at + 1).join(", "),
  );
  await expect(
    later.getByRole("img", { name: /experts: [1-9]\d* on disk, [1-9]\d* cached/ }),
  ).toBeVisible();
});

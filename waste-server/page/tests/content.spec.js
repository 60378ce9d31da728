// A model's Markdown and the user's files, and that both stay text.

import { answers, button, exchange, expect, messageBox, open, test } from "./support/fixtures.js";

const PNG =
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

/** @type {(name: string, buffer: Buffer) => {name: string, mimeType: string, buffer: Buffer}} */
const file = (name, buffer) => ({ name, mimeType: "application/octet-stream", buffer });

test.beforeEach(({ page, script }) => open(page, script.url));

test("Markdown is shown, and code is copied exactly", async ({ page, script }) => {
  const code = 'if a < b && c:\n\tprint("&amp; <i>")';
  const markdown = `# Title\n\n3. **bold** \`a<b\`\n4. [x] done\n\n| A | B |\n|-|-:|\n| 1 | 2 |\n\n\`\`\`python\n${code}\n\`\`\``;
  await exchange(page, script, "Show", markdown);
  await expect(answers(page).getByRole("heading")).toHaveText("Title");
  await expect(answers(page).getByRole("listitem")).toHaveText(["bold a<b", "☑ done"]);
  await expect(answers(page).getByRole("list")).toHaveAttribute("start", "3");
  await expect(answers(page).getByRole("cell", { name: "2" })).toHaveAttribute("align", "right");
  for (const [name, text] of Object.entries({ "Copy code": code, "Copy reply": markdown })) {
    await button(page, name).click();
    await expect(button(page, name).locator("use")).toHaveAttribute("href", "#icon-check");
    await messageBox(page).clear();
    await messageBox(page).press("ControlOrMeta+v");
    await expect(messageBox(page)).toHaveValue(text);
  }
});

test("HTML stays text, no image is loaded, and only web and mail links are made", async ({
  page,
  script,
}) => {
  const html = [
    "<script>console.error('ran')</script>",
    "<img src=x onerror=console.error('ran')>",
    "Before <code><b>inside</b></code> and Vec<String> after",
    '<div style="color:red"><form id="thread"><input></form></div>',
    "<!-- comment --> <svg onload=console.error('ran')></svg>",
  ];
  const links = [
    "[script](javascript:console.error('ran')) [coded](&#106;avascript:void(0))",
    "[data](data:text/html,x) [relative](ui/info) [bare](//waste.test/) [hash](#new)",
    '![chart "a"](http://waste.test/chart.png) [site](https://waste.test/ "Your bank")',
    "[mail](mailto:a@waste.test)",
    '```"><img/src=x>\ncode\n```',
  ];
  await exchange(page, script, html.join(" "), [...html, ...links].join("\n\n"));
  for (const line of html) await expect(answers(page)).toContainText(line);
  await expect(page.locator(".bubble")).toHaveText(html.join(" "));
  await expect(page.locator("#thread").locator("script, img, b, form, input, [style]")).toHaveCount(
    0,
  );
  const made = answers(page).locator("a");
  await expect(made).toHaveText(['Image: chart "a"', "site", "mail"]);
  await expect(made.nth(1)).toHaveAttribute("title", "https://waste.test/");
  await expect(made.nth(1)).toHaveAttribute("rel", "noopener noreferrer");

  await exchange(page, script, "Deep", `${">".repeat(20_000)} bottom`);
  await expect(answers(page).last()).toContainText("bottom");
});

test("text files are read as people save them, and others are refused by name", async ({
  page,
  script,
}) => {
  script.info = { max_body_bytes: 2000 };
  await open(page, script.url);
  const utf16 = () => Buffer.from("\ufeffé😀\r\nb", "utf16le");
  const good = [
    file("plain.txt", Buffer.from("é😀\nb")),
    file("<b>bom.txt", Buffer.from("\ufeffé😀\r\nb")),
    file("le.txt", utf16()),
    file("be.txt", utf16().swap16()),
  ];
  const bad = new Map([
    [file("program", Buffer.from([0x7f, 69, 76, 70, 0, 0])), "it is not text"],
    [file("latin.txt", Buffer.from("café", "latin1")), "it is not text"],
    [file("unmarked.txt", Buffer.from("abc", "utf16le")), "it is not text"],
    [file("paper.pdf", Buffer.from("%PDF-1.4")), "it is a PDF"],
    [file("empty.txt", Buffer.from("")), "it is empty"],
    [file("huge.txt", Buffer.alloc(2001, "a")), "it is too large"],
    [file("photo.png", Buffer.from(PNG, "base64")), "this server takes no images"],
  ]);
  await page.locator("#picker").setInputFiles([...good, ...bad.keys()]);
  for (const [{ name }, reason] of bad) {
    await expect(page.getByRole("alert")).toContainText(`“${name}” was not attached: ${reason}`);
  }
  await page.reload();
  await expect(page.locator("#attached bdi")).toHaveText(good.map(({ name }) => name));
  const { body } = await exchange(page, script, "Compare", "Same.");
  const content = [...good.map(({ name }) => `File ${name}:\né😀\nb`), "Compare"].join("\n\n");
  expect(body.messages).toEqual([{ role: "user", content }]);
  await expect(page.locator("#attached li")).toHaveCount(0);
});

test("images come by the button, by a paste and by a drop", async ({ page, script }) => {
  script.info = { images: true };
  await open(page, script.url);
  const [chooser] = await Promise.all([
    page.waitForEvent("filechooser"),
    button(page, "Attach files").click(),
  ]);
  await chooser.setFiles(file("chosen.png", Buffer.from(PNG, "base64")));
  await messageBox(page).evaluate((box, png) => {
    /** @type {(name: string) => DataTransfer} */
    const holding = (name) => {
      const data = new DataTransfer();
      data.items.add(new File([Uint8Array.from(atob(png), (c) => c.charCodeAt(0))], name));
      return data;
    };
    box.dispatchEvent(new ClipboardEvent("paste", { clipboardData: holding("pasted.png") }));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer: holding("dropped.png") }));
  }, PNG);
  await expect(page.locator("#attached bdi")).toHaveText([
    "chosen.png",
    "pasted.png",
    "dropped.png",
  ]);
  await button(page, "Remove pasted.png").click();
  await expect(page.locator("#attached bdi")).toHaveCount(2);
  const { body } = await exchange(page, script, "Look", "Green.");
  const image = { type: "image_url", image_url: { url: `data:image/png;base64,${PNG}` } };
  expect(body.messages).toEqual([
    { role: "user", content: [image, image, { type: "text", text: "Look" }] },
  ]);
  await expect(page.locator(".question img").first()).toHaveJSProperty("naturalWidth", 1);
});

// Shows a model's Markdown. This is the only place where text becomes markup.

import DOMPurify from "../../vendor/dompurify.js";
import { Marked } from "../../vendor/marked.js";
import { element, setChildren } from "../dom.js";
import { copyButton } from "./copy.js";

/** @param {string} text */
function escape(text) {
  return text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

const marked = new Marked({
  breaks: true,
  // Raw HTML is never recognised, and so stays text.
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    // To load an image would tell its host of the conversation, so it becomes a link.
    image: ({ href, text }) => `<a href="${escape(href)}">Image: ${escape(text || href)}</a>`,
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    // In the page's outline, all of a reply's headings are one level below the message.
    heading({ tokens, depth }) {
      return `<h3 class="level-${depth}">${this.parser.parseInline(tokens)}</h3>`;
    },
  },
});

/** @param {string} html */
function sanitise(html) {
  return DOMPurify.sanitize(html, {
    ALLOWED_TAGS: [
      ...["p", "br", "hr", "h3", "blockquote", "pre", "code", "em", "strong", "del", "a"],
      ...["ul", "ol", "li", "table", "thead", "tbody", "tr", "th", "td"],
    ],
    ALLOWED_ATTR: ["href", "class", "start", "align"],
    ADD_URI_SAFE_ATTR: ["start", "align"],
    ALLOWED_URI_REGEXP: /^(?:https?:\/\/|mailto:)/i,
    ALLOW_ARIA_ATTR: false,
    ALLOW_DATA_ATTR: false,
    RETURN_DOM_FRAGMENT: true,
  });
}

/** @param {string} html One block, as marked has written it. */
function toElement(html) {
  const block = element("div", {}, sanitise(html) ?? "");
  for (const link of block.querySelectorAll("a")) {
    if (!link.hasAttribute("href")) link.replaceWith(...link.childNodes);
    else Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const table of block.querySelectorAll("table")) table.tabIndex = 0;
  for (const pre of block.querySelectorAll("pre")) {
    const language = pre.querySelector("code")?.className.replace(/^language-/, "") ?? "";
    const copy = copyButton("Copy code", () => pre.textContent.replace(/\n$/, ""));
    const bar = element("div", { className: "bar" }, element("span", {}, language), copy);
    const frame = element("div", { className: "code" }, bar);
    pre.tabIndex = 0;
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return block;
}

/** @param {string} text */
function toBlocks(text) {
  try {
    return marked
      .lexer(text)
      .map((token) => marked.parser([token]))
      .filter(Boolean);
  } catch {
    // Very deep nesting overflows the parser's stack.
    return [`<p class="plain">${escape(text)}</p>`];
  }
}

/** Markdown that grows. A block that has not changed keeps its elements, and so its selection. */
export class MarkdownView {
  root = element("div", { className: "markdown" });
  #text = "";
  /** @type {{html: string, node: HTMLElement}[]} */
  #blocks = [];

  /** @param {string} text */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#blocks = toBlocks(text).map((html, index) => {
      const old = this.#blocks[index];
      if (old?.html === html) return old;
      const node = toElement(html);
      node.dir = "auto";
      return { html, node: old && growCode(old.node, node) ? old.node : node };
    });
    setChildren(
      this.root,
      this.#blocks.map(({ node }) => node),
    );
  }
}

/**
 * Adds the new lines to a block of code in place, so that it can be scrolled and copied meanwhile.
 * @param {HTMLElement} old
 * @param {HTMLElement} grown
 * @returns {boolean} False if the two are not such blocks.
 */
function growCode(old, grown) {
  const [from, to] = [grown, old].map((block) => block.querySelector(":scope > .code code"));
  if (!from || !to || from.className !== to.className) return false;
  to.textContent = from.textContent;
  return true;
}

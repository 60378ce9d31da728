// Shows one of the user's messages, and edits it.

import { edit } from "../conversations.js";
import { button, element, iconButton } from "../dom.js";
import { loadDraft, saveDraft } from "../drafts.js";
import { loadSettings } from "../settings.js";
import { focusComposer, sayBusy } from "./composer.js";
import { copyButton } from "./copy.js";
import { attachmentItem } from "./files.js";
import { fitHeight, isComposing, isSendKey } from "./textarea.js";
import { VersionsView } from "./versions.js";

/** @import { Question } from "../messages.js" */
/** @import { Place } from "./thread.js" */

export class QuestionView {
  root = element("article", { className: "question" });
  #question;
  #busy = false;
  #versions = new VersionsView();
  #edit = iconButton("edit", "Edit", () => {
    this.#openEditor().focus();
  });

  /** @param {Question} question */
  constructor(question) {
    this.#question = question;
    if (loadDraft(question.id) === null) this.#showText();
    else this.#openEditor();
  }

  /** @param {Place} place */
  show({ versions, busy }) {
    this.#versions.show(this.#question, versions);
    this.#busy = busy;
  }

  /** @param {Node[]} children */
  #fill(...children) {
    this.root.replaceChildren(element("h2", { className: "unseen" }, "You"), ...children);
  }

  #showText() {
    const { text, attachments } = this.#question;
    const copy = copyButton("Copy message", () => text);
    this.#fill(
      element("ul", { className: "attachments" }, ...attachments.map((a) => attachmentItem(a))),
      element("p", { className: "bubble", dir: "auto" }, text),
      element("div", { className: "actions" }, this.#versions.root, copy, this.#edit),
    );
  }

  #openEditor() {
    const { id, text } = this.#question;
    const kept = new Set(this.#question.attachments);
    const value = loadDraft(id) ?? text;
    const field = element("textarea", { value, ariaLabel: "Edited message", dir: "auto" });
    const files = [...kept].map((attachment) => {
      const item = attachmentItem(attachment, () => {
        kept.delete(attachment);
        item.remove();
        field.focus();
      });
      return item;
    });
    const close = () => {
      saveDraft(id, null);
      this.#showText();
      this.#edit.focus();
    };
    const send = button("Send edit", async () => {
      if (this.#busy) sayBusy();
      if (this.#busy || (field.value.trim() === "" && kept.size === 0)) return;
      send.disabled = true;
      const content = { text: field.value, attachments: [...kept] };
      await edit(this.#question, content, loadSettings()).finally(() => (send.disabled = false));
      close();
      focusComposer();
    });
    send.className = "primary";
    field.oninput = () => {
      saveDraft(id, field.value);
      fitHeight(field);
    };
    field.onkeydown = (event) => {
      // Escape closes only an editor in which it loses nothing.
      if (event.key === "Escape" && !isComposing(event) && field.value === text) close();
      if (!isSendKey(event)) return;
      event.preventDefault();
      send.click();
    };
    const hint = element("p", { className: "small" }, "The old version and its replies are kept.");
    const buttons = element("div", { className: "buttons" }, hint, button("Cancel", close), send);
    const list = element("ul", { className: "attachments" }, ...files);
    this.#fill(element("div", { className: "editor" }, list, field, buttons));
    requestAnimationFrame(() => {
      fitHeight(field);
    });
    return field;
  }
}

// Steps between the versions of a message.

import { showVersion } from "../conversations.js";
import { element, iconButton, setText } from "../dom.js";

/** @import { Message } from "../messages.js" */

/**
 * The version that was just chosen, whose control takes over the focus.
 * @type {{id: string, step: number} | undefined}
 */
let chosen;

export class VersionsView {
  #previous = iconButton("left", "Previous version", () => this.#step(-1));
  #next = iconButton("right", "Next version", () => this.#step(1));
  #label = element("span", { className: "small" });
  root = element("div", { className: "versions" }, this.#previous, this.#label, this.#next);
  /** @type {Message[]} */
  #versions = [];
  #index = 0;

  /**
   * @param {Message} message
   * @param {Message[]} versions
   */
  show(message, versions) {
    this.#versions = versions;
    this.#index = versions.findIndex(({ id }) => id === message.id);
    this.root.hidden = versions.length < 2;
    // A button that is truly disabled would drop the focus.
    this.#previous.ariaDisabled = String(this.#index === 0);
    this.#next.ariaDisabled = String(this.#index === versions.length - 1);
    setText(this.#label, `${this.#index + 1} of ${versions.length}`);
    if (chosen?.id === message.id) {
      const button = chosen.step < 0 ? this.#previous : this.#next;
      chosen = undefined;
      queueMicrotask(() => {
        button.focus();
      });
    }
  }

  /** @param {number} step */
  async #step(step) {
    const version = this.#versions[this.#index + step];
    if (!version) return;
    chosen = { id: version.id, step };
    await showVersion(version);
  }
}

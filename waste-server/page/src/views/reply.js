// Shows one of the model's replies: its thoughts, its text, its progress and how it has ended.

import { explainEnding, explainPhase } from "../advice.js";
import { askAgain, furthest } from "../conversations.js";
import { button, element, icon, iconButton, setText } from "../dom.js";
import { formatRate, plural } from "../format.js";
import { isEmpty } from "../messages.js";
import { followerOf } from "../replies.js";
import { server } from "../server.js";
import { loadSettings } from "../settings.js";
import { focusComposer } from "./composer.js";
import { copyButton } from "./copy.js";
import { MarkdownView } from "./markdown.js";
import { announce } from "./notice.js";
import { VersionsView } from "./versions.js";

/** @import { Reply } from "../messages.js" */
/** @import { Place } from "./thread.js" */

export class ReplyView {
  root = element("article", { className: "reply" });
  #reply;
  #output;

  #thoughts = new MarkdownView();
  #fold = element("details", {}, element("summary", {}, icon("right"), "Thoughts"));
  #text = new MarkdownView();
  #phase = element("p", { className: "small" });
  #bar = element("progress", { ariaLabel: "Prompt read" });
  #progress = element("div", { className: "progress" }, this.#phase, this.#bar);
  #ending = element("p");
  #continue = button("Continue", () => this.#askAgain("continue"));
  #tryAgain = button("Try again", () => this.#askAgain("retry"));
  #note = element("div", { className: "note" }, this.#ending, this.#continue, this.#tryAgain);
  #versions = new VersionsView();
  #copy = copyButton("Copy reply", () => this.#output.text);
  #retry = iconButton("retry", "Retry", () => this.#askAgain("retry"));
  #figures = element("span", { className: "small figures" });

  /** @param {Reply} reply */
  constructor(reply) {
    this.#reply = reply;
    this.#output = { text: reply.text, thinking: reply.thinking };
    this.#fold.append(this.#thoughts.root);
    this.#fold.ontoggle = () => {
      this.showProgress();
    };
    const actions = [this.#versions.root, this.#copy, this.#retry, this.#figures];
    this.root.append(
      element("h2", { className: "unseen" }, "Model"),
      ...[this.#fold, this.#text.root, this.#progress, this.#note],
      element("div", { className: "actions" }, ...actions),
    );
  }

  /**
   * @param {Place} place
   * @param {Reply} reply
   */
  show({ versions, busy, last }, reply) {
    const ended = reply.state === "ended";
    const ending = ended ? explainEnding(reply) : undefined;
    if (ended && this.#reply.state !== "ended") announce(ending?.text ?? "The reply is complete.");
    this.#reply = reply;
    this.root.ariaBusy = String(!ended);
    this.#versions.show(reply, versions);
    this.#retry.hidden = busy;

    this.#note.hidden = !ending;
    this.#note.classList.toggle("failure", Boolean(reply.failure));
    setText(this.#ending, ending?.text ?? "");
    this.#continue.hidden = !last || !ending?.canContinue;
    this.#tryAgain.hidden =
      !last || !ending || ending.canContinue || reply.end?.reason === "context";

    // The server counts only the last part of a reply that was continued.
    const tokens = isEmpty(reply.attempt.prefix) && reply.end?.reply_tokens;
    const rate = reply.end?.tokens_per_second;
    const figures = [tokens && plural(tokens, "token"), rate && `${formatRate(rate)} tokens/s`];
    setText(this.#figures, figures.filter(Boolean).join(" · "));
    this.showProgress();
  }

  /** Shows what has come from the server since the reply was stored. */
  showProgress() {
    const ended = this.#reply.state === "ended";
    const follower = ended ? undefined : followerOf(this.#reply);
    this.#output = ended ? this.#reply : furthest(this.#reply, follower?.output ?? this.#output);
    const { text, thinking } = this.#output;
    this.#fold.hidden = thinking.trim() === "";
    if (this.#fold.open) this.#thoughts.show(thinking);
    this.#text.show(text);
    this.#copy.hidden = text === "";

    const phase = follower?.phase ?? { type: "starting" };
    const unreachable = server.connection === "offline" || server.connection === "locked";
    const away = unreachable && phase.type !== "unstored";
    this.#progress.hidden = ended;
    setText(this.#phase, away ? "Waiting for the server" : explainPhase(phase));
    this.#bar.hidden = away || phase.type !== "prefill";
    if (phase.type === "prefill") Object.assign(this.#bar, { max: phase.total, value: phase.done });
  }

  /** @param {"retry" | "continue"} how */
  async #askAgain(how) {
    focusComposer();
    await askAgain(this.#reply.id, how, loadSettings());
  }
}

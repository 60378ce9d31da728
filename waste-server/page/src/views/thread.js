// Shows the messages of the open conversation, and keeps the latest in view.

import { byId, setChildren } from "../dom.js";
import { childrenOf, isUnfinished } from "../messages.js";
import { onProgress } from "../replies.js";
import { QuestionView } from "./question.js";
import { ReplyView } from "./reply.js";

/** @import { Message } from "../messages.js" */

/**
 * Where a message stands in its conversation.
 * @typedef {object} Place
 * @property {Message[]} versions
 * @property {boolean} last
 * @property {boolean} busy Whether the thread's last reply is still running.
 */

/** Within this many pixels of the end, the thread follows new text. */
const NEAR_END = 24;
/** The time left counts down between the server's events. */
const TICK_MS = 1000;
/** The browser may share its cores with the model, so new text gets only this share of one. */
const [PAINT_MS, PAINT_SHARE] = [40, 0.1];

const scroller = byId("scroller", HTMLElement);
const list = byId("thread", HTMLElement);
const latest = byId("latest", HTMLElement);

/** @type {Map<string, QuestionView | ReplyView>} */
let views = new Map();
/** @type {ReplyView | undefined} */
let running;
let following = true;
let [paint, ticker, pause] = [0, 0, PAINT_MS];

function scrollToEnd() {
  following = latest.hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
}

function showProgress() {
  // The whole thread is shown anew when the tab comes back.
  if (document.hidden) return;
  paint ||= window.setTimeout(() => {
    const start = performance.now();
    running?.showProgress();
    pause = Math.max(PAINT_MS, (performance.now() - start) / PAINT_SHARE);
    paint = 0;
  }, pause);
}

export function setUpThread() {
  let lastTop = 0;
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight <= NEAR_END) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
    latest.hidden = following;
  };
  const sizes = new ResizeObserver(() => {
    if (following) scrollToEnd();
  });
  sizes.observe(list);
  sizes.observe(scroller);
  // Thoughts that the user unfolds are read from their start.
  list.addEventListener("click", ({ target }) => {
    if (!running && target instanceof Element && target.closest("summary")) following = false;
  });
  latest.onclick = () => {
    scrollToEnd();
    scroller.focus();
  };
  onProgress(showProgress);
}

/**
 * @param {Message[]} thread
 * @param {Message[]} messages All messages of the conversation.
 */
export function showThread(thread, messages) {
  const last = thread.at(-1);
  const busy = isUnfinished(last);
  const old = views;
  views = new Map();
  for (const message of thread) {
    const place = { versions: childrenOf(messages, message.parent), last: message === last, busy };
    const view =
      old.get(message.id) ??
      (message.role === "user" ? new QuestionView(message) : new ReplyView(message));
    if (view instanceof QuestionView) view.show(place);
    else if (message.role === "assistant") view.show(place, message);
    views.set(message.id, view);
  }
  setChildren(
    list,
    Array.from(views.values(), ({ root }) => root),
  );
  byId("welcome", HTMLElement).hidden = thread.length > 0;

  const view = busy ? views.get(last.id) : undefined;
  running = view instanceof ReplyView ? view : undefined;
  clearInterval(ticker);
  if (running) ticker = window.setInterval(showProgress, TICK_MS);
  if ((busy && !old.has(last.id)) || thread[0]?.conversation !== list.dataset.conversation) {
    scrollToEnd();
  }
  list.dataset.conversation = thread[0]?.conversation ?? "";
}

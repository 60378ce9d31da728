// Tells the user of failures, and a screen reader of changes.

import { sentence } from "../advice.js";
import { byId } from "../dom.js";

const notice = byId("notice", HTMLElement);

/** @param {string} text */
export function showNotice(text) {
  notice.hidden = false;
  byId("notice-text", HTMLElement).textContent = text;
}

export function hideNotice() {
  notice.hidden = true;
}

/** @param {string} text Read out by a screen reader, and not shown. */
export function announce(text) {
  byId("announcer", HTMLElement).replaceChildren(text);
}

/** @param {unknown} error */
function showFailure(error) {
  const name = error instanceof Error ? error.name : "";
  if (name === "QuotaExceededError") {
    showNotice("This browser's storage is full. Export and delete a conversation, then try again.");
  } else if (name === "SecurityError" || name === "UnknownError") {
    showNotice("The page cannot keep conversations. Let it store site data, and reload it.");
  } else {
    const cause = sentence(error instanceof Error ? error.message : String(error));
    showNotice(`${cause} Try again, or reload the page.`);
  }
}

/** Shows every error that nothing else handles. */
export function setUpNotice() {
  byId("notice-close", HTMLElement).onclick = () => {
    hideNotice();
    byId("message", HTMLElement).focus();
  };
  addEventListener("unhandledrejection", (event) => {
    showFailure(event.reason);
  });
  addEventListener("error", (event) => {
    if (event.error) showFailure(event.error);
  });
}

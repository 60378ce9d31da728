// A button that copies text.

import { element, icon, iconButton } from "../dom.js";
import { announce, showNotice } from "./notice.js";

/**
 * Copies without `navigator.clipboard`, which plain HTTP has only on localhost.
 * @param {string} text
 */
function copyBySelection(text) {
  const focused = document.activeElement;
  const field = element("textarea", { className: "unseen", value: text, readOnly: true });
  document.body.append(field);
  field.select();
  // eslint-disable-next-line @typescript-eslint/no-deprecated -- Nothing else works there.
  const copied = document.execCommand("copy");
  field.remove();
  if (focused instanceof HTMLElement) focused.focus();
  return copied;
}

/** @param {string} text */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyBySelection(text);
  }
}

/**
 * @param {string} label
 * @param {() => string} text
 */
export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(text()))) {
      showNotice("The browser does not let this page copy. Select the text and copy it yourself.");
      return;
    }
    announce("Copied.");
    button.replaceChildren(icon("check"));
    setTimeout(() => {
      button.replaceChildren(icon("copy"));
    }, 1500);
  });
  return button;
}

// What the message box and the editor of a question have in common.

/** @param {HTMLTextAreaElement} field Made as high as its text, up to its style's limit. */
export function fitHeight(field) {
  field.style.height = "auto";
  if (field.value && field.scrollHeight > 0) field.style.height = `${field.scrollHeight}px`;
}

/**
 * Whether a key belongs to an input method, as the Enter that picks a Japanese word does.
 * @param {KeyboardEvent} event
 */
export function isComposing(event) {
  // eslint-disable-next-line @typescript-eslint/no-deprecated -- Safari tells only by this code.
  return event.isComposing || event.keyCode === 229;
}

/** @param {KeyboardEvent} event */
export function isSendKey(event) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return false;
  // A phone's keyboard has no Shift+Enter, so there Enter starts a line.
  return event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches;
}

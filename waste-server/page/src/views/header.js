// The open conversation's title, and its menu for export and deletion.

import { NEW, deleteConversation, loadConversation } from "../conversations.js";
import { byId, setText } from "../dom.js";
import { saveDraft } from "../drafts.js";
import { exportJson, exportMarkdown } from "../export.js";
import { forgetReply } from "../forgetting.js";
import { isUnfinished } from "../messages.js";
import { currentId, navigate } from "../route.js";
import { focusComposer } from "./composer.js";
import { announce } from "./notice.js";

/** @import { Conversation, Message } from "../messages.js" */

const menu = byId("menu", HTMLElement);

/** @param {(conversation: Conversation, messages: Message[]) => void} save */
async function exportAs(save) {
  menu.hidePopover();
  const { conversation, messages } = await loadConversation(currentId());
  if (conversation) save(conversation, messages);
}

/** @param {string} id */
async function remove(id) {
  const messages = await deleteConversation(id);
  for (const { attempt } of messages.filter(isUnfinished)) void forgetReply(attempt.id);
  for (const draft of [id, ...messages.map((message) => message.id)]) saveDraft(draft, null);
  navigate(NEW);
  focusComposer();
  announce("Deleted.");
}

export function setUpHeader() {
  byId("export-markdown", HTMLElement).onclick = () => exportAs(exportMarkdown);
  byId("export-json", HTMLElement).onclick = () => exportAs(exportJson);
  byId("delete", HTMLElement).onclick = () => {
    const id = currentId();
    menu.hidePopover();
    byId("delete-confirm", HTMLElement).onclick = () => remove(id);
    byId("confirm", HTMLDialogElement).showModal();
  };
}

/**
 * @param {Conversation | undefined} conversation
 * @param {boolean} busy
 */
export function showHeader(conversation, busy) {
  setText(byId("title", HTMLElement), conversation?.title ?? "New conversation");
  document.title = conversation ? `${busy ? "● " : ""}${conversation.title} – WASTE` : "WASTE";
  byId("menu-open", HTMLButtonElement).disabled = !conversation;
}

// The box in which the user writes a message, attaches files, sends it and stops a reply.

import { sentence } from "../advice.js";
import { readAttachment } from "../attachments.js";
import { ask, changeAttachments } from "../conversations.js";
import { byId } from "../dom.js";
import { loadDraft, onDraftChanged, saveDraft } from "../drafts.js";
import { followerOf } from "../replies.js";
import { currentId, navigate } from "../route.js";
import { server } from "../server.js";
import { loadSettings } from "../settings.js";
import { attachmentItem } from "./files.js";
import { announce, hideNotice, showNotice } from "./notice.js";
import { fitHeight, isSendKey } from "./textarea.js";

/** @import { Attachment } from "../attachments.js" */
/** @import { Reply } from "../messages.js" */

const form = byId("composer", HTMLFormElement);
const field = byId("message", HTMLTextAreaElement);
const picker = byId("picker", HTMLInputElement);
const list = byId("attached", HTMLElement);
const stop = byId("stop", HTMLButtonElement);

/** The conversation whose draft is in the box. */
let draftId = "";
/** Files are read and messages sent in the order in which the user has asked for it. */
let work = Promise.resolve();
let sending = false;

/** @param {() => Promise<void>} task */
function enqueue(task) {
  work = work.then(task).catch(reportError);
}

/** Gives the box the focus, unless that would open a phone's keyboard. */
export function focusComposer() {
  if (!matchMedia("(pointer: coarse)").matches) field.focus();
}

export function sayBusy() {
  showNotice("A reply is still being written. Wait for it or stop it, then send this.");
}

/** Puts the draft of the open conversation in the box. */
export function showDraft() {
  draftId = currentId();
  const text = loadDraft(draftId) ?? "";
  if (field.value !== text) field.value = text;
  fitHeight(field);
}

/**
 * @param {string} id
 * @param {string} text
 */
async function send(id, text) {
  const sent = await ask(id, text, loadSettings());
  if (sent === "busy") sayBusy();
  if (typeof sent === "string") return;
  // The draft goes only now that the message is stored. What was typed meanwhile stays.
  const typed = loadDraft(id) ?? "";
  saveDraft(id, null);
  saveDraft(sent.id, (typed.startsWith(text) ? typed.slice(text.length) : typed) || null);
  if (id === currentId()) navigate(sent.id);
  showDraft();
  announce("Sent.");
}

/** @param {FileList | null | undefined} chosen */
function attach(chosen) {
  const [id, files] = [draftId, [...(chosen ?? [])]];
  hideNotice();
  enqueue(async () => {
    const refusals = [];
    for (const file of files) {
      const read = await readAttachment(file, server.info).catch((/** @type {unknown} */ error) =>
        error instanceof Error ? error.message : String(error),
      );
      if (typeof read === "string")
        refusals.push(sentence(`“${file.name}” was not attached: ${read}`));
      else await changeAttachments(id, (attachments) => [...attachments, read]);
    }
    if (refusals.length > 0) showNotice(refusals.join("\n"));
    else announce("Attached.");
  });
}

function setUpFiles() {
  byId("attach", HTMLElement).onclick = () => {
    picker.click();
  };
  picker.onchange = () => {
    attach(picker.files);
    picker.value = "";
    focusComposer();
  };
  field.onpaste = (event) => {
    const data = event.clipboardData;
    // Office programs put a picture of the copied text beside it.
    const isText = data?.types.includes("text/html") && data.getData("text/plain").trim() !== "";
    if (!data?.files.length || isText) return;
    event.preventDefault();
    attach(data.files);
  };
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      form.classList.toggle("dropping", type === "dragover");
      if (type === "drop") attach(event.dataTransfer.files);
    });
  }
}

export function setUpComposer() {
  // Anything typed before now would have been replaced by the draft.
  field.readOnly = false;
  field.oninput = () => {
    saveDraft(draftId, field.value || null);
    fitHeight(field);
  };
  field.onkeydown = (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (sending) return;
    sending = true;
    hideNotice();
    focusComposer();
    const [id, text] = [draftId, field.value];
    enqueue(() => send(id, text).finally(() => (sending = false)));
  };
  byId("skip", HTMLElement).onclick = () => {
    field.focus();
  };
  addEventListener("resize", () => {
    fitHeight(field);
  });
  onDraftChanged((id) => {
    if (id === draftId) showDraft();
  });
  setUpFiles();
}

/**
 * @param {Attachment[]} attachments
 * @param {Reply | undefined} running
 */
export function showComposer(attachments, running) {
  if (!running && document.activeElement === stop) focusComposer();
  byId("send", HTMLElement).hidden = Boolean(running);
  stop.hidden = !running;
  stop.onclick = (event) => {
    // The second click of a double click on Send lands here.
    if (running && event.detail < 2) void followerOf(running)?.stop();
  };

  const ids = attachments.map(({ id }) => id).join();
  if (list.dataset.ids === ids) return;
  list.dataset.ids = ids;
  const items = attachments.map((attachment) =>
    attachmentItem(attachment, () => {
      focusComposer();
      return changeAttachments(draftId, (all) => all.filter(({ id }) => id !== attachment.id));
    }),
  );
  list.replaceChildren(...items);
}

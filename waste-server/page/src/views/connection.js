// Shows the server's model, says when the server is away, and asks for its API key.

import { byId, setText } from "../dom.js";
import { formatCount } from "../format.js";
import { forgetApiKey, setApiKey } from "../key.js";
import { onRemembered } from "../preferences.js";
import { connect, onServerChanged, server } from "../server.js";

const TROUBLES = {
  connecting: "",
  online: "",
  offline:
    "The server cannot be reached. Check that “waste serve” is running. The page keeps trying, and nothing here is lost.",
  locked: "This server needs its API key.",
};

const dialog = byId("key", HTMLDialogElement);
const field = byId("key-value", HTMLInputElement);
const error = byId("key-error", HTMLElement);
let lastConnection = server.connection;

function askForKey() {
  error.textContent = "";
  dialog.showModal();
}

function show() {
  const { info, connection } = server;
  byId("connection", HTMLElement).hidden = TROUBLES[connection] === "";
  setText(byId("connection-text", HTMLElement), TROUBLES[connection]);
  byId("connection-key", HTMLElement).hidden = connection !== "locked";
  if (connection === "locked" && lastConnection !== "locked") askForKey();
  if (connection === "online") dialog.close();
  lastConnection = connection;
  if (!info) return;
  setText(byId("model", HTMLElement), info.model);
  setText(
    byId("promise", HTMLElement),
    "A reply goes on if you reload or close this tab. Until you return, the server keeps " +
      `the last ${formatCount(info.kept_replies)}.`,
  );
}

async function tryKey() {
  // A key that is pasted may bring white space along, and no header can hold a control character.
  setApiKey(
    field.value.replace(/\p{Cc}/gu, "").trim(),
    byId("key-remember", HTMLInputElement).checked,
  );
  error.textContent = "";
  await connect();
  if (server.connection === "online") field.value = "";
  else if (server.connection === "offline") error.textContent = TROUBLES.offline;
  else {
    forgetApiKey();
    error.textContent = "The server has refused this key. Check it and try again.";
    field.select();
  }
}

export function setUpConnection() {
  onServerChanged(show);
  onRemembered((name) => {
    if (name === "key") void connect();
  });
  byId("connection-key", HTMLElement).onclick = askForKey;
  byId("key-cancel", HTMLElement).onclick = () => {
    dialog.close();
  };
  byId("key-form", HTMLElement).onsubmit = (event) => {
    event.preventDefault();
    void tryKey();
  };
}

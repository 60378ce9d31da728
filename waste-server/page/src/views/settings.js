// The dialog of settings. Each valid change is stored at once, so closing it loses nothing.

import { byId, element } from "../dom.js";
import { apiKey, forgetApiKey } from "../key.js";
import { onRemembered, recall, remember } from "../preferences.js";
import { connect, server } from "../server.js";
import { loadSettings, saveSettings } from "../settings.js";
import { showNotice } from "./notice.js";

const dialog = byId("settings", HTMLDialogElement);
const form = byId("settings-form", HTMLFormElement);
const system = byId("system", HTMLTextAreaElement);
const thinking = byId("thinking", HTMLSelectElement);
const theme = byId("theme", HTMLSelectElement);
/** Each of these is named after the field of a request that it sets. */
const numbers = [...form.querySelectorAll("input")];

function applyTheme() {
  document.documentElement.dataset.theme = theme.value = recall("theme") ?? "";
}

function fill() {
  const { info } = server;
  const settings = loadSettings();
  system.value = settings.system ?? "";
  system.placeholder = info?.system ?? "";
  /** @type {Record<string, number | null | undefined>} */
  const defaults = { ...info?.sampling, max_tokens: info?.max_tokens };
  for (const input of numbers) {
    const fallback = defaults[input.name];
    input.value = String(settings.sampling?.[input.name] ?? "");
    if (typeof fallback === "number") input.placeholder = String(fallback);
  }

  const choices = [
    ["", `Default (${info?.thinks_by_default ? "on" : "off"})`],
    ["off", "Off"],
    ["on", "On"],
    ...(info?.efforts ?? []).map((effort) => [effort, `On, ${effort} effort`]),
  ];
  thinking.replaceChildren(...choices.map(([value, text]) => element("option", { value, text })));
  thinking.value = settings.thinking ?? "";
  byId("thinking-field", HTMLElement).hidden = !info?.thinking;
  byId("key-forget", HTMLElement).hidden = !apiKey();
  byId("version", HTMLElement).textContent = `WASTE ${info?.version ?? ""}`.trim();
}

function save() {
  const set = numbers.filter((input) => input.value !== "" && input.validity.valid);
  const sampling = Object.fromEntries(set.map((input) => [input.name, input.valueAsNumber]));
  const text = system.value.trim() === "" ? "" : system.value;
  if (!saveSettings({ system: text, thinking: thinking.value, sampling })) {
    showNotice("The browser has no room for these settings. Shorten the system text.");
  }
  remember("theme", theme.value);
  applyTheme();
}

export function setUpSettings() {
  applyTheme();
  onRemembered((name) => {
    if (name === "theme") applyTheme();
    if (name === "settings") fill();
  });
  form.oninput = save;
  byId("settings-open", HTMLElement).onclick = () => {
    fill();
    dialog.showModal();
  };
  byId("settings-reset", HTMLElement).onclick = () => {
    for (const input of numbers) input.value = "";
    save();
  };
  byId("key-forget", HTMLElement).onclick = () => {
    forgetApiKey();
    dialog.close();
    return connect();
  };
}

// Transactions on the browser's IndexedDB, and word of their changes to every tab.

import { SCOPE } from "./preferences.js";

const VERSION = 1;
const STORES = ["conversations", "messages", "attachments"];

/**
 * @typedef {object} Stores
 * @property {IDBObjectStore} conversations
 * @property {IDBObjectStore} messages Indexed by `conversation`, and replies also by `state`.
 * @property {IDBObjectStore} attachments Files that are not sent yet, a list for each conversation.
 */

/** @type {Promise<IDBDatabase> | undefined} */
let opened;
const otherTabs = new BroadcastChannel(SCOPE);
/** @type {(() => void)[]} */
const listeners = [];

function notify() {
  for (const listener of listeners) listener();
}
otherTabs.onmessage = notify;

/** @param {() => void} listener Called after this tab or another has changed something. */
export function onStored(listener) {
  listeners.push(listener);
}

/**
 * @param {IDBRequest} request
 * @returns {Promise<unknown>}
 */
export function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => {
      resolve(request.result);
    };
    request.onerror = () => {
      reject(request.error ?? new Error("the browser's storage failed"));
    };
  });
}

async function open() {
  const request = indexedDB.open(SCOPE, VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("conversations", { keyPath: "id" });
    request.result.createObjectStore("attachments");
    const messages = request.result.createObjectStore("messages", { keyPath: "id" });
    messages.createIndex("conversation", "conversation");
    messages.createIndex("state", "state");
  };
  await result(request);
  const database = request.result;
  database.onclose = database.onversionchange = () => {
    database.close();
    opened = undefined;
  };
  return database;
}

/**
 * Runs `work` as one transaction, so it may await nothing but `result`.
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {IDBTransactionDurability} durability
 * @param {(stores: Stores) => Promise<T> | T} work
 */
async function transact(mode, durability, work) {
  const transaction = (await (opened ??= open())).transaction(STORES, mode, { durability });
  /** @type {Promise<Error | null>} */
  const ended = new Promise((resolve) => {
    transaction.oncomplete = () => {
      resolve(null);
    };
    transaction.onabort = () => {
      resolve(transaction.error ?? new Error("the browser's storage failed"));
    };
  });
  let value;
  try {
    value = await work({
      conversations: transaction.objectStore("conversations"),
      messages: transaction.objectStore("messages"),
      attachments: transaction.objectStore("attachments"),
    });
  } catch (error) {
    if (!transaction.error) transaction.abort();
    throw transaction.error ?? error;
  }
  const error = await ended;
  if (error) throw error;
  return value;
}

/**
 * @template T
 * @param {(stores: Stores) => Promise<T> | T} work
 */
export function read(work) {
  return transact("readonly", "default", work);
}

/**
 * Resolves once the change is on the disk, and tells every tab.
 * @template T
 * @param {(stores: Stores) => Promise<T> | T} work
 */
export async function write(work) {
  const value = await transact("readwrite", "strict", work);
  otherTabs.postMessage(null);
  notify();
  return value;
}

/**
 * For frequent changes that no tab needs to hear of.
 * @template T
 * @param {(stores: Stores) => Promise<T> | T} work
 */
export function writeQuietly(work) {
  return transact("readwrite", "relaxed", work);
}

// Conversations in IndexedDB, which has room for images. Turns are stored apart from the rest of a
// conversation (its header), so that typing a draft or streaming a reply writes little.

import { ROOT } from "./api.js";
import { titleOf } from "./conversation.js";

/** It is the database's version too, so the browser keeps this page out of a newer format. */
export const FORMAT_VERSION = 1;
export const STORE_NAME = `tokenline playground at ${ROOT.pathname}`;

export class ConflictError extends Error {}

let connection = null;

function connect() {
  const request = indexedDB.open(STORE_NAME, FORMAT_VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("headers", { keyPath: "id" });
    request.result.createObjectStore("turns"); // keyed by [conversation's id, turn's index]
  };
  return resultOf(request).then((database) => {
    database.onversionchange = database.onclose = () => {
      database.close(); // else a newer page in another tab would wait for this one
      connection = null;
    };
    return database;
  });
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Runs `work(headers, turns)` as one transaction, and resolves once that is stored. */
async function transact(mode, work) {
  const transaction = (await (connection ??= connect())).transaction(["headers", "turns"], mode);
  const stored = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const result = work(transaction.objectStore("headers"), transaction.objectStore("turns"));
  result.catch(() => transaction.error ?? transaction.abort());
  return (await Promise.all([result, stored]))[0];
}

const turnsFrom = (id, index) => IDBKeyRange.bound([id, index], [id, Infinity]);

export const readHeaders = () => transact("readonly", (headers) => resultOf(headers.getAll()));

/** Returns undefined if there is no such conversation. */
export function read(id) {
  return transact("readonly", async (headers, turns) => {
    const header = await resultOf(headers.get(id));
    return header && { ...header, turns: await resultOf(turns.getAll(turnsFrom(id, 0))) };
  });
}

/** Throws a ConflictError, and writes nothing, if another tab has saved it since it was read. */
export async function write(conversation, firstChangedTurn) {
  const { id, revision } = conversation;
  await transact("readwrite", async (headers, turns) => {
    const stored = await resultOf(headers.get(id));
    if (stored && stored.revision !== revision) throw new ConflictError();
    const { turns: allTurns, ...header } = conversation;
    headers.put({ ...header, title: titleOf(conversation), revision: revision + 1 });
    const first = stored ? Math.min(firstChangedTurn, allTurns.length) : 0;
    turns.delete(turnsFrom(id, first));
    allTurns.slice(first).forEach((turn, offset) => turns.put(turn, [id, first + offset]));
  });
  conversation.revision = revision + 1;
}

export function remove(id) {
  return transact("readwrite", async (headers, turns) => {
    headers.delete(id);
    turns.delete(turnsFrom(id, 0));
  });
}

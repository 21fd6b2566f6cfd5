// The conversations that this tab knows. It saves their changes, keeps in memory what cannot be
// saved, and follows what other tabs save.

import { endReply, isRunning, newId, titleOf } from "./conversation.js";
import * as store from "./store.js";

export class Library {
  /** Why the last save failed, or null. */
  error = null;

  #headers = [];
  #loaded = new Map(); // id -> conversation
  #unsaved = new Map(); // conversation -> the index of its first changed turn
  #queue = Promise.resolve();
  #numQueued = 0;
  #otherTabs = new BroadcastChannel(store.STORE_NAME);
  #listeners;

  /**
   * `onChange()`: the list or `error` may have changed. `onOutdated(conversation)`: another tab
   * changed or deleted it. `onCopied(conversation)`: both tabs changed it, so ours has a new id.
   */
  constructor(listeners) {
    this.#listeners = listeners;
    const refreshIfSeen = () => document.hidden || this.refresh();
    this.#otherTabs.onmessage = refreshIfSeen;
    document.addEventListener("visibilitychange", refreshIfSeen);
  }

  get isBusy() {
    return this.#numQueued > 0;
  }

  /** Each conversation's {id, title}, the latest first. */
  get entries() {
    const entries = new Map(this.#headers.map((header) => [header.id, header]));
    for (const conversation of this.#unsaved.keys()) {
      entries.set(conversation.id, { ...conversation, title: titleOf(conversation) });
    }
    return [...entries.values()].sort((a, b) => b.updated - a.updated);
  }

  /** Takes in a new conversation. It is stored at its first change. */
  add(conversation) {
    this.#loaded.set(conversation.id, conversation);
    return conversation;
  }

  /** Resolves to undefined if there is no such conversation. */
  async get(id) {
    if (!this.#loaded.has(id)) {
      await this.#inOrder(async () => {
        const conversation = await store.read(id);
        if (!conversation || this.#loaded.has(id)) return;
        const turn = conversation.turns.at(-1); // the page may have closed while it streamed
        for (const reply of turn?.replies ?? []) if (reply.isRunning) endReply(turn, reply);
        this.add(conversation);
      });
    }
    return this.#loaded.get(id);
  }

  /** Saves the header, and the turns from `firstChangedTurn` on. */
  save(conversation, firstChangedTurn = Infinity) {
    if (this.#loaded.get(conversation.id) !== conversation) return; // it has been deleted
    conversation.updated = Date.now();
    this.#markUnsaved(conversation, firstChangedTurn);
    this.#inOrder(() => this.#writeUnsaved());
  }

  remove(conversation) {
    this.#loaded.delete(conversation.id);
    return this.#inOrder(async () => {
      if (this.#loaded.has(conversation.id)) return; // it was undone in the meantime
      this.#unsaved.delete(conversation);
      await store.remove(conversation.id);
      await this.#afterWrite();
      await this.#writeUnsaved(); // there may be room now
    });
  }

  refresh() {
    return this.#inOrder(async () => {
      this.#headers = await store.readHeaders();
      const revisions = new Map(this.#headers.map(({ id, revision }) => [id, revision]));
      for (const [id, conversation] of this.#loaded) {
        const isInUse = this.#unsaved.has(conversation) || isRunning(conversation);
        if (isInUse || (revisions.get(id) ?? 0) === conversation.revision) continue;
        this.#loaded.delete(id);
        this.#listeners.onOutdated(conversation);
      }
    });
  }

  #markUnsaved(conversation, firstChangedTurn) {
    const before = this.#unsaved.get(conversation) ?? Infinity;
    this.#unsaved.set(conversation, Math.min(before, firstChangedTurn));
  }

  /** One conversation that does not fit must not keep the others from being saved. */
  async #writeUnsaved() {
    let failure = null;
    for (const conversation of [...this.#unsaved.keys()]) {
      const firstChangedTurn = this.#unsaved.get(conversation);
      this.#unsaved.delete(conversation);
      try {
        await this.#write(conversation, firstChangedTurn);
      } catch (error) {
        this.#markUnsaved(conversation, firstChangedTurn);
        failure = error;
      }
    }
    this.error = failure;
  }

  async #write(conversation, firstChangedTurn) {
    try {
      await store.write(conversation, firstChangedTurn);
    } catch (error) {
      if (!(error instanceof store.ConflictError)) throw error;
      this.#loaded.delete(conversation.id);
      const copy = { id: newId(), name: `${titleOf(conversation)} (copy)`, revision: 0 };
      this.add(Object.assign(conversation, copy));
      this.#listeners.onCopied(conversation);
      await store.write(conversation, 0);
    }
    await this.#afterWrite();
  }

  async #afterWrite() {
    this.#otherTabs.postMessage("saved");
    this.#headers = await store.readHeaders();
  }

  /** Runs `work` after all earlier work. It never rejects: a failure is left in `error`. */
  #inOrder(work) {
    this.#numQueued++;
    this.#listeners.onChange();
    this.#queue = this.#queue
      .then(work)
      .catch((error) => (this.error = error))
      .then(() => {
        this.#numQueued--;
        this.#listeners.onChange();
      });
    return this.#queue;
  }
}

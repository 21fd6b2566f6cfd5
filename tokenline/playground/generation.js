// Runs one reply's stream, and records in the reply what comes and when.

import { Stream } from "./stream.js";

export class Generation {
  /** "waiting" until the server accepts the request, then "writing" or "reconnecting". */
  phase = "waiting";
  #reply;
  #stream;

  /** `request` may be a promise. */
  constructor(reply, request) {
    this.#reply = reply;
    this.#stream = new Stream(request);
  }

  /** Resolves at the end, however it comes. A failure is left in the reply's `error`. */
  async run(onProgress) {
    const reply = this.#reply;
    const sentAt = performance.now();
    try {
      for await (const event of this.#stream.events()) {
        this.phase = event.type === "reconnecting" ? "reconnecting" : "writing";
        if (event.type === "start") reply.version = event.adapter_version ?? null;
        if (event.type === "delta") reply.deltas.push(event);
        if (event.token_ids?.length) {
          reply.lastTokenMs = performance.now() - sentAt;
          reply.firstTokenMs ??= reply.lastTokenMs;
        }
        onProgress();
      }
    } catch ({ code, message }) {
      reply.error = { code, message };
    }
  }

  stop() {
    this.#stream.stop();
  }
}

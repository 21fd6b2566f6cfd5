// One resumable native stream. Its events are checked by `seq` and `offset`, so a stream that ends
// without an exception is whole, unless it was stopped.

import { call, ServiceError } from "./api.js";

const RETRY_WAITS_MS = [0, 250, 500, 1000, 2000, 4000, 4000, 4000, 4000, 4000, 4000];
const SILENCE_MS = 25_000; // the server pings every 10 s

export class Stream {
  #request;
  #id = null;
  #seq = -1;
  #offset = 0;
  #isStopped = false;
  #connection = new AbortController();

  /** `request` may be a promise. */
  constructor(request) {
    this.#request = request;
  }

  /** Yields the server's events, and `{type: "reconnecting"}` before each new attempt. */
  async *events() {
    let isAccepted = false;
    let failures = 0;
    while (!this.#isStopped) {
      try {
        const response = await this.#connect();
        isAccepted = true;
        for await (const line of readLines(response.body, () => this.#connection.abort())) {
          failures = 0;
          const event = this.#check(line);
          yield event;
          if (event.type === "done") return;
        }
        throw new ServiceError({ code: "connection_lost" });
      } catch (error) {
        if (this.#isStopped) return;
        if (!isAccepted || !isPassing(error) || failures === RETRY_WAITS_MS.length) {
          this.stop();
          throw error;
        }
      }
      this.#connection = new AbortController();
      yield { type: "reconnecting" };
      await new Promise((resolve) => {
        setTimeout(resolve, RETRY_WAITS_MS[failures++]);
        this.#connection.signal.onabort = resolve;
      });
    }
  }

  /** Hanging up would leave a resumable stream running, so ask; it then ends in order. */
  stop() {
    this.#isStopped = true;
    const hangUp = () => this.#connection.abort();
    if (this.#id === null) return hangUp();
    call(`v1/stream/${this.#id}`, { method: "DELETE", keepalive: true }).catch(hangUp);
    setTimeout(hangUp, 2000); // in case the connection is dead
  }

  async #connect() {
    const { signal } = this.#connection;
    if (this.#id !== null) return call(`v1/stream/${this.#id}?after=${this.#seq}`, { signal });
    const body = JSON.stringify({ ...(await this.#request), resumable: true });
    return call("v1/stream", { method: "POST", body, signal });
  }

  #check(line) {
    let event;
    try {
      event = JSON.parse(line);
    } catch {
      throw broken("a line is not JSON");
    }
    if (event.type === "ping") return event;
    if (event.type === "error") throw new ServiceError(event.error);
    if (event.seq !== ++this.#seq) throw broken(`event ${this.#seq} was due, not ${event.seq}`);
    if (event.type === "start") this.#id = event.id;
    if (event.type === "delta") {
      if (event.offset !== this.#offset) {
        throw broken(`offset ${this.#offset} was due, not ${event.offset}`);
      }
      this.#offset += [...event.text].length; // code points, where `length` counts UTF-16 units
    }
    return event;
  }
}

const broken = (message) => new ServiceError({ code: "broken_stream", message });

const isPassing = (error) =>
  ["unreachable", "connection_lost"].includes(error.code) || [502, 503, 504].includes(error.status);

/** Whole lines only: it ends quietly at a cut, and drops the unfinished line. */
export async function* readLines(bytes, onSilence) {
  const reader = bytes.getReader();
  const decoder = new TextDecoder();
  let unfinished = "";
  while (true) {
    const timer = setTimeout(onSilence, SILENCE_MS);
    const { value } = await reader.read().catch(() => ({}));
    clearTimeout(timer);
    if (!value) return;
    const lines = decoder.decode(value, { stream: true }).split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines;
  }
}

// What the server offers: its model, adapters and their versions. It is read again and again, so a
// new adapter, or a server that has come up, shows without a reload.

import { call, ServiceError } from "./api.js";

const REFRESH_MS = 15_000;
const RETRY_MS = 2000;

export class Catalog {
  /** {name, contextLength, imageLimits, adapters}, or null until the server has answered. */
  model = null;
  /** Why the last reading failed, or null. */
  error = null;

  #onChange;
  #timer = null;
  #latest = null;

  constructor(onChange) {
    this.#onChange = onChange;
    addEventListener("focus", () => this.refresh());
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  async refresh() {
    clearTimeout(this.#timer);
    const reading = (this.#latest = readModel().then(
      (model) => ({ model, error: null }),
      (error) => ({ error }),
    ));
    Object.assign(this, await reading.then(() => this.#latest)); // an older answer may come later
    if (reading !== this.#latest) return;
    this.#onChange();
    if (this.error?.code === "invalid_api_key") return; // only a new key can help
    const wait = this.error ? RETRY_MS : REFRESH_MS;
    this.#timer = setTimeout(() => document.hidden || this.refresh(), wait);
  }
}

const readList = async (path) => (await (await call(path)).json()).data;

async function readModel() {
  const models = (await readList("v1/models")).filter(({ task }) => task === "generate");
  if (!models.length) throw new ServiceError({ code: "wrong_task" });
  const [base] = models;
  return {
    name: base.id,
    contextLength: base.max_model_len,
    imageLimits: base.images,
    adapters: models.filter(({ parent }) => parent).map(({ id }) => id), // the rest are aliases
  };
}

/** Each version as {version, traffic}. An adapter in a watched folder has none. */
export function readVersions(adapter) {
  return readList(`v1/adapters/${encodeURIComponent(adapter)}/versions`).catch(() => []);
}

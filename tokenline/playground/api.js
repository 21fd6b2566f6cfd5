// Calls to the service, with the key. Every failure is a ServiceError.

export const ROOT = new URL("..", import.meta.url); // keeps any path prefix
const STORED_KEY = `tokenline key for ${ROOT.pathname}`;

export class ServiceError extends Error {
  constructor({ code, message = "" }, status = null) {
    super(message);
    this.code = code;
    this.status = status;
  }
}

let key = withStorage((storage) => storage.getItem(STORED_KEY));

export const hasKey = () => Boolean(key);

export function setKey(value) {
  key = value;
  withStorage((storage) => storage.setItem(STORED_KEY, value));
}

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // storage is blocked, so the key lasts until a reload
  }
}

export async function call(path, options = {}) {
  // `Authorization` is left to a gateway in front. A header holds bytes, so the key goes as UTF-8.
  const headers = key ? { "X-API-Key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
  let response;
  try {
    response = await fetch(new URL(path, ROOT), { headers, cache: "no-store", ...options });
  } catch {
    throw new ServiceError({ code: "unreachable" });
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const foreign = { code: "http_error", message: `HTTP ${response.status} ${response.statusText}` };
  throw new ServiceError(body?.error?.code ? body.error : foreign, response.status);
}

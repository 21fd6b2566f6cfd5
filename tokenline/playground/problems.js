// Errors in plain words: what happened and what to do, then the server's own message.

import { element } from "./dom.js";

const BUSY = "The server is busy. Try again in a moment.";
const PLAIN_WORDS = {
  unreachable: "The server cannot be reached. Is it still running?",
  connection_lost: "The connection was lost, and could not be made again.",
  broken_stream: "Part of the reply was lost or repeated on the way, so it was stopped.",
  stream_gone: "The connection dropped, and the server no longer has the rest of this reply.",
  http_error: "Something between you and the server refused the request.",
  invalid_api_key: "The server needs a valid key.",
  no_chat_template: "This model has no chat template, so it can only continue a text.",
  context_length_exceeded:
    "This does not fit the model’s context. Lower Max tokens, edit the message, or clear the chat.",
  invalid_value: "The server cannot use one of the settings.",
  limit_exceeded: "The request is over one of the server’s limits.",
  body_too_large: "The message is too large for this server.",
  unsupported_value: "This model or runner does not support one of the settings.",
  invalid_image: "The server cannot read one of the images.",
  wrong_task: "This server has no model that writes text, so there is nothing to chat with.",
  invalid_adapter: "This adapter or blend cannot be used.",
  model_not_found: "The server no longer has this adapter. Choose another above.",
  origin_not_allowed: "The server does not take requests from this address.",
  queue_full: BUSY,
  queue_timeout: BUSY,
  not_ready: "The model is not ready. Try again in a moment.",
  internal_error: "The server failed while writing this reply.",
};

const WHY_UNSAVED = {
  QuotaExceededError:
    "The browser’s storage is full, so your latest changes are not saved. " +
    "Delete a conversation to make room, or export this one.",
  VersionError:
    "A newer playground has saved conversations in this browser, so this page saves nothing. " +
    "Reload it, or export what you want to keep.",
};

/** `error` is what IndexedDB threw. */
export function explainUnsaved(error) {
  const blocked = "This browser does not let the page save. Export what you want to keep.";
  return WHY_UNSAVED[error.name] ?? blocked;
}

export function explain(error) {
  return [
    element("strong", {}, PLAIN_WORDS[error.code] ?? "The request failed."),
    element("span", {}, error.message),
  ];
}

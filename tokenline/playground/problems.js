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
    "This does not fit the model’s context. Clear the chat, write less, or lower Max tokens.",
  invalid_value: "The server cannot use one of the settings.",
  limit_exceeded: "The request is over one of the server’s limits.",
  body_too_large: "The message is too large for this server.",
  unsupported_value: "This model or runner does not support one of the settings.",
  invalid_adapter: "This adapter or blend cannot be used.",
  model_not_found: "The server no longer has this adapter. Reload the page for the present list.",
  origin_not_allowed: "The server does not take requests from this address.",
  queue_full: BUSY,
  queue_timeout: BUSY,
  not_ready: "The model is not ready. Try again in a moment.",
  internal_error: "The server failed while writing this reply.",
};

export function explain(error) {
  return [
    element("strong", {}, PLAIN_WORDS[error.code] ?? "The request failed."),
    element("span", {}, error.message),
  ];
}

// A conversation as a JSON file to download.

import { adapterOf, reasoningOf, textOf, titleOf, toolCallsOf } from "./conversation.js";
import { element } from "./dom.js";
import { dataUrl } from "./images.js";

const EXPORT_VERSION = 1;

export async function download(conversation) {
  const title = titleOf(conversation);
  const content = {
    format: "tokenline-conversation",
    version: EXPORT_VERSION,
    title,
    mode: conversation.mode,
    turns: await Promise.all(conversation.turns.map(exportTurn)),
    draft: await exportMessage(conversation.draft),
  };
  const file = new Blob([JSON.stringify(content, null, 2)], { type: "application/json" });
  const href = URL.createObjectURL(file);
  element("a", { href, download: `${title}.json` }).click(); // the browser makes the name safe
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function exportMessage({ text, images }) {
  const exportImage = async (image) => ({ name: image.name, url: await dataUrl(image) });
  return { text, images: await Promise.all(images.map(exportImage)) };
}

async function exportTurn(turn) {
  return {
    message: turn.isToolResults ? null : await exportMessage(turn),
    replies: turn.replies.map((reply) => ({
      adapter: adapterOf(reply.column) || null,
      adapter_version: reply.version,
      settings: reply.settings,
      reasoning: reasoningOf(reply),
      text: textOf(reply),
      tool_calls: toolCallsOf(reply).map(({ index, ...call }) => ({
        ...call,
        result: reply.toolResults[index] ?? null,
      })),
      finish_reason: reply.deltas.at(-1)?.finish_reason ?? null,
      error: reply.error,
    })),
  };
}

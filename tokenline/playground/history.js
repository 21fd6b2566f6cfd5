// Which earlier replies belong to which column, and the request that they make.

import { adapterOf, labelOf, newReply, textOf, toolCallsOf } from "./conversation.js";
import { dataUrl } from "./images.js";

const isSameModel = (reply, column) => labelOf(reply.column) === labelOf(column);
const isSameColumn = (reply, column) => reply.column.id === column.id;

/**
 * For each column, the turn's reply that stands under it, or undefined. A reply follows the model
 * that wrote it. Failing that, it stays in its column, whose picker has been changed since.
 */
export function placeReplies(turn, columns) {
  const placed = columns.map(() => undefined);
  for (const tests of [[isSameModel, isSameColumn], [isSameModel], [isSameColumn]]) {
    columns.forEach((column, index) => {
      placed[index] ??= turn.replies.find(
        (reply) => !placed.includes(reply) && tests.every((test) => test(reply, column)),
      );
    });
  }
  return placed;
}

/** The reply that goes into the history of a column which has none of its own in this turn. */
export function standIn(turn, columns, column) {
  const sameModel = turn.replies.find((reply) => isSameModel(reply, column));
  return sameModel ?? placeReplies(turn, columns).find(Boolean) ?? turn.replies[0];
}

/** Gives the last turn a new reply for each column, in place of any it had, and returns them. */
export function addReplies({ turns, columns, mode }, settings) {
  const turn = turns.at(-1);
  const earlierTurns = mode === "chat" ? turns.slice(0, -1) : [];
  return placeReplies(turn, columns).flatMap((earlier, index) => {
    const sources = chooseSources(earlierTurns, columns, index);
    const before = earlierTurns.at(-1)?.replies[sources.at(-1)];
    if (turn.isToolResults && !(before && toolCallsOf(before).length)) return [];
    const reply = { ...newReply(columns[index], settings, sources), earlier };
    if (earlier) earlier.regenerateError = null;
    turn.replies[earlier ? turn.replies.indexOf(earlier) : turn.replies.length] = reply;
    return [reply];
  });
}

function chooseSources(turns, columns, index) {
  const sources = [];
  for (const turn of turns) {
    // A reply to tool results makes sense only after the reply that made those calls.
    const fits = (reply) =>
      reply && (!turn.isToolResults || reply.sources.at(-1) === sources.at(-1));
    const own = placeReplies(turn, columns)[index];
    const reply = [own, standIn(turn, columns, columns[index]), ...turn.replies].find(fits);
    sources.push(turn.replies.indexOf(reply));
  }
  return sources;
}

/** The body of the native stream's request for one reply of `turn`. */
export async function requestOf({ turns, mode }, turn, reply) {
  const { system, ...fields } = reply.settings;
  const adapter = adapterOf(reply.column);
  const rest = { ...(adapter && { adapter }), ...fields };
  if (mode !== "chat") return { prompt: turn.text, ...rest };

  const messages = system ? [{ role: "system", content: system }] : [];
  let before = null;
  for (const exchange of [...usableExchanges(turns, turn, reply), { turn }]) {
    if (exchange.turn.isToolResults) addToolResults(messages, before);
    else messages.push({ role: "user", content: await contentOf(exchange.turn) });
    before = exchange.reply;
    if (before) messages.push({ role: "assistant", content: textOf(before) });
  }
  return { messages, ...rest };
}

/** Leaves out turns whose reply says nothing, as many templates refuse an empty message. */
function usableExchanges(turns, lastTurn, { sources }) {
  const exchanges = [];
  let nextTurn = lastTurn;
  for (let index = sources.length - 1; index >= 0; index--) {
    const turn = turns[index];
    const reply = turn.replies[sources[index]];
    if (!reply || !(nextTurn.isToolResults || textOf(reply))) continue;
    exchanges.unshift({ turn, reply });
    nextTurn = turn;
  }
  return exchanges;
}

/** Calls enter the history only here, together with their results. */
function addToolResults(messages, reply) {
  const calls = toolCallsOf(reply);
  messages.at(-1).tool_calls = calls.map(({ id, name, arguments: json }) => ({
    id,
    type: "function",
    function: { name, arguments: json },
  }));
  for (const { id, index } of calls) {
    messages.push({ role: "tool", tool_call_id: id, content: reply.toolResults[index] ?? "" });
  }
}

async function contentOf({ text, images }) {
  if (!images.length) return text;
  const urls = await Promise.all(images.map(dataUrl));
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

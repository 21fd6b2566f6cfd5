// A conversation as plain data, in the shape in which it is stored. A change to these shapes needs
// a new FORMAT_VERSION in store.js.

const LONGEST_TITLE = 80;

/** `randomUUID` is missing on plain http. */
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** An empty conversation, with the mode, columns and settings of `model` if one is given. */
export function newConversation(model = {}) {
  const { mode = "chat", columns = [newColumn()], settings = {}, showsTokens = false } = model;
  return {
    id: newId(),
    name: "", // the user's own name for it
    updated: Date.now(),
    revision: 0, // counts the saves, so that one tab cannot overwrite another's
    ...structuredClone({ mode, columns, settings, showsTokens }),
    draft: { text: "", images: [] }, // an image is {name, blob}
    turns: [],
  };
}

export function titleOf({ name, turns, draft }) {
  const { text, images } = turns[0] ?? draft;
  const start = [...text.trim().slice(0, 2 * LONGEST_TITLE)].slice(0, LONGEST_TITLE).join("");
  return name || start.replace(/\s+/g, " ") || images[0]?.name || "New conversation";
}

export const isRunning = ({ turns }) => turns.at(-1)?.replies.some((r) => r.isRunning) ?? false;

// Columns

/** `adapter` is empty for the base model. `blend`, if set, is a list of {name, weight}. */
export const newColumn = (adapter = "") => ({ id: newId(), adapter, version: null, blend: null });

/** The `adapter` field of the column's requests. */
export function adapterOf({ adapter, version, blend }) {
  if (!blend) return version ? `${adapter}@${version}` : adapter;
  const weights = new Map();
  for (const { name, weight } of blend) {
    const sum = (weights.get(name) ?? 0) + weight;
    weights.set(name, Number(sum.toPrecision(15))); // 0.1 + 0.2 is to be 0.3
  }
  return Object.fromEntries(weights);
}

export function labelOf(column) {
  const adapter = adapterOf(column);
  if (!column.blend) return adapter || "Base model";
  return Object.entries(adapter)
    .map(([name, weight]) => `${weight} ${name}`)
    .join(" + ");
}

// Turns and replies

/** A turn of tool results has no message: it sends the results of the turn before it. */
export function newTurn({ text = "", images = [], isToolResults = false }) {
  return { text, images, isToolResults, replies: [] };
}

export function newReply(column, settings, sources) {
  return {
    column: structuredClone(column),
    settings, // `system`, and fields of the native stream
    sources, // for each earlier turn, the index of the reply that is in this one's history, or -1
    isRunning: true,
    deltas: [],
    version: null, // of the adapter that answered
    firstTokenMs: null,
    lastTokenMs: null,
    error: null, // {code, message}
    toolResults: {}, // by the call's index
    earlier: null, // the reply that this one replaces, until this one has succeeded
    regenerateError: null,
  };
}

export const textOf = (reply) => reply.deltas.map((delta) => delta.text).join("");

export const reasoningOf = (reply) => reply.deltas.map((delta) => delta.reasoning ?? "").join("");

/** The reply's calls, each as {index, id, name, arguments}. */
export function toolCallsOf(reply) {
  const calls = new Map();
  for (const part of reply.deltas.flatMap((delta) => delta.tool_calls ?? [])) {
    if (calls.has(part.index)) calls.get(part.index).arguments += part.arguments;
    else calls.set(part.index, { ...part });
  }
  return [...calls.values()];
}

/** Marks a reply as ended. If it failed, or wrote nothing, the one that it replaced comes back. */
export function endReply(turn, reply) {
  const { earlier } = reply;
  reply.isRunning = false;
  reply.earlier = null;
  const isFinished = Boolean(reply.deltas.at(-1)?.finish_reason) && !reply.error;
  if (!earlier || !hasOutput(earlier) || (isFinished && hasOutput(reply))) return;
  earlier.regenerateError = reply.error;
  turn.replies[turn.replies.indexOf(reply)] = earlier;
}

const hasOutput = (reply) => reply.deltas.some((d) => d.text || d.reasoning || d.tool_calls);

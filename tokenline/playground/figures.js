// The line under a reply: which version answered, how fast, and why it ended.

const SHORTEST_TIMED_MS = 50; // tokens that came in one burst say nothing of the model's speed

export function figuresOf(reply) {
  const version = reply.version && !reply.column.version && `version ${reply.version}`;
  return [version, ...speeds(reply), ending(reply)].filter(Boolean);
}

function speeds({ deltas, firstTokenMs, lastTokenMs }) {
  if (firstTokenMs === null) return [];
  const numTokens = deltas.reduce((sum, delta) => sum + delta.token_ids.length, 0);
  const elapsedMs = lastTokenMs - firstTokenMs;
  const rate = (1000 * (numTokens - deltas[0].token_ids.length)) / elapsedMs;
  return [
    `${Math.round(firstTokenMs)} ms to first token`,
    elapsedMs >= SHORTEST_TIMED_MS && `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`,
    `${numTokens} ${numTokens === 1 ? "token" : "tokens"}`,
  ];
}

function ending({ isRunning, error, deltas, settings }) {
  if (isRunning || error) return "";
  const length = settings.max_tokens ? "reached Max tokens" : "filled the context";
  return { length, cancelled: "stopped" }[deltas.at(-1)?.finish_reason ?? "cancelled"];
}

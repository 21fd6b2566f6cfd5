// The token view: one chip for each delta, tinted by its probability, and the details of one chip.

import { element } from "./dom.js";

const NO_PROBABILITIES = "For probabilities, regenerate with Tokens on and Alternatives set.";
const LEGEND = { high: "50% or more", middle: "10% to 50%", low: "under 10%" };

export class TokenView {
  #deltas;
  #selected = 0;
  #isHeld = false; // by a click or a key, so that the pointer can move on to the details
  #chips = element("div", { className: "chips", tabIndex: 0, role: "group" });
  #details = element("div", { className: "details", ariaLive: "polite" });
  node = element("div", { className: "tokens" }, legend(), this.#chips, this.#details);

  /** `deltas` is the reply's own list, which grows. */
  constructor(deltas) {
    this.#deltas = deltas;
    this.#chips.ariaLabel = "Deltas; the arrow keys move between them";
    this.#chips.onpointermove = ({ target }) => {
      if (target.dataset.index && !this.#isHeld) this.#select(Number(target.dataset.index));
    };
    this.#chips.onclick = ({ target }) => {
      if (!target.dataset.index) return;
      const index = Number(target.dataset.index);
      this.#hold(!this.#isHeld || index !== this.#selected);
      this.#select(index);
    };
    this.#chips.onkeydown = (event) => {
      if (event.key === "Escape") this.#hold(false);
      const [now, last] = [this.#selected, deltas.length - 1];
      const index = { ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: last }[event.key];
      if (!deltas[index]) return;
      event.preventDefault();
      this.#hold(true);
      this.#select(index).scrollIntoView({ block: "nearest" });
    };
  }

  /** Draws the deltas that have come since the last call. */
  update() {
    const drawn = Number(this.#chips.lastChild?.dataset.index ?? -1) + 1;
    for (let index = drawn; index < this.#deltas.length; index++) {
      this.#chips.append(chip(this.#deltas[index], index));
    }
    if (drawn === 0 && this.#deltas.length) this.#select(0);
  }

  #hold(isHeld) {
    this.#isHeld = isHeld;
    this.#chips.classList.toggle("held", isHeld);
  }

  #select(index) {
    const node = this.#chips.children[index];
    if (node.ariaCurrent) return node;
    this.#chips.children[this.#selected].ariaCurrent = null;
    this.#selected = index;
    node.ariaCurrent = "true";
    this.#details.replaceChildren(...details(this.#deltas[index]));
    return node;
  }
}

function legend() {
  const keys = Object.entries(LEGEND).map(([odds, words]) => {
    const key = element("span", {}, words);
    key.dataset.odds = odds;
    return key;
  });
  const unknown = element("span", {}, "not asked for");
  return element("p", { className: "legend" }, "Probability", ...keys, unknown);
}

/** The server gives `bytes` for a token that is only part of a character. */
function spelling({ text, bytes }) {
  if (!bytes) return JSON.stringify(text);
  return `<${bytes.map((byte) => byte.toString(16).toUpperCase().padStart(2, "0")).join(" ")}>`;
}

function writtenBy(delta) {
  const calls = (delta.tool_calls ?? []).map((call) => call.arguments || call.name);
  return (delta.reasoning ?? "") + delta.text + calls.join("");
}

function chip(delta, index) {
  const parts = (delta.logprobs ?? []).filter((token) => token.bytes);
  const written = writtenBy(delta); // only a space, if that shares a token with a first byte
  const text = parts.length && !written.trim() ? parts.map(spelling).join("") : written;
  const node = element("span", {}, text.replaceAll("\n", "↵\n"));
  node.dataset.index = index;
  node.classList.toggle("thought", Boolean(delta.reasoning));
  if (delta.logprobs?.length) {
    const probability = Math.exp(delta.logprobs.reduce((sum, token) => sum + token.logprob, 0));
    node.dataset.odds = probability >= 0.5 ? "high" : probability >= 0.1 ? "middle" : "low";
  }
  return node;
}

function details(delta) {
  const ids = delta.token_ids.join(", ");
  const facts = [`seq ${delta.seq}`, `offset ${delta.offset}`, `ids [${ids}]`];
  if (delta.finish_reason) facts.push(delta.finish_reason);
  const text = element("code", {}, JSON.stringify(writtenBy(delta)));
  const heading = element("p", {}, text, " ", facts.join(" · "));
  if (!delta.logprobs) return [heading, element("p", {}, NO_PROBABILITIES)];
  return [heading, ...delta.logprobs.map(alternatives)];
}

function alternatives(token) {
  const isChosen = (other) => other.token_id === token.token_id;
  const rows = (token.top.some(isChosen) ? token.top : [...token.top, token]).map((other) => {
    const value = Math.exp(other.logprob);
    return element(
      "tr",
      { ariaCurrent: isChosen(other) ? "true" : null },
      element("th", { scope: "row" }, spelling(other)),
      element("td", {}, element("progress", { value, ariaHidden: "true" })),
      element("td", {}, value < 0.001 ? "<0.1%" : `${(100 * value).toFixed(1)}%`),
    );
  });
  return element("table", { ariaLabel: "Alternatives" }, ...rows);
}

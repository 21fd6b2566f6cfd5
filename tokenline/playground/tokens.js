// The token view: one chip for each delta, tinted by its probability, and the details of one chip.

import { element } from "./dom.js";

const NO_PROBABILITIES = "For probabilities, regenerate with Tokens on and Alternatives set.";

export class TokenView {
  #deltas;
  #selected = 0;
  #chips = element("div", { className: "chips", tabIndex: 0, role: "group" });
  #details = element("div", { className: "details", ariaLive: "polite" });
  node = element("div", { className: "tokens" }, this.#chips, this.#details);

  /** `deltas` is the reply's own list, which grows. */
  constructor(deltas) {
    this.#deltas = deltas;
    this.#chips.ariaLabel = "Deltas; the arrow keys move between them";
    this.#chips.onclick = this.#chips.onpointermove = ({ target }) => {
      if (target.dataset.index) this.#select(Number(target.dataset.index));
    };
    this.#chips.onkeydown = (event) => {
      const [now, last] = [this.#selected, deltas.length - 1];
      const index = { ArrowLeft: now - 1, ArrowRight: now + 1, Home: 0, End: last }[event.key];
      if (!deltas[index]) return;
      event.preventDefault();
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

function chip(delta, index) {
  const text = (delta.reasoning ?? "") + delta.text;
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
  const text = element("code", {}, JSON.stringify(delta.reasoning ?? delta.text));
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
      element("th", { scope: "row" }, JSON.stringify(other.text)),
      element("td", {}, element("progress", { value, ariaHidden: "true" })),
      element("td", {}, value < 0.001 ? "<0.1%" : `${(100 * value).toFixed(1)}%`),
    );
  });
  return element("table", { ariaLabel: "Alternatives" }, ...rows);
}

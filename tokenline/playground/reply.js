// One column's reply to one prompt: it runs the stream, and draws what is new once a frame.

import { copyButton, element } from "./dom.js";
import { Markdown } from "./markdown.js";
import { explain } from "./problems.js";
import { asCurl, asPython } from "./snippets.js";
import { Stream } from "./stream.js";
import { TokenView } from "./tokens.js";

const SHORTEST_TIMED_MS = 50; // tokens that came in one burst say nothing of the model's speed

export class Reply {
  text = "";
  error = null;

  #deltas = [];
  #numDrawn = 0;
  #frame = null;
  #showsTokens = false;
  #note = "waiting";
  #numTokens = 0;
  #times = { sent: 0, first: 0, last: 0 };

  #stream;
  #markdown;
  #tokens = new TokenView(this.#deltas);
  #thoughts = element("p", { dir: "auto" });
  #reasoning = element("details", { className: "reasoning", open: true, hidden: true });
  #body = element("div", { className: "text" });
  #figures = element("p", { className: "figures" });

  constructor(label, request) {
    this.#stream = new Stream(request);
    if (request.messages) this.#markdown = new Markdown(this.#body);
    else this.#body.append(element("span", { className: "prompt" }, request.prompt));
    this.#reasoning.append(element("summary", {}, "Reasoning"), this.#thoughts);
    const copies = element(
      "div",
      { className: "copies" },
      copyButton("Copy text", () => this.text),
      copyButton("Copy as curl", () => asCurl(request)),
      copyButton("Copy as Python", () => asPython(request)),
    );
    this.node = element(
      "article",
      { className: "reply", ariaLabel: label, ariaBusy: "true" },
      element("h3", {}, label),
      this.#reasoning,
      this.#body,
      this.#tokens.node,
      element("footer", {}, this.#figures, copies),
    );
  }

  /** Resolves at the end, however it comes. `remedy(error)` gives buttons to show with an error. */
  async run(remedy) {
    this.#times.sent = performance.now();
    try {
      for await (const event of this.#stream.events()) {
        this.#note = event.type === "reconnecting" ? "reconnecting" : "";
        if (event.type === "delta") this.#add(event);
        this.#frame ??= requestAnimationFrame(() => this.#draw());
      }
      this.#note = this.#ending();
    } catch (error) {
      this.error = error;
      this.#note = "";
      const problem = element("div", { className: "problem", role: "alert" }, ...explain(error));
      problem.append(...remedy(error));
      this.#tokens.node.after(problem);
    }
    this.#draw();
    this.#markdown?.finish();
    this.node.ariaBusy = "false";
  }

  stop() {
    if (this.node.ariaBusy === "true") this.#stream.stop();
  }

  showTokens(isOn) {
    this.#showsTokens = isOn;
    this.#draw();
  }

  #add(delta) {
    this.#deltas.push(delta);
    this.text += delta.text;
    if (!delta.token_ids.length) return;
    this.#times.last = performance.now();
    this.#times.first ||= this.#times.last;
    this.#numTokens += delta.token_ids.length;
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const fresh = this.#deltas.slice(this.#numDrawn);
    this.#numDrawn = this.#deltas.length;
    const reasoning = fresh.map((delta) => delta.reasoning ?? "").join("");
    const text = fresh.map((delta) => delta.text).join("");
    if (reasoning) this.#thoughts.append(reasoning);
    if (text) (this.#markdown ?? this.#body).append(text);
    if (this.#showsTokens) this.#tokens.update();
    this.#tokens.node.hidden = !this.#showsTokens;
    this.#body.hidden = this.#showsTokens;
    this.#reasoning.hidden = this.#showsTokens || !this.#thoughts.firstChild;
    const figures = [...this.#speeds(), this.#note].filter(Boolean);
    const parts = figures.flatMap((figure) => [" · ", element("span", {}, figure)]);
    this.#figures.replaceChildren(...parts.slice(1));
  }

  #ending() {
    const length = this.#stream.request.max_tokens ? "reached Max tokens" : "filled the context";
    return { length, cancelled: "stopped" }[this.#deltas.at(-1)?.finish_reason ?? "cancelled"];
  }

  #speeds() {
    const { sent, first, last } = this.#times;
    if (!first) return [];
    const rate = (1000 * (this.#numTokens - this.#deltas[0].token_ids.length)) / (last - first);
    return [
      `${Math.round(first - sent)} ms to first token`,
      last - first >= SHORTEST_TIMED_MS && `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`,
      `${this.#numTokens} ${this.#numTokens === 1 ? "token" : "tokens"}`,
    ];
  }
}

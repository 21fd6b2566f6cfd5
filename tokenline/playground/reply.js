// One reply on the page: as Markdown, as raw text or as tokens, with its figures and problems.

import { labelOf, textOf } from "./conversation.js";
import { button, copyButton, element } from "./dom.js";
import { figuresOf } from "./figures.js";
import { Markdown } from "./markdown.js";
import { explain } from "./problems.js";
import { asCurl, asPython } from "./snippets.js";
import { TokenView } from "./tokens.js";
import { ToolCallsView } from "./tool-calls.js";

const RECONNECTING = "The connection dropped. Reconnecting…";

export class ReplyView {
  #reply;
  #remedies;
  #phase = "waiting";
  #place = { showsTokens: false, isLast: true };
  #showsRaw = false;
  #numDrawn = 0;
  #drawnError = null;
  #frame = null;

  #markdown = null;
  #tokens;
  #toolCalls;
  #thoughts = element("p", { dir: "auto" });
  #reasoning = element("details", { className: "reasoning", open: true });
  #rendered = element("div", { className: "text" });
  #raw = element("div", { className: "raw", dir: "auto" });
  #rawButton = button("Raw", () => this.#toggleRaw(), { className: "quiet copy" });
  #reconnecting = element("p", { className: "warning", role: "status" }, RECONNECTING);
  #problem = element("div", { className: "problem", role: "alert" });
  #figures = element("p", { className: "figures" });

  /** `prompt` is null in a chat. `remedies(error)` gives the buttons to show with an error. */
  constructor(reply, { prompt, getRequest, remedies, ...toolActions }) {
    this.#reply = reply;
    this.#remedies = remedies;
    this.#tokens = new TokenView(reply.deltas);
    this.#toolCalls = new ToolCallsView(reply, toolActions);
    if (prompt === null) this.#markdown = new Markdown(this.#rendered);
    else this.#rendered.append(element("span", { className: "prompt" }, prompt));
    this.#reasoning.append(element("summary", {}, "Reasoning"), this.#thoughts);
    const copies = element(
      "div",
      { className: "copies" },
      this.#rawButton,
      copyButton("Copy text", () => textOf(reply)),
      copyButton("Copy as curl", async () => asCurl(await getRequest())),
      copyButton("Copy as Python", async () => asPython(await getRequest())),
    );
    const label = labelOf(reply.column);
    this.node = element(
      "article",
      { className: "reply", ariaLabel: label },
      element("h3", {}, label),
      this.#reasoning,
      this.#rendered,
      this.#raw,
      this.#tokens.node,
      this.#toolCalls.node,
      this.#reconnecting,
      this.#problem,
      element("footer", {}, this.#figures, copies),
    );
  }

  /** `place` is {showsTokens, isLast}. */
  show(place) {
    this.#place = place;
    this.#draw();
  }

  update(phase) {
    this.#phase = phase;
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  #toggleRaw() {
    this.#showsRaw = !this.#showsRaw;
    this.#draw();
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const { isRunning } = this.#reply;
    const { showsTokens, isLast } = this.#place;
    this.#drawNewDeltas();
    if (!isRunning) this.#markdown?.flush();
    if (showsTokens) this.#tokens.update();
    this.#toolCalls.allowResults(isLast && !isRunning);
    this.#drawProblem();

    this.node.ariaBusy = String(isRunning);
    this.#tokens.node.hidden = !showsTokens;
    this.#reasoning.hidden = showsTokens || !this.#thoughts.firstChild;
    this.#rendered.hidden = showsTokens || this.#showsRaw;
    this.#raw.hidden = showsTokens || !this.#showsRaw;
    this.#rawButton.hidden = showsTokens || !this.#markdown;
    this.#rawButton.ariaPressed = String(this.#showsRaw);
    this.#reconnecting.hidden = !isRunning || this.#phase !== "reconnecting";

    const figures = isRunning && this.#phase === "waiting" ? ["waiting"] : figuresOf(this.#reply);
    const parts = figures.flatMap((figure) => [" · ", element("span", {}, figure)]);
    this.#figures.replaceChildren(...parts.slice(1));
  }

  #drawNewDeltas() {
    const deltas = this.#reply.deltas.slice(this.#numDrawn);
    this.#numDrawn += deltas.length;
    const reasoning = deltas.map((delta) => delta.reasoning ?? "").join("");
    const text = deltas.map((delta) => delta.text).join("");
    if (reasoning) this.#thoughts.append(reasoning);
    if (text) {
      (this.#markdown ?? this.#rendered).append(text);
      this.#raw.append(text);
    }
    this.#toolCalls.append(deltas.flatMap((delta) => delta.tool_calls ?? []));
  }

  #drawProblem() {
    const { error, regenerateError } = this.#reply;
    const latest = regenerateError ?? error;
    this.#problem.hidden = !latest;
    if (!latest || latest === this.#drawnError) return;
    this.#drawnError = latest;
    const kept = regenerateError ? "Regenerate failed, so the earlier reply is kept." : "";
    const remedies = this.#remedies(latest);
    this.#problem.replaceChildren(...explain(latest), element("span", {}, kept), ...remedies);
  }
}

// A reply's tool calls, as they stream. The page runs no tool: the user types each result.

import { button, copyButton, element } from "./dom.js";

export class ToolCallsView {
  node = element("div", { className: "tool-calls", hidden: true });
  #reply;
  #onResultChange;
  #calls = new Map(); // by the call's index
  #sendButton;

  constructor(reply, { onResultChange, onSendResults }) {
    this.#reply = reply;
    this.#onResultChange = onResultChange;
    this.#sendButton = button("Send results", () => {
      // The results of all columns go together.
      const missing = this.node.closest(".columns").querySelector("textarea:invalid");
      if (missing) missing.reportValidity();
      else onSendResults();
    });
    this.node.append(this.#sendButton);
  }

  /** `parts` are the `tool_calls` of new deltas. */
  append(parts) {
    for (const part of parts) {
      if (!this.#calls.has(part.index)) this.#add(part);
      this.#calls.get(part.index).code.append(part.arguments);
    }
  }

  /** Results can be written only for the last turn, once it has ended. */
  allowResults(isAllowed) {
    this.#sendButton.hidden = !isAllowed;
    for (const { result } of this.#calls.values()) {
      result.readOnly = !isAllowed;
      result.hidden = !isAllowed && !result.value;
    }
  }

  #add({ index, name }) {
    const code = element("code");
    const result = element("textarea", {
      value: this.#reply.toolResults[index] ?? "",
      rows: 1,
      required: true,
      placeholder: "Type the tool’s result",
      ariaLabel: `Result of ${name}`,
      oninput: () => {
        this.#reply.toolResults[index] = result.value;
        this.#onResultChange();
      },
    });
    const title = element("span", {}, "Tool call ", element("strong", {}, name));
    const copy = copyButton("Copy arguments", () => code.textContent);
    const caption = element("figcaption", {}, title, copy);
    this.#sendButton.before(element("figure", {}, caption, element("pre", {}, code), result));
    this.#calls.set(index, { code, result });
    this.node.hidden = false;
  }
}

// The settings form. A conversation stores what was typed in it; a request takes the values.

import { $ } from "./dom.js";

const CHAT_ONLY = ["system", "tools", "tool_choice"];
const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "The weather in a city now",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

export class Settings {
  #form = $("settings");
  #controls = [...this.#form.elements].filter((control) => control.name);
  #conversation;

  constructor(onChange) {
    this.#form.onsubmit = (event) => event.preventDefault();
    this.#form.oninput = () => {
      const typed = this.#controls.filter((c) => c.value !== (c.defaultValue ?? ""));
      this.#conversation.settings = Object.fromEntries(typed.map((c) => [c.name, c.value]));
      this.#checkTools();
      onChange();
    };
    $("example-tool").onclick = () => {
      this.#form.elements.tools.value = JSON.stringify([EXAMPLE_TOOL], null, 1);
      this.#form.oninput();
    };
  }

  show(conversation) {
    this.#conversation = conversation;
    this.#form.reset();
    for (const control of this.#controls) {
      const typed = conversation.settings[control.name];
      if (typed !== undefined) control.value = typed;
      control.disabled = conversation.mode !== "chat" && CHAT_ONLY.includes(control.name);
    }
    this.#checkTools();
  }

  /** The server refuses a limit that the context cannot hold. */
  fitContext(contextLength) {
    this.#form.elements.max_tokens.defaultValue = Math.min(512, Math.ceil(contextLength / 4));
  }

  get isValid() {
    return this.#form.checkValidity();
  }

  pointAtProblem() {
    this.#form.reportValidity();
  }

  /** `system`, and fields of the native stream. */
  read() {
    const fields = {};
    for (const { name, type, value, disabled } of this.#controls) {
      if (value && !disabled) fields[name] = type === "number" ? Number(value) : value;
    }
    fields.stop &&= fields.stop.split("\n").filter(Boolean).map((s) => s.replaceAll("\\n", "\n"));
    if (fields.tools?.trim()) {
      fields.tools = [JSON.parse(fields.tools)].flat();
    } else {
      delete fields.tools;
      delete fields.tool_choice;
    }
    // Probabilities cost time, which would show in the speeds.
    if (!this.#conversation.showsTokens) delete fields.logprobs;
    return fields;
  }

  #checkTools() {
    const { tools } = this.#form.elements;
    $("example-tool").hidden = tools.disabled || Boolean(tools.value);
    try {
      JSON.parse(tools.value.trim() || "[]");
      tools.setCustomValidity("");
    } catch (error) {
      tools.setCustomValidity(`The tools must be a list in JSON. ${error.message}`);
    }
  }
}

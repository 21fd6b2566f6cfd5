// The pickers above the conversation: for each column, the base model, an adapter or a blend.

import { button, element } from "./dom.js";

const MOST_COLUMNS = 3;
const MOST_PARTS = 4; // the server's limit for a blend
const BASE = "Base model";
const BLEND = "/blend"; // no adapter's name has a slash

export class Columns {
  list = [];
  #adapters = [];

  constructor(node, addButton) {
    this.node = node;
    this.addButton = addButton;
    addButton.onclick = () => this.#add().select.focus();
    this.#add();
  }

  setAdapters(names) {
    if (String(names) === String(this.#adapters)) return;
    this.#adapters = names;
    for (const column of this.list) column.offer(names, column.select.value);
  }

  /** Gives the room that the blends take back to the replies. */
  fold() {
    for (const column of this.list) column.blend.open = false;
  }

  #add() {
    const column = new Column(() => {
      this.list = this.list.filter((other) => other !== column);
      column.node.remove();
      this.#number();
      this.addButton.focus();
    });
    const taken = this.list.map((other) => other.select.value);
    column.offer(this.#adapters, ["", ...this.#adapters].find((name) => !taken.includes(name)));
    this.list.push(column);
    this.node.append(column.node);
    this.#number();
    return column;
  }

  #number() {
    this.addButton.hidden = this.list.length === MOST_COLUMNS;
    this.list.forEach((column, index) => {
      column.select.ariaLabel = `Adapter of column ${index + 1}`;
      column.removeButton.ariaLabel = `Remove column ${index + 1}`;
      column.removeButton.hidden = this.list.length === 1;
    });
  }
}

class Column {
  #parts = [];
  blend = element("details", { className: "blend" });
  select = element("select");

  constructor(onRemove) {
    this.removeButton = button("×", onRemove, { className: "quiet" });
    const row = element("div", { className: "row" }, this.select, this.removeButton);
    this.node = element("div", { className: "picker" }, row, this.blend);
    this.node.onchange = () => this.#showParts();
    this.blend.addEventListener("invalid", () => this.#showParts(), { capture: true });
  }

  offer(names, chosen = "") {
    this.select.replaceChildren(new Option(BASE, ""), ...options(names));
    if (names.length) this.select.append(new Option("Blend…", BLEND));
    else this.select.append(element("option", { disabled: true }, "This server has no adapters"));
    this.select.value = names.includes(chosen) ? chosen : "";
    this.#parts = Array.from({ length: MOST_PARTS }, (_, index) => blendPart(names, index));
    const summary = element("summary", {}, "Parts and weights");
    this.blend.replaceChildren(summary, ...this.#parts.map((part) => part.node));
    this.#showParts();
  }

  /** The request's `adapter`, which is empty for the base model, and a label for it. */
  get choice() {
    const name = this.select.value;
    if (name !== BLEND) return { adapter: name, label: name || BASE };
    const weights = new Map();
    for (const { select, weight } of this.#parts.filter((part) => part.select.value)) {
      weights.set(select.value, (weights.get(select.value) ?? 0) + weight.valueAsNumber);
    }
    const label = [...weights].map(([part, weight]) => `${weight} ${part}`).join(" + ");
    return { adapter: Object.fromEntries(weights), label };
  }

  /** The parts in use, and one more to fill in. */
  #showParts() {
    const isBlend = this.select.value === BLEND;
    this.blend.hidden = !isBlend;
    this.blend.open = true;
    const numUsed = this.#parts.findLastIndex((part) => part.select.value) + 1;
    this.#parts.forEach(({ node, select, weight }, index) => {
      node.hidden = !isBlend || index > numUsed;
      weight.disabled = node.hidden || !select.value;
    });
  }
}

const options = (names) => names.map((name) => new Option(name, name));

function blendPart(names, index) {
  const select = element("select", { ariaLabel: `Blend part ${index + 1}` }, ...options(names));
  if (index > 0) select.prepend(new Option("None", ""));
  select.value = (index < 2 && names[index]) || "";
  const weight = element("input", { type: "number", step: "any", value: 0.5, required: true });
  weight.ariaLabel = `Weight of part ${index + 1}`;
  return { select, weight, node: element("div", { className: "row" }, select, weight) };
}

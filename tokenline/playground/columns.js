// The pickers above the conversation: for each column, the base model, an adapter, one version of
// an adapter, or a blend. They edit the conversation's `columns` in place.

import { readVersions } from "./catalog.js";
import { labelOf, newColumn } from "./conversation.js";
import { $, button, element, setOptions } from "./dom.js";

const MOST_COLUMNS = 3;
const MOST_PARTS = 4; // the server's limit for a blend
const BLEND = "/blend"; // no adapter's name has a slash

export class Columns {
  #conversation;
  #pickers = [];
  #adapters = null; // until the server has answered
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    $("compare").onclick = () => this.#add();
    $("pickers").onsubmit = (event) => event.preventDefault();
  }

  show(conversation) {
    this.#conversation = conversation;
    const { columns } = conversation;
    this.#pickers = columns.map(
      (column, index) =>
        new Picker(column, index + 1, {
          onChange: this.#onChange,
          onRemove: columns.length > 1 && (() => this.#remove(index)),
        }),
    );
    $("columns").replaceChildren(...this.#pickers.map((picker) => picker.node));
    $("compare").hidden = columns.length === MOST_COLUMNS;
    this.offer(this.#adapters);
  }

  offer(adapters) {
    this.#adapters = adapters;
    for (const picker of this.#pickers) picker.offer(adapters);
  }

  /** Points at a weight that is not a number, if there is one. */
  reportValidity() {
    return $("pickers").reportValidity();
  }

  /** Gives the room that the blends take back to the replies. */
  fold() {
    for (const picker of this.#pickers) picker.fold();
  }

  /** A column that was removed comes back first. After that comes a model that is not yet shown. */
  #add() {
    const { columns, turns } = this.#conversation;
    const earlier = turns.flatMap((turn) => turn.replies.map((reply) => reply.column)).reverse();
    const removed = earlier.filter(({ id }) => !columns.some((column) => column.id === id));
    const fresh = ["", ...(this.#adapters ?? [])].map((adapter) => newColumn(adapter));
    const isNew = (candidate) => !columns.map(labelOf).includes(labelOf(candidate));
    columns.push(structuredClone([...removed, ...fresh].find(isNew) ?? newColumn()));
    this.show(this.#conversation);
    this.#pickers.at(-1).focus();
    this.#onChange();
  }

  #remove(index) {
    this.#conversation.columns.splice(index, 1);
    this.show(this.#conversation);
    $("compare").focus();
    this.#onChange();
  }
}

class Picker {
  #column;
  #adapters = null;
  #versions = [];
  #adapterSelect = element("select");
  #versionSelect = element("select", { className: "version" });
  #parts = Array.from({ length: MOST_PARTS }, (_, index) => blendPart(index + 1));
  #blend = element("details", { className: "blend" });

  constructor(column, number, { onChange, onRemove }) {
    this.#column = column;
    this.#adapterSelect.ariaLabel = `Adapter of column ${number}`;
    this.#versionSelect.ariaLabel = `Version of column ${number}`;
    const row = element("div", { className: "row" }, this.#adapterSelect, this.#versionSelect);
    const remove = { className: "quiet", ariaLabel: `Remove column ${number}` };
    if (onRemove) row.append(button("×", onRemove, remove));
    const summary = element("summary", {}, "Parts and weights");
    this.#blend.append(summary, ...this.#parts.map((part) => part.node));
    this.#blend.addEventListener("invalid", () => (this.#blend.open = true), { capture: true });
    this.node = element("div", { className: "picker" }, row, this.#blend);
    this.#showWeights();

    this.#adapterSelect.oninput = () => this.#readAdapter();
    this.#versionSelect.oninput = ({ target }) => (column.version = Number(target.value) || null);
    this.#blend.oninput = (event) => this.#readParts(event.target);
    this.node.oninput = () => {
      this.#draw();
      onChange();
    };
  }

  focus() {
    this.#adapterSelect.focus();
  }

  fold() {
    this.#blend.open = false;
  }

  offer(adapters) {
    this.#adapters = adapters;
    this.#draw();
    this.#loadVersions();
  }

  async #loadVersions() {
    const { adapter } = this.#column;
    const versions = this.#adapters?.includes(adapter) ? await readVersions(adapter) : [];
    if (adapter !== this.#column.adapter) return;
    this.#versions = versions;
    this.#draw();
  }

  #readAdapter() {
    const { value } = this.#adapterSelect;
    const halves = () => this.#adapters.slice(0, 2).map((name) => ({ name, weight: 0.5 }));
    this.#column.adapter = value === BLEND ? "" : value;
    this.#column.blend = value === BLEND ? halves() : null;
    this.#column.version = null;
    this.#blend.open = true;
    this.#versions = [];
    this.#showWeights();
    this.#loadVersions();
  }

  #readParts(changed) {
    this.#column.blend = this.#parts
      .filter(({ select }) => select.value)
      .map(({ select, weight }) => ({ name: select.value, weight: Number(weight.value) }));
    if (changed.localName === "select") this.#showWeights(); // later parts may have moved up
  }

  /** Apart from `#draw`, which must not rewrite a number that is being typed. */
  #showWeights() {
    this.#parts.forEach(({ weight }, index) => {
      weight.value = this.#column.blend?.[index]?.weight ?? 0.5;
    });
  }

  #draw() {
    const { adapter, version, blend } = this.#column;
    const models = [["", "Base model"], ...this.#adapterOptions(adapter)];
    if (blend || this.#adapters?.length) models.push([BLEND, "Blend…"]);
    else if (this.#adapters) models.push([null, "This server has no adapters"]);
    else models.push([null, "The adapters have not loaded yet"]);
    setOptions(this.#adapterSelect, models, blend ? BLEND : adapter);

    const versions = new Map([["", "By traffic"]]);
    for (const { version, traffic } of this.#versions) {
      versions.set(String(version), `v${version} · ${traffic}%`);
    }
    if (version && !versions.has(String(version))) versions.set(String(version), `v${version}`);
    setOptions(this.#versionSelect, [...versions], String(version ?? ""));
    this.#versionSelect.hidden = !version && this.#versions.length < 2;

    this.#blend.hidden = !blend;
    this.#parts.forEach(({ node, select, weight }, index) => {
      const name = blend?.[index]?.name ?? "";
      node.hidden = !blend || index > blend.length; // the parts in use, and one more to fill in
      weight.disabled = !name;
      const options = node.hidden ? [] : this.#adapterOptions(name);
      setOptions(select, index ? [["", "None"], ...options] : options, name);
    });
  }

  /** A chosen adapter stays chosen when it is gone, or the base model would answer in its name. */
  #adapterOptions(chosen) {
    const options = (this.#adapters ?? []).map((name) => [name, name]);
    if (chosen && !this.#adapters?.includes(chosen)) {
      options.push([chosen, this.#adapters ? `${chosen} (no longer served)` : chosen]);
    }
    return options;
  }
}

function blendPart(number) {
  const select = element("select", { ariaLabel: `Blend part ${number}` });
  const weight = element("input", { type: "number", step: "any", required: true });
  weight.ariaLabel = `Weight of part ${number}`;
  return { select, weight, node: element("div", { className: "row" }, select, weight) };
}

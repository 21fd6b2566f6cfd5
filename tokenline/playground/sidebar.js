// The list of conversations, each with a menu to rename, export or delete it.

import { $, button, element, setChildren } from "./dom.js";

export class Sidebar {
  #rows = new Map(); // by id; a row is kept, so that a save does not close its menu
  #actions;

  /** Each of `onRename(id, name)`, `onExport(id)` and `onDelete(id)` is for one conversation. */
  constructor(actions) {
    this.#actions = actions;
  }

  show(entries, openId) {
    this.#rows = new Map(entries.map(({ id }) => [id, this.#rows.get(id) ?? this.#newRow(id)]));
    for (const { id, title } of entries) {
      const { link } = this.#rows.get(id);
      if (link.title !== title) link.textContent = link.title = title;
      link.ariaCurrent = id === openId ? "page" : null;
    }
    setChildren($("conversation-list"), [...this.#rows.values()].map((row) => row.node));
  }

  #newRow(id) {
    const link = element("a", { href: `#${id}`, dir: "auto" });
    const more = button("⋯", () => showMenu(menu.hidden), { className: "quiet" });
    more.ariaLabel = "Rename, export or delete";
    const item = (label, act) => {
      const closeAndAct = () => {
        showMenu(false);
        more.focus();
        act();
      };
      return button(label, closeAndAct, { className: "quiet" });
    };
    const menu = element(
      "div",
      { className: "row menu" },
      item("Rename", () => editName(link, (name) => this.#actions.onRename(id, name))),
      item("Export", () => this.#actions.onExport(id)),
      item("Delete", () => this.#actions.onDelete(id)),
    );
    function showMenu(isOpen) {
      menu.hidden = !isOpen;
      more.ariaExpanded = String(isOpen);
    }
    showMenu(false);
    const heading = element("div", { className: "row" }, link, more);
    return { link, node: element("li", {}, heading, menu) };
  }
}

/** Enter, or leaving the field, takes the name. Escape keeps the old one. */
function editName(link, onName) {
  const before = link.textContent;
  const field = element("input", { value: before, maxLength: 200, ariaLabel: "Name", dir: "auto" });
  field.onkeydown = ({ key, isComposing }) => {
    if (isComposing || !["Enter", "Escape"].includes(key)) return;
    if (key === "Escape") field.value = before;
    field.blur();
  };
  field.onblur = () => {
    field.onblur = null;
    field.replaceWith(link);
    if (field.value !== before) onName(field.value.trim());
  };
  link.replaceWith(field);
  field.focus();
  field.select();
}

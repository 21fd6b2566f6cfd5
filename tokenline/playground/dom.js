// Building elements. A string child always becomes a text node, never markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

/** Like `replaceChildren`, but nodes that are in place stay there, with their focus and scroll. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = node.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

const shownOptions = new WeakMap();

/** `options` are [value, label] pairs. One whose value is null cannot be chosen. */
export function setOptions(select, options, chosen) {
  const json = JSON.stringify(options);
  if (shownOptions.get(select) !== json) {
    // Only on a change, as this closes a list that the user has open.
    shownOptions.set(select, json);
    const option = ([value, text]) => element("option", { value, disabled: value === null }, text);
    select.replaceChildren(...options.map(option));
  }
  if (select.value !== chosen) select.value = chosen;
}

/** A button that copies what `getText` resolves to when it is pressed. */
export function copyButton(label, getText) {
  const node = button(label, copy, { className: "quiet copy" });
  async function copy() {
    node.dataset.result = (await writeClipboard(await getText())) ? "Copied" : "Not copied";
    node.focus();
    setTimeout(() => delete node.dataset.result, 1500);
  }
  return node;
}

async function writeClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // On plain http from another host there is no `navigator.clipboard`.
    const area = element("textarea", { value: text, readOnly: true, className: "unseen" });
    document.body.append(area);
    area.select();
    const isCopied = document.execCommand("copy");
    area.remove();
    return isCopied;
  }
}

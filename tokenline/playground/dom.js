// Building elements. A string child always becomes a text node, never markup.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

/** A button that copies what `getText` returns when it is pressed. */
export function copyButton(label, getText) {
  const node = button(label, copy, { className: "quiet copy" });
  async function copy() {
    node.dataset.result = (await writeClipboard(getText())) ? "Copied" : "Not copied";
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

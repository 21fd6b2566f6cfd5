// Draws Markdown while it streams. Elements are built from the parser's tokens, never from HTML.

import { copyButton, element } from "./dom.js";
import { parser } from "./markdown-parser.js";

// The text is parsed again each time it has grown by this share, so the total work stays linear.
// Until then, what is new shows as plain text.
const GROWTH_BETWEEN_PARSES = 0.01;

export class Markdown {
  #root;
  #text = "";
  #parsedLength = 0;
  #blocks = []; // {source, node} for each top-level block on the page
  #unparsed = element("span");

  constructor(root) {
    this.#root = root;
  }

  append(text) {
    this.#text += text;
    if (this.#text.length >= this.#parsedLength * (1 + GROWTH_BETWEEN_PARSES)) return this.flush();
    if (!this.#unparsed.parentNode) lastTextHolder(this.#root).append(this.#unparsed);
    this.#unparsed.append(text);
  }

  /** Parses all that has come. Blocks that did not change stay, and so does a selection in them. */
  flush() {
    if (this.#parsedLength === this.#text.length) return;
    this.#parsedLength = this.#text.length;
    this.#unparsed.remove();
    this.#unparsed.replaceChildren();
    const lines = this.#text.split(/\r\n?|\n/);
    const blocks = topLevelBlocks(parser.parse(this.#text, {})).map((tokens, index) => {
      const source = lines.slice(...tokens[0].map).join("\n");
      const old = this.#blocks[index];
      if (old?.source === source) return old;
      const node = dropsCells(tokens, lines) ? element("p", {}, source) : build(tokens).firstChild;
      if (old) old.node.replaceWith(node);
      else this.#root.append(node);
      return { source, node };
    });
    for (const { node } of this.#blocks.slice(blocks.length)) node.remove();
    this.#blocks = blocks;
  }
}

function topLevelBlocks(tokens) {
  const blocks = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

/** The parser cuts a table's rows to the width of its header, which would lose text. */
function dropsCells(tokens, lines) {
  let width = 0;
  return tokens.some((token, index) => {
    if (token.type !== "tr_open") return false;
    const row = lines[token.map[0]].replace(/^[\s>]*\|?/, "").trimEnd();
    const cells = row.split(/(?<!\\)\|/);
    const numCells = cells.findLastIndex((cell) => cell.trim()) + 1;
    if (tokens[index - 1].type === "thead_open") width = cells.length - (cells.at(-1) ? 0 : 1);
    return numCells > width;
  });
}

function build(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens) {
    if (token.hidden) continue; // the paragraphs of a tight list
    if (token.nesting < 0) {
      open.pop();
      continue;
    }
    const node = token.nesting > 0 ? container(token) : leaf(token);
    open.at(-1).append(node);
    if (token.nesting > 0) open.push(node);
  }
  return open[0];
}

function container(token) {
  switch (token.type) {
    case "heading_open": // h1 to h3 belong to the page
      return element(`h${Math.min(6, Number(token.tag[1]) + 3)}`, { dir: "auto" });
    case "link_open": {
      const href = token.attrGet("href");
      const title = [token.attrGet("title"), href].filter(Boolean).join("\n");
      return element("a", { href, title, target: "_blank", rel: "noopener noreferrer" });
    }
    case "list_item_open": // it keeps the number that was written
      return element("li", token.info ? { value: Number(token.info) } : {});
    case "th_open":
    case "td_open": // the page's policy allows no style attribute
      return element(token.tag, { className: token.attrGet("style")?.split(":")[1] ?? "" });
    case "paragraph_open":
      return element("p", { dir: "auto" });
    default:
      return element(token.tag);
  }
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token.info.trim(), token.content.replace(/\n$/, ""));
    case "code_inline":
      return element("code", {}, token.content);
    case "hr":
      return element("hr");
    case "softbreak":
    case "hardbreak":
      return "\n";
    default:
      return token.content;
  }
}

function codeBlock(language, text) {
  const code = element("code", {}, text);
  const copy = copyButton("Copy code", () => code.textContent);
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, code));
}

function lastTextHolder(root) {
  let node = root;
  while (node.lastChild?.matches?.(":not(hr, a, em, strong, s, :not(pre) > code)")) {
    node = node.lastChild;
  }
  return node;
}

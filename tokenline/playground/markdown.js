// Markdown as it streams: fenced code, lists, headings, rules, inline code and emphasis. All else,
// links and HTML included, stays text.
//
// A line adds at most one node and gives a new state, so the unfinished line is redrawn by removing
// its node. Finished lines are never touched again, which keeps the work linear.

import { copyButton, element } from "./dom.js";

const LONGEST_REDRAWN_LINE = 1000; // a longer one grows as plain text, and is drawn at its end
const DEEPEST_LIST = 8;
const FENCE = /^(`{3,}|~{3,})([^`]*)$/;
const ITEM = /^(?:[-*+]|(\d{1,9})[.)]) (.*)$/s;
const HEADING = /^#{1,6} (.*)$/s;
const RULE = /^(-{3,}|\*{3,}|_{3,})\s*$/;
const INLINE = /`([^`]+)`|(?<![\w*])(\*\*?)([^\s*](?:[^*]*[^\s*])?)\2(?![\w*])/g;

export class Markdown {
  #state = { lists: [], paragraph: null, fence: null };
  #line = "";
  #draft = null;

  constructor(root) {
    this.root = root;
  }

  append(text) {
    const pieces = text.split("\n");
    const unfinished = pieces.pop();
    for (const piece of pieces) {
      this.#state = this.#redraw(this.#line + piece);
      this.#line = "";
      this.#draft = null;
    }
    const isLong = this.#line.length > LONGEST_REDRAWN_LINE;
    this.#line += unfinished;
    if (isLong && this.#draft) {
      (this.#draft.matches("ul, ol") ? this.#draft.lastChild : this.#draft).append(unfinished);
    } else if (this.#line) {
      this.#redraw(this.#line);
    }
  }

  finish() {
    if (this.#line) this.append("\n");
  }

  #redraw(line) {
    this.#draft?.remove();
    const { parent, node = null, ...state } = draw(line.replace(/\r$/, ""), this.#state);
    if (node) (parent ?? this.root).append(node);
    this.#draft = node;
    return state;
  }
}

/** The node for a line and its parent (none is the root), with the state for the next line. */
function draw(line, { lists, paragraph, fence }) {
  const text = line.trimStart();
  const indent = line.length - text.length;
  if (fence) {
    const [, marker, rest] = FENCE.exec(text) ?? [];
    const isEnd = marker?.startsWith(fence.marker) && !rest.trim() && indent < fence.indent + 4;
    if (isEnd) return { lists };
    const node = element("span", {}, fence.lineBreak + line.slice(Math.min(indent, fence.indent)));
    return { parent: fence.code, node, lists, fence: { ...fence, lineBreak: "\n" } };
  }
  if (!text) return { lists };

  const outer = lists.filter((list) => list.indent + 2 <= indent).slice(0, DEEPEST_LIST);
  const inside = { parent: outer.at(-1)?.item, lists: outer };
  let match;
  if ((match = FENCE.exec(text))) {
    const code = element("code");
    const node = codeBlock(match[2].trim(), code);
    return { ...inside, node, fence: { marker: match[1], indent, code, lineBreak: "" } };
  }
  if (RULE.test(text)) return { ...inside, node: element("hr") };
  if ((match = HEADING.exec(text))) return { ...inside, node: element("h4", {}, inline(match[1])) };
  if ((match = ITEM.exec(text))) {
    const [, number, content] = match;
    const item = element("li", number ? { value: Number(number) } : {}, inline(content));
    const tag = number ? "ol" : "ul";
    const open = lists[outer.length]?.list;
    const list = open?.localName === tag ? open : element(tag, {}, item);
    const place = list === open ? { parent: list, node: item } : { ...inside, node: list };
    return { ...place, lists: [...outer, { indent, list, item }] };
  }
  if (paragraph && outer.length === lists.length) {
    return { parent: paragraph, node: element("span", {}, "\n", inline(line)), lists, paragraph };
  }
  const node = element("p", { dir: "auto" }, inline(outer.length ? text : line));
  return { ...inside, node, paragraph: node };
}

function codeBlock(language, code) {
  const copy = copyButton("Copy code", () => code.textContent);
  const caption = element("figcaption", {}, element("span", {}, language), copy);
  return element("figure", {}, caption, element("pre", { tabIndex: 0 }, code));
}

function inline(text) {
  const nodes = document.createDocumentFragment();
  let end = 0;
  for (const { 0: whole, 1: code, 2: stars, 3: content, index } of text.matchAll(INLINE)) {
    const tag = code ? "code" : stars === "*" ? "em" : "strong";
    nodes.append(text.slice(end, index), element(tag, {}, code ?? inline(content)));
    end = index + whole.length;
  }
  nodes.append(text.slice(end));
  return nodes;
}

// The turns on the page. Each turn has a cell under each picker, so that a reply always stands
// under its own column.

import { labelOf } from "./conversation.js";
import { $, element, setChildren } from "./dom.js";
import { placeReplies, requestOf, standIn } from "./history.js";
import { thumbnail } from "./images.js";
import { ReplyView } from "./reply.js";

export class Transcript {
  #conversation;
  #turnViews = new WeakMap();
  #replyViews = new WeakMap();
  #replyActions;
  #followsEnd = true;

  /** `replyActions` go to each ReplyView. */
  constructor(replyActions) {
    this.#replyActions = replyActions;
    this.#followGrowth();
  }

  show(conversation) {
    if (conversation.id !== this.#conversation?.id) this.followEnd();
    this.#conversation = conversation;
    const { turns, mode } = conversation;
    $("chat-welcome").hidden = turns.length > 0 || mode !== "chat";
    $("completion-welcome").hidden = turns.length > 0 || mode === "chat";
    setChildren($("turns"), turns.map((turn) => this.#drawTurn(turn)));
  }

  /** Draws what is new in a running reply, at the next frame. */
  update(reply, phase) {
    this.#replyViews.get(reply)?.update(phase);
  }

  followEnd() {
    this.#followsEnd = true;
  }

  #drawTurn(turn) {
    const { columns, mode } = this.#conversation;
    if (!this.#turnViews.has(turn)) this.#turnViews.set(turn, newTurnView(turn, mode));
    const { node, cells, others, otherCells } = this.#turnViews.get(turn);
    const placed = placeReplies(turn, columns);
    const cell = (reply, index) =>
      reply ? this.#drawReply(turn, reply) : this.#emptyCell(turn, columns[index]);
    setChildren(cells, placed.map(cell));
    const unplaced = turn.replies.filter((reply) => !placed.includes(reply));
    setChildren(otherCells, unplaced.map(cell));
    others.hidden = unplaced.length === 0;
    others.open ||= !placed.some(Boolean);
    return node;
  }

  #drawReply(turn, reply) {
    const conversation = this.#conversation;
    if (!this.#replyViews.has(reply)) {
      const view = new ReplyView(reply, {
        prompt: conversation.mode === "chat" ? null : turn.text,
        getRequest: () => requestOf(conversation, turn, reply),
        ...this.#replyActions,
      });
      this.#replyViews.set(reply, view);
    }
    const view = this.#replyViews.get(reply);
    const { showsTokens, turns } = conversation;
    view.show({ showsTokens, isLast: turn === turns.at(-1) });
    return view.node;
  }

  #emptyCell(turn, column) {
    const { columns, mode } = this.#conversation;
    let words = `${labelOf(column)} was not asked this.`;
    if (mode === "chat" && !turn.isToolResults) {
      const author = labelOf(standIn(turn, columns, column).column);
      words = `This column has no reply here. Its history uses the reply of ${author}.`;
    }
    return element("p", { className: "no-reply" }, words);
  }

  /** The view follows a growing reply until the reader scrolls up, and again from the bottom. */
  #followGrowth() {
    const scroller = $("scroller");
    let lastScrollTop = 0;
    scroller.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = scroller;
      if (scrollHeight - scrollTop - clientHeight < 4) this.#followsEnd = true;
      else if (scrollTop < lastScrollTop) this.#followsEnd = false;
      lastScrollTop = scrollTop;
    };
    // A reader who opens something in a reply wants to see it, not the end of the page.
    scroller.onclick = ({ target }) => {
      const isBeingRead = target.closest(".chips, summary") && !target.closest("[aria-busy=true]");
      if (isBeingRead) this.#followsEnd = false;
    };
    new ResizeObserver(() => {
      if (this.#followsEnd && $("turns").firstChild) scroller.scrollTop = scroller.scrollHeight;
    }).observe($("transcript"));
  }
}

function newTurnView({ text, images, isToolResults }, mode) {
  const cells = element("div", { className: "columns" });
  const otherCells = element("div", { className: "columns" });
  const summary = element("summary", {}, "Replies from removed columns");
  const others = element("details", { className: "others" }, summary, otherCells);
  const node = element("section", { className: "turn" });
  if (images.length) node.append(element("div", { className: "images" }, ...images.map(thumbnail)));
  if (isToolResults) node.append(element("p", { className: "said aside" }, "Tool results sent"));
  if (mode === "chat" && text) node.append(element("p", { className: "said", dir: "auto" }, text));
  node.append(cells, others);
  return { node, cells, others, otherCells };
}

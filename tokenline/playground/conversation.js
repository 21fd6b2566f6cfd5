// The turns of one mode. A turn is the user's text and one reply for each column.

import { element } from "./dom.js";
import { Reply } from "./reply.js";

export class Conversation {
  turns = [];

  constructor(node, { isChat }) {
    this.node = node;
    this.isChat = isChat;
  }

  get replies() {
    return this.turns.flatMap((turn) => [...turn.replies.values()]);
  }

  /** Adds a turn, and returns its replies for the caller to run. */
  ask(text, columns, { system, ...sampling }) {
    const replies = new Map();
    for (const column of columns) {
      const input = this.isChat
        ? { messages: this.#messages(column, system, text) }
        : { prompt: text };
      const { label, adapter } = column.choice;
      replies.set(column, new Reply(label, { ...input, ...(adapter && { adapter }), ...sampling }));
    }
    const row = element("div", { className: "columns" });
    for (const reply of replies.values()) row.append(reply.node);
    const node = element("section", { className: "turn" }, row);
    if (this.isChat) node.prepend(element("p", { className: "said", dir: "auto" }, text));
    this.node.append(node);
    this.turns.push({ text, replies, node });
    return [...replies.values()];
  }

  /** Removes the last turn, and returns what the user wrote in it. */
  takeBack() {
    const { text, replies, node } = this.turns.pop();
    for (const reply of replies.values()) reply.stop();
    node.remove();
    return text;
  }

  #messages(column, system, text) {
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const turn of this.turns) {
      // A column that was added later takes the turns before it from the leftmost one.
      const reply = turn.replies.get(column) ?? turn.replies.values().next().value;
      if (!reply.text) continue; // many templates refuse two user messages in a row
      messages.push({ role: "user", content: turn.text });
      messages.push({ role: "assistant", content: reply.text });
    }
    return [...messages, { role: "user", content: text }];
  }
}

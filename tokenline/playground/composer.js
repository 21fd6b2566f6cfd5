// The box in which a message is written. It edits the conversation's `draft` in place.

import { $, button, element } from "./dom.js";
import { readImage, thumbnail } from "./images.js";
import { notify } from "./notice.js";

const touchScreen = matchMedia("(pointer: coarse)");

export class Composer {
  #message = $("message");
  #conversation;
  #imageLimits = null;
  #attaching = Promise.resolve();
  #onChange;

  constructor({ onChange, onSend, onStop }) {
    this.#onChange = onChange;
    $("composer").onsubmit = async (event) => {
      event.preventDefault();
      await this.#attaching; // an image that was just pasted belongs to this message
      const { text, images } = this.#conversation.draft;
      if (text.trim() || images.length) onSend();
    };
    $("stop").onclick = onStop;
    this.#message.oninput = () => {
      this.#conversation.draft.text = this.#message.value;
      this.#fitHeight();
      onChange();
    };
    this.#message.onkeydown = (event) => {
      // Safari ends a composition before the Enter that confirms it, and marks it only by 229.
      if (event.isComposing || event.keyCode === 229) return;
      if (event.key === "Escape") onStop();
      if (event.key !== "Enter" || event.shiftKey) return;
      // A phone has no Shift+Enter, so there Enter is the new line.
      if (touchScreen.matches && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      $("composer").requestSubmit();
    };
    this.#message.enterKeyHint = touchScreen.matches ? "enter" : "send";
    this.#listenForFiles();
  }

  show(conversation) {
    this.#conversation = conversation;
    this.#message.value = conversation.draft.text;
    this.#message.placeholder = conversation.mode === "chat" ? "Message" : "The start of a text";
    this.#fitHeight();
    this.#showImages();
  }

  /** `limits` is null for a model that reads no images. */
  allowImages(limits) {
    this.#imageLimits = limits;
    $("attach").hidden = !this.#takesImages;
  }

  focus() {
    if (!touchScreen.matches) this.#message.focus(); // a keyboard would rise over the reply
  }

  get #takesImages() {
    return Boolean(this.#imageLimits) && this.#conversation.mode === "chat";
  }

  #listenForFiles() {
    $("attach").onclick = () => $("files").click();
    $("files").onchange = () => {
      this.#attach([...$("files").files]);
      $("files").value = ""; // so that the same file can be chosen again
    };
    this.#message.onpaste = (event) => {
      // A spreadsheet copies its cells as text and as a picture. The text is what is meant.
      const { files, types } = event.clipboardData;
      if (!types.includes("text/plain")) this.#attach([...files]);
    };
    document.ondragover = document.ondrop = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // else the browser leaves the page for the file
      if (event.type === "drop") this.#attach([...event.dataTransfer.files]);
    };
  }

  #attach(files) {
    if (!files.length) return;
    if (!this.#takesImages) {
      notify(this.#imageLimits ? "Only a chat takes images." : "This model reads only text.");
      return;
    }
    const conversation = this.#conversation;
    this.#attaching = this.#attaching.then(async () => {
      const remarks = [];
      for (const file of files) remarks.push(await this.#addImage(conversation, file));
      if (remarks.some(Boolean)) notify(remarks.filter(Boolean).join(" "));
      this.#showImages();
      this.#onChange(conversation);
    });
  }

  /** Returns what the user should be told, if anything. */
  async #addImage(conversation, file) {
    const others = [...conversation.turns, conversation.draft].flatMap(({ images }) => images);
    try {
      const { image, isShrunk } = await readImage(file, this.#imageLimits, others);
      conversation.draft.images.push(image);
      return isShrunk ? `${file.name} was converted to a JPEG that fits the server’s limits.` : "";
    } catch (error) {
      return `${file.name} was not attached. ${error.message}`;
    }
  }

  #showImages() {
    const { images } = this.#conversation.draft;
    const items = images.map((image, index) => {
      const remove = () => {
        images.splice(index, 1);
        this.#showImages();
        this.#onChange();
        this.focus();
      };
      const removeButton = button("×", remove, { ariaLabel: `Remove ${image.name}` });
      return element("li", {}, thumbnail(image), removeButton);
    });
    $("attachments").replaceChildren(...items);
    $("attach").hidden = !this.#takesImages;
  }

  #fitHeight() {
    this.#message.style.height = "auto";
    if (this.#message.scrollHeight) this.#message.style.height = `${this.#message.scrollHeight}px`;
  }
}

// The page: it joins the controls to the conversations. One turn runs at a time.

import { describeModel, setKey } from "./api.js";
import { Columns } from "./columns.js";
import { Conversation } from "./conversation.js";
import { button } from "./dom.js";
import { explain } from "./problems.js";

const $ = (id) => document.getElementById(id);
const [message, settings, scroller] = [$("message"), $("settings"), $("scroller")];
const columns = new Columns($("columns"), $("compare"));
const conversations = {
  chat: new Conversation($("chat"), { isChat: true }),
  completion: new Conversation($("completion"), { isChat: false }),
};
const wideScreen = matchMedia("(width >= 60rem)"); // as in style.css

let conversation = conversations.chat;
let running = [];
let showsTokens = false;
let followsEnd = true;

// Sending

/** `takeText` is called only if the turn can start, so nothing that the user wrote is lost. */
async function send(takeText) {
  if (running.length || !$("pickers").reportValidity()) return;
  if (!settings.checkValidity()) {
    showSettings(true);
    settings.reportValidity();
    return;
  }
  const replies = (running = conversation.ask(takeText(), columns.list, readSettings()));
  for (const reply of replies) reply.showTokens(showsTokens);
  columns.fold();
  followsEnd = true;
  $("status").textContent = "Writing";
  showControls();
  focusMessage();
  await Promise.all(replies.map((reply) => reply.run(remedy)));
  running = [];
  $("status").textContent = replies.some((reply) => reply.error) ? "Failed" : "Finished";
  if (document.activeElement === $("stop")) focusMessage();
  showControls();
}

function readSettings() {
  const fields = {};
  for (const { name, type, value } of settings.elements) {
    if (value) fields[name] = type === "number" ? Number(value) : value;
  }
  fields.stop &&= fields.stop.split("\n").filter(Boolean).map((s) => s.replaceAll("\\n", "\n"));
  if (!showsTokens) delete fields.logprobs; // they cost time, which would show in the speeds
  return fields;
}

function takeMessage() {
  const text = message.value;
  message.value = "";
  fitMessage();
  return text;
}

function remedy(error) {
  if (error.code === "invalid_api_key") $("key-dialog").showModal();
  if (error.code !== "no_chat_template") return [];
  const complete = () => {
    const text = conversation.turns.at(-1).text;
    setMode("completion");
    send(() => text);
  };
  return [button("Use raw completion", complete)];
}

function stop() {
  for (const reply of running) reply.stop();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (message.value.trim()) send(takeMessage);
};
message.onkeydown = (event) => {
  // Safari ends a composition before the Enter that confirms it, and marks that key only by 229.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Escape") stop();
  if (event.key !== "Enter" || event.shiftKey) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = stop;
addEventListener("pagehide", stop);
$("regenerate").onclick = () => send(() => conversation.takeBack());
$("clear").onclick = () => {
  while (conversation.turns.length) conversation.takeBack();
  showControls();
  focusMessage();
};
for (const example of document.querySelectorAll(".examples button")) {
  example.onclick = () => send(() => example.textContent);
}

// The view

function showControls() {
  $("send").hidden = running.length > 0;
  $("stop").hidden = running.length === 0;
  $("clear").disabled = conversation.turns.length === 0;
  $("regenerate").disabled = $("clear").disabled || running.length > 0;
}

function setMode(mode) {
  conversation = conversations[mode];
  for (const other of Object.values(conversations)) other.node.hidden = other !== conversation;
  for (const radio of $("modes").querySelectorAll("input")) radio.checked = radio.value === mode;
  settings.elements.system.disabled = !conversation.isChat;
  message.placeholder = conversation.isChat ? "Message" : "The start of a text";
  showControls();
}

function showSettings(isOpen) {
  settings.hidden = !isOpen;
  $("show-settings").ariaExpanded = String(isOpen);
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function focusMessage() {
  // On a touch screen, focus would raise the keyboard over the reply.
  if (!matchMedia("(pointer: coarse)").matches) message.focus();
}

message.oninput = fitMessage;
$("modes").onchange = (event) => setMode(event.target.value);
$("show-settings").onclick = () => showSettings(settings.hidden);
wideScreen.onchange = () => showSettings(wideScreen.matches);
$("pickers").onsubmit = (event) => event.preventDefault();
$("token-view").onclick = () => {
  showsTokens = !showsTokens;
  $("token-view").ariaPressed = String(showsTokens);
  for (const { replies } of Object.values(conversations)) {
    for (const reply of replies) reply.showTokens(showsTokens);
  }
};

// The view follows a growing reply until the reader scrolls up, and again once they scroll down.
let lastScrollTop = 0;
scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 4) followsEnd = true;
  else if (scrollTop < lastScrollTop) followsEnd = false;
  lastScrollTop = scrollTop;
};
new ResizeObserver(() => {
  if (followsEnd && conversation.turns.length) scroller.scrollTop = scroller.scrollHeight;
}).observe($("transcript"));

// The server and its key

/** Returns the error, if there is one. */
async function connect() {
  try {
    const { name, contextLength, adapters } = await describeModel();
    $("model").textContent = $("model").title = name;
    columns.setAdapters(adapters);
    // The server refuses a limit that the context cannot hold.
    settings.elements.max_tokens.defaultValue = Math.min(512, Math.ceil(contextLength / 4));
    $("unready").hidden = true;
    return null;
  } catch (error) {
    $("unready").replaceChildren(...explain(error), button("Try again", connect));
    $("unready").hidden = false;
    remedy(error);
    return error;
  }
}

$("key-form").onsubmit = async (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  const error = await connect();
  $("key-problem").hidden = !error;
  if (error) {
    const isWrong = error.code === "invalid_api_key";
    const words = isWrong ? ["That key was not accepted."] : explain(error);
    $("key-problem").replaceChildren(...words);
    $("key").select();
    return;
  }
  $("key").value = "";
  $("key-dialog").close();
  const last = conversation.replies.at(-1);
  if (last?.error?.code === "invalid_api_key") send(() => conversation.takeBack());
};

$("unloaded").remove();
showSettings(wideScreen.matches);
connect();

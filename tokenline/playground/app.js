// The page: it joins the controls to the open conversation. Each conversation runs one turn at a
// time, and goes on while another is open.

import { Catalog } from "./catalog.js";
import { Columns } from "./columns.js";
import { Composer } from "./composer.js";
import { endReply, isRunning, newConversation, newTurn, titleOf } from "./conversation.js";
import { $, button } from "./dom.js";
import { download } from "./export.js";
import { Generation } from "./generation.js";
import { addReplies, requestOf } from "./history.js";
import { askForKey, setUpKeyDialog } from "./key-dialog.js";
import { Library } from "./library.js";
import { dismissOnSending, notify } from "./notice.js";
import { openPanel, setUpPanels, uncoverConversation } from "./panels.js";
import { explain, explainUnsaved } from "./problems.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";

const SAVE_WHILE_STREAMING_MS = 500;

let current = null; // the open conversation
const lastOfMode = new Map(); // mode -> the id of the conversation that was last open in it
const generations = new Map(); // running reply -> its Generation

const catalog = new Catalog(showCatalog);
const library = new Library({
  onChange: showLibrary,
  onOutdated: (conversation) => conversation === current && open(conversation.id),
  onCopied: (conversation) => {
    const text = "Another tab changed this conversation too, so this one is now a copy.";
    notify(text, { isLasting: true });
    if (conversation === current) history.replaceState(null, "", `#${current.id}`);
  },
});
const sidebar = new Sidebar({
  onRename: rename,
  onExport: async (id) => download(await library.get(id)),
  onDelete: remove,
});
const settings = new Settings(() => library.save(current));
const columns = new Columns(() => changed(current));
const composer = new Composer({
  onChange: (conversation = current) => library.save(conversation),
  onSend: sendDraft,
  onStop: () => stop(current),
});
const transcript = new Transcript({
  remedies,
  onResultChange: () => library.save(current, current.turns.length - 1),
  onSendResults: () => send({ isToolResults: true }),
});

// Sending

function canSend() {
  if (isRunning(current) || !columns.reportValidity()) return false;
  if (settings.isValid) return true;
  openPanel("settings");
  settings.pointAtProblem();
  return false;
}

function sendDraft() {
  if (!canSend()) return;
  const message = current.draft;
  current.draft = { text: "", images: [] };
  composer.show(current);
  send(message);
}

function send(message) {
  if (!canSend()) return;
  current.turns.push(newTurn(message));
  answerLastTurn(current);
}

function regenerate() {
  if (canSend()) answerLastTurn(current);
}

async function answerLastTurn(conversation) {
  const turn = conversation.turns.at(-1);
  const replies = addReplies(conversation, settings.read());
  if (!turn.replies.length) conversation.turns.pop(); // results for a column that is gone
  const ends = replies.map((reply) => runReply(conversation, turn, reply));
  dismissOnSending();
  columns.fold();
  transcript.followEnd();
  changed(conversation, conversation.turns.length - 1);
  composer.focus();
  $("status").textContent = "Writing";
  await Promise.all(ends);
  const errors = replies.map((reply) => reply.error).filter(Boolean);
  $("status").textContent = errors.length ? "Failed" : "Finished";
  if (errors.some(({ code }) => code === "invalid_api_key")) askForKey();
  else if (errors.length || catalog.error) catalog.refresh();
}

async function runReply(conversation, turn, reply) {
  const generation = new Generation(reply, requestOf(conversation, turn, reply));
  const turnIndex = conversation.turns.length - 1;
  let saveTimer = null;
  generations.set(reply, generation);
  await generation.run(() => {
    transcript.update(reply, generation.phase);
    saveTimer ??= setTimeout(() => {
      saveTimer = null;
      library.save(conversation, turnIndex);
    }, SAVE_WHILE_STREAMING_MS);
  });
  clearTimeout(saveTimer);
  generations.delete(reply);
  endReply(turn, reply);
  changed(conversation, turnIndex);
}

function stop({ turns }) {
  for (const reply of turns.at(-1)?.replies ?? []) generations.get(reply)?.stop();
}

function remedies(error) {
  if (error.code !== "no_chat_template") return [];
  const complete = () => {
    const { text } = current.turns.at(-1);
    show(library.add(newConversation({ ...current, mode: "completion" })));
    send({ text });
  };
  return [button("Use raw completion", complete)];
}

// Changes that can be undone

function clear() {
  const conversation = current;
  stop(conversation);
  const before = { mode: conversation.mode, turns: conversation.turns.splice(0) };
  changed(conversation, 0);
  composer.focus();
  const restore = () => Object.assign(conversation, before);
  offerUndo("The conversation was cleared.", conversation, restore);
}

/** Takes the last message back into the composer, in front of any draft. */
function editLastMessage() {
  const conversation = current;
  const { draft, mode } = conversation;
  const index = conversation.turns.findLastIndex((turn) => !turn.isToolResults);
  const turns = conversation.turns.splice(index);
  conversation.draft = {
    text: [turns[0].text, draft.text].filter(Boolean).join("\n\n"),
    images: [...turns[0].images, ...draft.images],
  };
  composer.show(conversation);
  changed(conversation, index);
  composer.focus();
  offerUndo("Your last message is back in the box.", conversation, () => {
    conversation.turns.push(...turns);
    Object.assign(conversation, { draft, mode });
  });
}

async function remove(id) {
  const conversation = await library.get(id);
  if (!conversation) return;
  stop(conversation);
  library.remove(conversation);
  if (conversation === current) show(library.add(newConversation(current)));
  offerUndo(`“${titleOf(conversation)}” was deleted.`, conversation);
}

function offerUndo(text, conversation, restore = () => {}) {
  const undo = () => {
    restore();
    show(library.add(conversation));
    library.save(conversation, 0);
  };
  notify(text, { undo });
}

// Choosing a conversation

/** With an id that is not stored, it starts a conversation with the latest one's settings. */
async function open(id) {
  const stored = id && (await library.get(id));
  const model = current ?? library.entries[0];
  show(stored || library.add(newConversation(model)));
}

function startConversation() {
  history.pushState(null, "");
  show(library.add(newConversation(current)));
  uncoverConversation();
  composer.focus();
}

/** A conversation has one mode, so the other mode is another conversation. */
async function setMode(mode) {
  const earlier = lastOfMode.has(mode) && (await library.get(lastOfMode.get(mode)));
  if (earlier && earlier.mode === mode) return show(earlier);
  if (current.turns.length || current.draft.images.length) {
    return show(library.add(newConversation({ ...current, mode })));
  }
  current.mode = mode;
  show(current);
  library.save(current);
}

async function rename(id, name) {
  const conversation = await library.get(id);
  if (conversation) library.save(Object.assign(conversation, { name }));
}

// The view

function show(conversation) {
  current = conversation;
  lastOfMode.set(current.mode, current.id);
  history.replaceState(null, "", `#${current.id}`); // so that each tab reloads its own
  for (const part of [columns, settings, composer]) part.show(current);
  showTurns();
  showLibrary();
}

function changed(conversation, firstChangedTurn) {
  library.save(conversation, firstChangedTurn);
  if (conversation === current) showTurns();
}

function showTurns() {
  transcript.show(current);
  const isBusy = isRunning(current);
  if (!isBusy && document.activeElement === $("stop")) composer.focus();
  // Send and Stop each keep a place of their own, so a second click never lands on the other.
  $("send").disabled = isBusy;
  $("stop").disabled = !isBusy;
  $("clear").disabled = current.turns.length === 0;
  $("regenerate").disabled = $("edit").disabled = isBusy || current.turns.length === 0;
  $("token-view").ariaPressed = String(current.showsTokens);
  for (const radio of $("modes").querySelectorAll("input")) {
    radio.checked = radio.value === current.mode;
  }
}

function showLibrary() {
  sidebar.show(library.entries, current?.id);
  $("conversations").ariaBusy = String(library.isBusy);
  const words = library.error ? explainUnsaved(library.error) : "";
  if ($("unsaved").textContent !== words) $("unsaved").textContent = words;
}

function showCatalog() {
  const { model, error } = catalog;
  $("unready").hidden = !error;
  if (error) {
    const remedy =
      error.code === "invalid_api_key"
        ? button("Enter the key", askForKey)
        : button("Try again", () => catalog.refresh());
    const words = explain(error);
    // An alert is read out each time that it is written.
    const text = [...words, remedy].map((node) => node.textContent).join("");
    if ($("unready").textContent !== text) $("unready").replaceChildren(...words, remedy);
    return;
  }
  $("model").textContent = $("model").title = model.name;
  columns.offer(model.adapters);
  composer.allowImages(model.imageLimits);
  settings.fitContext(model.contextLength);
}

// The start

$("unloaded").remove();
setUpPanels();
await library.refresh();
await open(location.hash.slice(1) || library.entries[0]?.id);
document.body.inert = false; // what was typed before now would have been overwritten
composer.focus();

$("regenerate").onclick = regenerate;
$("edit").onclick = editLastMessage;
$("clear").onclick = clear;
$("new-conversation").onclick = startConversation;
$("conversation-list").onclick = ({ target }) => target.closest("a") && uncoverConversation();
$("modes").onchange = ({ target }) => setMode(target.value);
$("pickers").addEventListener("focusin", () => catalog.refresh());
$("token-view").onclick = () => {
  current.showsTokens = !current.showsTokens;
  changed(current);
};
for (const example of document.querySelectorAll(".examples button")) {
  example.onclick = () => send({ text: example.textContent });
}
addEventListener("hashchange", () => open(location.hash.slice(1)));
addEventListener("pagehide", () => generations.forEach((generation) => generation.stop()));
setUpKeyDialog({
  check: () => catalog.refresh().then(() => catalog.error),
  onAccepted: () => {
    const needsKey = (reply) => (reply.regenerateError ?? reply.error)?.code === "invalid_api_key";
    if (current.turns.at(-1)?.replies.some(needsKey)) regenerate();
  },
});

await catalog.refresh();
if (catalog.error?.code === "invalid_api_key") askForKey();

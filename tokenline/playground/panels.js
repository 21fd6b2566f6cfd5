// The two side panels. On a narrow screen, one at a time takes the conversation's place.

import { $ } from "./dom.js";

const narrowScreen = matchMedia("(width < 60rem)"); // as in style.css
const OPEN_AT_FIRST = {
  settings: matchMedia("(width >= 60rem)"),
  conversations: matchMedia("(width >= 80rem)"),
};

function setOpen(id, isOpen) {
  $(id).hidden = !isOpen;
  $(`show-${id}`).ariaExpanded = String(isOpen);
}

export function uncoverConversation() {
  if (narrowScreen.matches) for (const id in OPEN_AT_FIRST) setOpen(id, false);
}

export function openPanel(id) {
  uncoverConversation();
  setOpen(id, true);
}

export function setUpPanels() {
  for (const [id, hasRoom] of Object.entries(OPEN_AT_FIRST)) {
    $(`show-${id}`).onclick = () => ($(id).hidden ? openPanel(id) : setOpen(id, false));
    hasRoom.onchange = () => setOpen(id, hasRoom.matches);
    setOpen(id, hasRoom.matches);
  }
}

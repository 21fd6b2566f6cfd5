// The one line in which the page says what just happened, with Undo where that makes sense.

import { $, button, element } from "./dom.js";

let outlastsSending = false;

/** Sending a message dismisses the notice, unless it `isLasting`. */
export function notify(text, { undo = null, isLasting = false } = {}) {
  outlastsSending = isLasting;
  const undoOnce = () => {
    dismissNotice();
    undo();
  };
  $("notice").replaceChildren(
    element("span", {}, text),
    ...(undo ? [button("Undo", undoOnce)] : []),
    button("×", dismissNotice, { className: "quiet", ariaLabel: "Dismiss" }),
  );
}

/** What was taken away can no longer be put back once a turn has been added. */
export function dismissOnSending() {
  if (!outlastsSending) dismissNotice();
}

function dismissNotice() {
  $("notice").replaceChildren();
}

// The dialog that asks for the API key.

import { setKey } from "./api.js";
import { $ } from "./dom.js";
import { explain } from "./problems.js";

export const askForKey = () => $("key-dialog").showModal();

/** `check()` tries the new key, and resolves to an error or null. */
export function setUpKeyDialog({ check, onAccepted }) {
  $("key-form").onsubmit = async (event) => {
    event.preventDefault();
    setKey($("key").value.trim());
    const error = await check();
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
    onAccepted();
  };
}

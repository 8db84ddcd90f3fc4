// The API key. It lives in this variable alone: it is never stored or copied.

import { byId } from "./dom.js";

let key = "";
let asking = null; // Requests that are refused together share one dialog.

export const hasKey = () => key !== "";

export const keyHeader = () => (key ? { Authorization: `Bearer ${key}` } : {});

/** Resolves to whether a key was given. */
export function askForKey() {
  return (asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    byId("key-note").textContent = key ? "The server refused that key." : "It is kept in this page’s memory only.";
    dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "use";
      key = given ? byId("key").value.trim() : "";
      byId("key").value = "";
      asking = null;
      resolve(given);
    };
    dialog.showModal();
  }));
}

// Calls to the server's public routes. Paths are relative, so the page works behind a prefix.

import { byId } from "./dom.js";

let key = "";

export const hasKey = () => key !== "";

/** Resolves to whether a key was given. */
function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-note").textContent = key ? "The server refused that key." : "It is kept in this page’s memory only.";
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    const closed = () => {
      const given = dialog.returnValue === "use";
      if (given) key = byId("key").value.trim();
      resolve(given);
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}

async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const request = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const response = await fetch(path, request).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey())) return send(path, body, signal);
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
}

export const call = async (path, body, signal) => (await send(path, body, signal)).json();

/** The JSON of each server-sent event. */
export async function* events(path, body, signal) {
  const reader = (await send(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const whole = (unread + part.value).split("\n");
    unread = whole.pop();
    for (const data of whole.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The stream broke off.");
}

// Keeps the record in localStorage. It never writes over what it has not read, and says when it cannot write.

import { button, element } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { VERSION, adopt, isSound, record } from "./record.js";

const KEY = "trueodds.playground";
const DELAY = 500; // Milliseconds. A stream changes the record with every token.

let known = null; // The stored text that this page may replace.
let unsaved = false;
let timer = null;

export function load() {
  guarded(() => {
    const stored = localStorage.getItem(KEY);
    if (stored === null) return;
    if (!isSound(parsed(stored))) return warnOfUnreadable(stored);
    adopt(parsed(stored));
    known = stored;
  });
  addEventListener("storage", ({ key }) => [KEY, null].includes(key) && guarded(mayWrite));
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save);
}

export function saveSoon() {
  unsaved = true;
  timer ??= setTimeout(save, DELAY);
}

/** Returns whether everything is saved. */
export function saveNow() {
  save();
  return !unsaved;
}

/** Removes what is stored, and starts the page afresh. */
export function forget() {
  guarded(() => localStorage.removeItem(KEY));
  reopen();
}

function reopen() {
  unsaved = false;
  location.reload();
}

function save() {
  clearTimeout(timer);
  timer = null;
  guarded(() => {
    if (!unsaved || !mayWrite()) return;
    const text = JSON.stringify(record);
    localStorage.setItem(KEY, text);
    [known, unsaved] = [text, false];
    dismiss("storage");
  });
}

function overwrite() {
  [known, unsaved] = [localStorage.getItem(KEY), true];
  save();
}

function mayWrite() {
  const stored = localStorage.getItem(KEY);
  if (stored === known) return true;
  if (stored === null || isSound(parsed(stored))) warnOfOtherTab();
  else warnOfUnreadable(stored);
  return false;
}

function guarded(action) {
  try {
    action();
  } catch (error) {
    warnOfRefusal(error);
  }
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function warnOfUnreadable(stored) {
  const cause = parsed(stored)?.version > VERSION ? "is from a newer version of trueodds" : "is damaged";
  const href = URL.createObjectURL(new Blob([stored], { type: "application/json" }));
  notify(
    "storage",
    `The saved conversation ${cause}, and cannot be opened. It is left as it is, so nothing new is saved.`,
    element("a", { href, download: "trueodds-playground.json" }, "Download it"),
    button("Replace it", null, overwrite),
  );
}

function warnOfOtherTab() {
  notify(
    "storage",
    "Another browser tab has changed the saved conversation, so this one is no longer saved.",
    button("Open that one here", null, reopen),
    button("Save this one instead", null, overwrite),
  );
}

function warnOfRefusal(error) {
  const full = error.name === "QuotaExceededError";
  const cause = full ? "The browser’s storage is full (Forget everything empties it)" : "The browser forbids storage";
  notify("storage", `${cause}, so a reload will lose what is new here.`);
}

// Copies a snippet, and shows what was copied.

import { byId, element } from "./dom.js";

async function copy({ text, note = "" }) {
  const box = byId("snippet");
  box.value = text;
  byId("snippet-note").textContent = note;
  let copied = await navigator.clipboard?.writeText(text).then(
    () => true,
    () => false,
  );
  // A page on plain HTTP beyond localhost has no navigator.clipboard, but may still copy what is selected.
  if (!copied) {
    const focused = document.activeElement;
    box.focus();
    box.select();
    copied = document.execCommand("copy");
    if (copied) focused.focus();
  }
  byId("snippet-title").textContent = copied ? "Copied" : "Select and copy";
}

/** Copies the first of the `snippets`, and offers the others. Each has a name, a text and maybe a note. */
export function offer(snippets) {
  const choices = snippets.map((snippet, at) => {
    const input = element("input", { type: "radio", name: "snippet", checked: !at, onchange: () => copy(snippet) });
    return element("label", { className: "check" }, input, snippet.name);
  });
  byId("snippet-choices").replaceChildren(...(choices.length > 1 ? choices : []));
  byId("snippet-title").textContent = "Copying";
  byId("snippet-dialog").showModal();
  return copy(snippets[0]);
}

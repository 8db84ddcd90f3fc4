// Ties the tabs, the buttons and the replies together. One request runs at a time.

import { call } from "./api.js";
import { byId, element, showError } from "./dom.js";
import { closeInspector, inspect } from "./inspector.js";
import { scoreLabels, scoreRequest } from "./labels.js";
import { Reply } from "./reply.js";
import { biasOf, changeSeed, samplingFields, setBias, showProcessors } from "./settings.js";
import { asCurl, asPython, offer } from "./snippets.js";

const BOOST = 3;

const turns = { chat: [], complete: [], score: [] }; // Each has the user's text, the reply and a node.
let model;
let running = null;

const tab = () => document.querySelector("[name=tab]:checked").value;

function refresh() {
  for (const node of document.querySelectorAll("[data-tabs]")) node.hidden = !node.dataset.tabs.split(" ").includes(tab());
  byId("stop").disabled = !running;
  byId("again").disabled = byId("reseed").disabled = turns[tab()].length === 0;
  byId("output").ariaBusy = String(Boolean(running));
}

function reset() {
  running?.abort();
  closeInspector();
  byId("error").textContent = byId("status").textContent = "";
  refresh();
}

async function run(job) {
  reset();
  const own = (running = new AbortController());
  const started = performance.now();
  refresh();
  try {
    const { usage, reason } = await job(own.signal);
    const facts = [
      `${usage.prompt_tokens} tokens in (${usage.prompt_tokens_details.cached_tokens} cached)`,
      ...(reason ? [`${usage.completion_tokens} out`, `ended by ${reason}`] : []),
      `${((performance.now() - started) / 1000).toFixed(2)} s`,
    ];
    byId("status").textContent = facts.join(" · ");
  } catch (error) {
    showError(error);
  } finally {
    if (running === own) running = null;
    refresh();
  }
}

/** Drops the turns after `reply`, which answered a text that is about to change. */
function cutAfter(reply) {
  const own = turns[tab()];
  for (const { node } of own.splice(own.findIndex((turn) => turn.reply === reply) + 1)) node.remove();
}

function rewrite(reply) {
  cutAfter(reply);
  return run((signal) => reply.write(samplingFields(), signal));
}

function choose(reply, index) {
  // The button that was pressed goes away, so the keyboard's place moves to the token.
  const steer = (change) => async (token) => {
    await change(token);
    if (document.activeElement === document.body) reply.tokens[Math.min(index, reply.tokens.length - 1)]?.node.focus();
  };
  const bias = (token, value) => {
    setBias(token.id, token.text, value);
    return rewrite(reply);
  };
  inspect(reply, index, {
    boost: steer((token) => bias(token, Math.max(0, biasOf(token.id)) + BOOST)),
    ban: steer((token) => bias(token, -100)),
    branch: steer((token) => {
      cutAfter(reply);
      return run((signal) => reply.branch(index, token, samplingFields(), signal));
    }),
  }).catch(showError);
}

function nextRequest() {
  if (tab() === "complete") return { path: "v1/completions", body: { model, prompt: byId("prompt").value } };
  const system = byId("system").value;
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.chat.flatMap(({ text, reply }) => [
      { role: "user", content: text },
      { role: "assistant", content: reply.text },
    ]),
    { role: "user", content: byId("message").value },
  ];
  return { path: "v1/chat/completions", body: { model, messages } };
}

function clear() {
  for (const { node } of turns[tab()].splice(0)) node.remove();
  reset();
}

async function start() {
  if (tab() === "score") return run(scoreLabels);
  const [chat, own] = [tab() === "chat", turns[tab()]];
  const input = byId(chat ? "message" : "prompt");
  if (!input.value) return input.focus();
  if (!chat) clear();
  const [text, reply] = [input.value, new Reply(nextRequest(), choose)];
  const node = element("div", { className: "turn" }, element("span", { className: "said" }, text), reply.node);
  own.push({ text, reply, node });
  byId(`${tab()}-turns`).append(node);
  node.scrollIntoView({ block: "nearest" });
  if (chat) input.value = "";
  await rewrite(reply);
  // A refused turn leaves no gap in the history, and its text goes back to be mended.
  if (!reply.tokens.length && !running && own.at(-1)?.reply === reply) {
    own.pop().node.remove();
    input.value ||= text;
    refresh();
  }
}

/** What Run would send; or, once a chat message is sent, what Redo would. */
function currentRequest() {
  if (tab() === "score") return scoreRequest();
  const sent = tab() === "chat" && !byId("message").value && turns.chat.at(-1);
  const { path, body } = sent ? sent.reply.request : nextRequest();
  const fields = samplingFields();
  const logprobs = "messages" in body && { logprobs: true, top_logprobs: fields.logprobs };
  return { path, body: { ...body, ...fields, ...logprobs } };
}

const copy = (write) => () => Promise.resolve().then(() => offer(write(currentRequest()))).catch(showError);
const redo = () => rewrite(turns[tab()].at(-1).reply);

byId("tabs").onchange = reset;
byId("stop").onclick = () => running?.abort();
byId("again").onclick = redo;
byId("reseed").onclick = () => {
  changeSeed();
  redo();
};
byId("clear").onclick = clear;
byId("copy-curl").onclick = copy(asCurl);
byId("copy-python").onclick = copy(asPython);
byId("prompt-form").onsubmit = (event) => {
  event.preventDefault();
  start();
};
document.onkeydown = (event) => {
  const sends = event.ctrlKey || event.metaKey || (event.target.id === "message" && !event.shiftKey);
  if (event.key === "Enter" && sends && !event.isComposing) {
    event.preventDefault();
    start();
  }
};

refresh();
try {
  byId("model").textContent = model = (await call("v1/models")).data[0].id;
  showProcessors((await call("v1/logits_processors")).data);
} catch (error) {
  showError(error);
}

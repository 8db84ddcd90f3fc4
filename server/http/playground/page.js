// Ties the controls to the record and its views. Each tab runs one request at a time, whichever tab is shown.

import { offer } from "./clipboard.js";
import { snippetsOf } from "./copies.js";
import { byId, element } from "./dom.js";
import { bind, setField } from "./fields.js";
import { closeInspector, enterInspector, inspect, revealInspector } from "./inspector.js";
import { drawScores, scoreLabels } from "./labels.js";
import { Problem, clearErrors, dismiss, notify, showError } from "./notices.js";
import { addBranch, clear, pathOf, record, undoClear } from "./record.js";
import { writeReply } from "./reply.js";
import { again, draftBranch } from "./requests.js";
import { refreshServed, served, whyForeign, whyUnusable } from "./served.js";
import { biasOf, changeSeed, drawServedSettings, drawSettings, setBias, setBiases } from "./settings.js";
import { asCurl, asPython } from "./snippets.js";
import { forget, load, saveNow, saveSoon } from "./storage.js";
import { Transcript } from "./transcript.js";

const BOOST = 3;

const running = {}; // By tab: a request's controller, and the promise of its end.
const statuses = {};
const transcripts = {};

function draw() {
  const { tab } = record;
  for (const node of document.querySelectorAll("[data-tabs]"))
    node.hidden = !node.dataset.tabs.split(" ").includes(tab);
  const unusable = served && whyUnusable(tab);
  if (unusable) notify("model", unusable, element("a", { href: "docs" }, "See the API"));
  else dismiss("model");
  const { next, cleared } = record[tab] ?? {};
  byId("run").disabled = byId("copy-curl").disabled = byId("copy-python").disabled = Boolean(unusable);
  byId("again").disabled = byId("reseed").disabled = !next || Boolean(unusable);
  byId("stop").disabled = !running[tab];
  byId("clear").disabled = !next;
  byId("undo-clear").hidden = !cleared;
  byId("output").ariaBusy = String(Boolean(running[tab]));
  byId("status").textContent = statuses[tab] ?? "";
  transcripts[tab]?.draw();
}

/** After a change of which branches are shown. */
function redraw() {
  closeInspector();
  saveSoon();
  draw();
}

async function connect(signal) {
  await refreshServed(signal);
  drawServedSettings();
  draw();
}

/** Stops the tab's request, and then runs `job`, which gets a signal and resolves to its usage. */
function run(tab, job) {
  const [earlier, controller] = [running[tab], new AbortController()];
  earlier?.controller.abort();
  const work = async () => {
    await earlier?.ended;
    const started = performance.now();
    let status = "";
    try {
      await connect(controller.signal);
      if (!whyUnusable(tab)) status = statusOf(await job(controller.signal), performance.now() - started);
    } catch (error) {
      showError(error);
    }
    controller.abort(); // A stream that failed here may still be open.
    if (running[tab].controller === controller) [running[tab], statuses[tab]] = [null, status];
    saveSoon();
    draw();
  };
  clearErrors();
  [running[tab], statuses[tab]] = [{ controller, ended: work() }, "Running…"];
  draw();
}

function statusOf(usage, milliseconds) {
  if (!usage) return "";
  const { prompt_tokens: read, prompt_tokens_details: details, completion_tokens: written } = usage;
  const facts = [`${read} tokens in (${details.cached_tokens} cached)`, ...(written ? [`${written} out`] : [])];
  return [...facts, `${(milliseconds / 1000).toFixed(2)} s`].join(" · ");
}

/** `plan` gives what `draftBranch` needs. The conversation changes only once the server has accepted the request. */
function write(tab, plan, accepted = () => {}) {
  run(tab, async (signal) => {
    const wanted = plan();
    const parent = wanted.earlier.at(-1) ?? record[tab];
    const branch = await draftBranch(tab, wanted, signal);
    return writeReply(branch, signal, {
      accepted() {
        addBranch(parent, branch);
        redraw();
        transcripts[tab].draw({ reveal: true });
        accepted();
      },
      grown() {
        saveSoon();
        transcripts[tab].draw();
      },
    });
  });
}

function start() {
  const { tab } = record;
  if (tab === "score") return run(tab, scoreLabels);
  const input = byId(tab === "chat" ? "message" : "prompt");
  const said = input.value;
  if (!said) return input.focus();
  if (tab === "complete") return write(tab, () => ({ earlier: [], said }));
  const emptyBox = () => input.value.startsWith(said) && setField(input, input.value.slice(said.length));
  const earlier = pathOf(record.chat);
  write(tab, () => ({ earlier, said }), emptyBox);
}

function redo() {
  const path = pathOf(record[record.tab]);
  write(record.tab, () => again(path.at(-1), path.slice(0, -1)));
}

function choose(tab, depth, index, { reveal }) {
  const path = pathOf(record[tab]);
  const [earlier, branch] = [path.slice(0, depth), path[depth]];
  const place = { tab, depth, index, branch };
  const actions = {
    connect,
    boost: ({ id }, label) =>
      steer(place, () => {
        setBias(id, label, Math.max(0, biasOf(id)) + BOOST);
        return again(branch, earlier);
      }),
    ban: ({ id }, label) =>
      steer(place, () => {
        setBias(id, label, -100);
        // No bias reaches a given token.
        return again(branch, earlier, id === branch.tokens[index].id ? index : Infinity);
      }),
    pick: (token) =>
      steer(place, () => ({ ...again(branch, earlier), given: [...branch.tokens.slice(0, index), token] })),
  };
  inspect(transcripts[tab].tokenNode(depth, index), branch, index, actions);
  if (reveal) revealInspector();
}

/** Writes the branch anew by `plan`. If the server does not take the request, the biases are as they were. */
async function steer({ tab, depth, index, branch }, plan) {
  let biases = null;
  const checked = () => {
    if (whyForeign(branch)) throw new Problem(whyForeign(branch));
    biases = structuredClone(record.biases);
    return plan();
  };
  write(tab, checked, () => (biases = null));
  await running[tab].ended;
  if (biases) setBiases(biases);
  // The button that was pressed goes away, so the keyboard's place moves to the token.
  if (document.activeElement !== document.body) return;
  const last = pathOf(record[tab])[depth]?.tokens.length - 1;
  transcripts[tab].tokenNode(depth, Math.min(index, last))?.focus({ preventScroll: true });
}

async function copy(language) {
  clearErrors();
  try {
    if (!served) await connect();
    await offer(await snippetsOf(record.tab, language));
  } catch (error) {
    showError(error);
  }
}

function showTab(tab) {
  record.tab = tab;
  closeInspector();
  clearErrors();
  draw();
  transcripts[tab]?.scrollToEnd();
}

load();
for (const control of document.querySelectorAll("main [name]")) bind(control);
byId("system").closest("details").open = Boolean(record.fields.system);
drawSettings();
drawScores();
for (const tab of ["chat", "complete"]) {
  transcripts[tab] = new Transcript(byId(`${tab}-turns`), record[tab], {
    choose: (...place) => choose(tab, ...place),
    enter: enterInspector,
    show(turn, index) {
      turn.shown = index;
      redraw();
    },
  });
}
document.querySelector(`[name=tab][value=${record.tab}]`).checked = true;
showTab(record.tab);

// This saves nothing, or a glance from a second browser tab would stop the first from saving.
byId("tabs").onchange = ({ target }) => showTab(target.value);
byId("stop").onclick = () => running[record.tab]?.controller.abort();
byId("again").onclick = redo;
byId("reseed").onclick = () => {
  changeSeed();
  redo();
};
byId("clear").onclick = () => {
  running[record.tab]?.controller.abort();
  clear(record[record.tab]);
  statuses[record.tab] = "";
  redraw();
  byId("undo-clear").focus();
};
byId("undo-clear").onclick = () => {
  undoClear(record[record.tab]);
  redraw();
};
byId("forget").onclick = () => byId("forget-dialog").showModal();
byId("forget-confirm").onclick = forget;
byId("copy-curl").onclick = () => copy(asCurl);
byId("copy-python").onclick = () => copy(asPython);
byId("prompt-form").onsubmit = (event) => {
  event.preventDefault();
  start();
};
document.onkeydown = (event) => {
  const sends = event.ctrlKey || event.metaKey || (event.target.id === "message" && !event.shiftKey);
  if (event.key === "Enter" && sends && !event.isComposing && !event.target.closest("dialog")) {
    event.preventDefault();
    start();
  }
};
addEventListener("beforeunload", (event) => {
  if (!saveNow()) return event.preventDefault(); // The browser then asks.
  // It cuts a stream as it leaves the page, which is no fault of the server's.
  for (const request of Object.values(running)) request?.controller.abort();
});

connect().catch(showError);

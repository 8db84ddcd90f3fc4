// A token's alternatives: the model's raw odds beside those that the draw really had.

import { call } from "./api.js";
import { bar, button, byId, cell, element, spelled, table, visible } from "./dom.js";
import { served, whyForeign } from "./served.js";
import { bytesOfSpelling, labelOf } from "./text.js";

const CUT = -9999;
const STALE = "Drawn under another system prompt or adapter. Raw is under this reply’s.";

let shown = null; // The token's node, the request for its raw odds, and the promise of its table.

export function closeInspector() {
  shown?.request.abort();
  shown?.node.setAttribute("aria-selected", "false");
  shown = null;
  byId("token-facts").textContent = "";
  byId("alternatives").replaceChildren();
}

/** `actions` has connect, boost, ban and pick. The last three get the token as it would stand here, and its label. */
export function inspect(node, branch, index, actions) {
  if (shown?.node === node && !shown.failed) return;
  shown?.request.abort();
  shown?.node.setAttribute("aria-selected", "false");
  node.setAttribute("aria-selected", "true");
  // The last table stays, so that the page does not jump, but its buttons would steer another token.
  byId("alternatives").inert = true;
  const own = (shown = { node, request: new AbortController() });
  const show = (content) => {
    if (shown !== own) return;
    byId("alternatives").replaceChildren(content);
    byId("alternatives").inert = false;
  };
  own.drawn = alternatives(branch, index, actions, own.request.signal).then(show, (error) => {
    own.failed = true;
    show(element("p", { className: "quiet", role: "alert" }, error.message));
  });
  const { kept, entropy, stale } = branch.tokens[index];
  const count = `${kept.toLocaleString("en")} ${kept === 1 ? "token" : "tokens"} kept by the filters`;
  byId("token-facts").textContent = stale ? STALE : `${count} · entropy ${entropy.toFixed(2)} nats`;
}

/** On a small screen the table lies below the fold. Its first rows come into view, and the reply stays there. */
export async function revealInspector() {
  await shown?.drawn;
  const rows = byId("alternatives").querySelectorAll("tbody tr");
  (rows[1] ?? byId("alternatives")).scrollIntoView({ block: "nearest" });
}

/** Takes the keyboard to the table, past any later replies. Escape takes it back. */
export async function enterInspector() {
  await shown?.drawn;
  byId("alternatives").querySelector("button")?.focus();
}

byId("alternatives").onkeydown = ({ key }) => {
  if (key === "Escape") shown?.node.focus();
};

async function alternatives(branch, index, actions, signal) {
  if (!served) await actions.connect(signal);
  const foreign = whyForeign(branch);
  if (foreign) throw new Error(`${foreign} Redo writes the last reply anew.`);

  // The prefix is cached, so scoring the alternatives as labels costs one row of logits.
  const [token, before] = [branch.tokens[index], branch.tokens.slice(0, index)];
  const options = [...new Map([...token.alternatives, [token.id, token.logprob]])];
  const prompt = [...branch.promptIds, ...before.map(({ id }) => id)];
  const body = { model: branch.request.body.model, prompt, continuations: options.map(([id]) => [id]) };
  const { data } = await call("v1/logprobs", body, signal);

  const candidates = options.map(([id, logprob], at) => {
    const own = { id, logprob, bytes: bytesOfSpelling(data[at].tokens[0]), ends: served.endIds.includes(id) };
    return { candidate: { ...token, ...own, picked: true }, raw: data[at].logprob };
  });
  candidates.sort((one, other) => other.candidate.logprob - one.candidate.logprob || other.raw - one.raw);
  const rows = candidates.map(({ candidate, raw }) =>
    row(candidate, labelOf(candidate, before), raw, candidate.id === token.id, actions),
  );
  return table(["Token", "Raw", "Processed", "Steer"], rows);
}

function row(candidate, label, raw, taken, { boost, ban, pick }) {
  const { id, logprob, stale } = candidate;
  const missing = stale ? "not known" : logprob <= CUT && "cut by the filters";
  const steering = [
    button("Boost", `Boost ${visible(label)}`, () => boost(candidate, label)),
    button("Ban", `Ban ${visible(label)}`, () => ban(candidate, label)),
    button("Continue", `Continue from ${visible(label)}`, () => pick(candidate)),
  ];
  return element(
    "tr",
    { className: taken ? "taken" : "", ariaCurrent: String(taken) },
    element("th", { scope: "row", title: `Token ${id}` }, spelled(label)),
    cell(bar(Math.exp(raw), "raw")),
    cell(missing ? element("span", { className: "cut" }, missing) : bar(Math.exp(logprob), "processed")),
    element("td", { className: "steer" }, ...steering),
  );
}

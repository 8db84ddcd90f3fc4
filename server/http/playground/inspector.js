// A token's alternatives: the model's raw odds beside those that the draw really had.

import { call } from "./api.js";
import { bar, button, byId, cell, element, spelled, table, visible } from "./dom.js";

const CUT = -9999;

let shown = null; // The token, and the request for its raw odds.

export function closeInspector() {
  shown?.request.abort();
  shown?.token.node.setAttribute("aria-selected", "false");
  shown = null;
  byId("token-facts").textContent = "";
  byId("alternatives").replaceChildren();
}

/** `actions` has boost, ban and branch. Each is called with the token as it would stand at this place. */
export async function inspect(reply, index, actions) {
  const token = reply.tokens[index];
  if (shown?.token === token) return;
  shown?.request.abort();
  shown?.token.node.setAttribute("aria-selected", "false");
  shown = { token, request: new AbortController() };
  token.node.setAttribute("aria-selected", "true");

  // The prefix is cached, so scoring the alternatives as labels costs one row of logits.
  const options = new Map([...token.alternatives, token].map(({ id, logprob }) => [id, logprob]));
  const body = { prompt: reply.idsBefore(index), continuations: [...options.keys()].map((id) => [id]) };
  const { data } = await call("v1/logprobs", body, shown.request.signal);

  const candidates = [...options].map(([id, logprob], at) => {
    return { ...token, id, logprob, text: data[at].tokens[0], raw: data[at].logprob };
  });
  candidates.sort((one, other) => other.logprob - one.logprob || other.raw - one.raw);
  const rows = candidates.map((candidate) => row(candidate, candidate.id === token.id, actions));
  byId("alternatives").replaceChildren(table(["Token", "Raw", "Processed", "Steer"], rows));
  const kept = `${token.kept.toLocaleString("en")} ${token.kept === 1 ? "token" : "tokens"} kept by the filters`;
  byId("token-facts").textContent = `${kept} · entropy ${token.entropy.toFixed(2)} nats`;
}

function row(candidate, taken, { boost, ban, branch }) {
  const { text, id, raw, logprob } = candidate;
  const cut = element("span", { className: "cut" }, "cut by the filters");
  const steering = [
    button("Boost", `Boost ${visible(text)}`, () => boost(candidate)),
    button("Ban", `Ban ${visible(text)}`, () => ban(candidate)),
    button("Continue", `Continue from ${visible(text)}`, () => branch(candidate)),
  ];
  return element(
    "tr",
    { className: taken ? "taken" : "", ariaCurrent: String(taken) },
    element("th", { scope: "row", title: `Token ${id}` }, spelled(text)),
    cell(bar(Math.exp(raw), "raw")),
    cell(logprob <= CUT ? cut : bar(Math.exp(logprob), "processed")),
    element("td", { className: "steer" }, ...steering),
  );
}

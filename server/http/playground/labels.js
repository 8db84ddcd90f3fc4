// The tab that scores labels.

import { call } from "./api.js";
import { bar, byId, cell, element, lines, spelled, table } from "./dom.js";

export function scoreRequest() {
  const [context, kind] = [byId("context").value, byId("context-kind").value];
  const continuations = lines(byId("labels").value).map((label) => (kind === "spaced" ? ` ${label}` : label));
  const input = kind === "chat" ? { messages: [{ role: "user", content: context }] } : { prompt: context };
  return { path: "v1/logprobs", body: { ...input, continuations } };
}

export async function scoreLabels(signal) {
  const { path, body } = scoreRequest();
  const { data, usage } = await call(path, body, signal);
  const rows = data
    .sort((one, other) => other.logprob - one.logprob)
    .map(({ tokens, probability, logprob }) =>
      element(
        "tr",
        {},
        element("th", { scope: "row" }, ...tokens.map(spelled)),
        cell(bar(probability, "processed")),
        element("td", { className: "figure" }, logprob.toFixed(3)),
      ),
    );
  byId("scores").replaceChildren(table(["Label, as tokens", "Share among the labels", "Logprob"], rows));
  return { usage };
}

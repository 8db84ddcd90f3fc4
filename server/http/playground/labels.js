// The tab that scores labels.

import { call } from "./api.js";
import { bar, byId, cell, element, lines, percent, spelled, table } from "./dom.js";
import { Problem } from "./notices.js";
import { record } from "./record.js";
import { chosenModel } from "./settings.js";

export function scoreRequest() {
  const { context, labels, context_kind: kind } = record.fields;
  const space = kind === "spaced" && !/\s$/.test(context) ? " " : "";
  const continuations = lines(labels).map((label) => space + label);
  if (!context) throw new Problem("Give a context for the labels to follow.", "prompt");
  if (!continuations.length) throw new Problem("Give at least one label.", "continuations");
  const input = kind === "chat" ? { messages: [{ role: "user", content: context }] } : { prompt: context };
  return { path: "v1/logprobs", body: { model: chosenModel(), ...input, continuations, join: "text" } };
}

/** Resolves to the usage. */
export async function scoreLabels(signal) {
  const { path, body } = scoreRequest();
  const { data, usage } = await call(path, body, signal);
  const labels = data.map(({ index, probability, logprob }) => ({
    label: body.continuations[index],
    probability,
    logprob,
  }));
  record.scores = {
    total: data[0].total_probability,
    labels: labels.sort((one, other) => other.logprob - one.logprob),
  };
  drawScores();
  byId("scores").scrollIntoView({ block: "nearest" });
  return usage;
}

export function drawScores() {
  if (!record.scores) return;
  const { total, labels } = record.scores;
  const rows = labels.map(({ label, probability, logprob }) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, spelled(label)),
      cell(bar(probability, "processed")),
      element("td", { className: "figure" }, logprob.toFixed(3)),
    ),
  );
  const figure = element("strong", { id: "total" }, percent(total));
  const meaning = " that any of these labels comes next (total_probability). Near 0, the model wanted none of them.";
  const summary = element("p", { className: "quiet" }, "The odds are ", figure, meaning);
  byId("scores").replaceChildren(table(["Label", "Share among the labels", "Logprob"], rows), summary);
}

// The controls for the model, sampling fields, biases and processors, and the request fields that they make.

import { button, byId, element, lines, spelled, visible } from "./dom.js";
import { bind, setField } from "./fields.js";
import { Problem } from "./notices.js";
import { record } from "./record.js";
import { served } from "./served.js";
import { saveSoon } from "./storage.js";

const MOST_ALTERNATIVES = 20;
// Name, first value, and what an empty box means.
const NUMBERS = [
  ["temperature", 0.8, "1"],
  ["top_p", 0.9, "1"],
  ["top_k", "", "off"],
  ["min_p", "", "off"],
  ["max_tokens", 96, "default"],
  ["min_tokens", "", "0"],
  ["frequency_penalty", "", "0"],
  ["presence_penalty", "", "0"],
  ["repetition_penalty", "", "1"],
  ["seed", 1, "random"],
  ["top_logprobs", 8, "0"],
];

const form = byId("settings");
let drawn = null; // What was served when its controls were last drawn, as JSON.

const numberInput = (properties) => element("input", { type: "number", step: "any", ...properties });
const randomSeed = () => Math.floor(Math.random() * 1e6);

export function drawSettings() {
  for (const [name, value, placeholder] of NUMBERS) {
    const counts = name === "top_logprobs";
    const input = bind(numberInput({ name, value, placeholder, ...(counts && { min: 0, max: MOST_ALTERNATIVES }) }));
    const field = element(
      "div",
      {},
      element("label", {}, counts ? `Alternatives, 0–${MOST_ALTERNATIVES}` : name, input),
    );
    field.dataset.params = counts ? "top_logprobs logprobs" : name;
    byId("fields").append(field);
  }
  form.onsubmit = (event) => event.preventDefault();
  byId("adapter").oninput = ({ target }) => setField(target, target.value);
  drawBiases();
}

/** The controls that depend on the server. */
export function drawServedSettings() {
  if (drawn === JSON.stringify(served)) return;
  drawn = JSON.stringify(served);
  drawAdapters();
  drawBiases();
  byId("processors").replaceChildren(...served.processors.map(processorNode));
}

export const chosenModel = () => record.fields.adapter || served.base;

export const changeSeed = () => setField(form.elements.seed, String(randomSeed()));

/** One that was chosen and is gone stays chosen, so that no request goes to another model unnoticed. */
function drawAdapters() {
  const chosen = record.fields.adapter || "";
  const option = (value, text) => element("option", { value, selected: value === chosen }, text);
  const options = served.adapters.map((name) => option(name, name));
  if (chosen && !served.adapters.includes(chosen)) options.push(option(chosen, `${chosen} (not loaded)`));
  byId("model").textContent = served.base;
  byId("adapter").replaceChildren(option("", "none"), ...options);
  byId("adapter-field").hidden = !options.length;
}

const ownBiases = () => record.biases.filter(({ vocabulary }) => vocabulary === served.vocabulary);

export const biasOf = (id) => Number(ownBiases().find((bias) => bias.id === id)?.value ?? 0);

export function setBias(id, label, value) {
  let bias = ownBiases().find((each) => each.id === id);
  if (!bias) record.biases.push((bias = { id, label, vocabulary: served.vocabulary }));
  bias.value = String(Math.max(-100, Math.min(100, value)));
  setBiases(record.biases);
}

export function setBiases(biases) {
  record.biases = biases;
  saveSoon();
  drawBiases();
}

function drawBiases() {
  const rows = record.biases.map((bias) => {
    const name = visible(bias.label);
    const input = numberInput({ ariaLabel: `Bias of ${name}`, value: bias.value });
    input.oninput = () => {
      bias.value = input.value;
      saveSoon();
    };
    const drop = () => setBiases(record.biases.filter((other) => other !== bias));
    const remove = button("×", `Remove the bias of ${name}`, drop);
    const foreign = served && bias.vocabulary !== served.vocabulary;
    const value = foreign ? element("span", { className: "cut" }, "another model’s") : input;
    return element("div", { className: "bias" }, spelled(bias.label), value, remove);
  });
  byId("biases").replaceChildren(...rows);
}

const argumentsOf = (processor) => Object.entries(processor.args_schema.properties ?? {});
const fieldName = (...parts) => ["processor", ...parts].join(".");

function processorNode(processor) {
  const { name, description, default: always } = processor;
  const labels = argumentsOf(processor).map(([arg, rule]) => {
    const placeholder = "default" in rule ? JSON.stringify(rule.default) : (rule.type ?? "JSON");
    return element("label", {}, arg, bind(element("input", { name: fieldName(name, arg), placeholder })));
  });
  const details = element(
    "div",
    { className: "arguments" },
    element("p", { className: "quiet" }, description),
    ...labels,
  );
  const box = bind(element("input", { type: "checkbox", name: fieldName(name) }));
  const title = element("label", { className: "check" }, box, always ? `${name} (already on every request)` : name);
  return element("div", { className: "processor" }, title, details);
}

function processorField(processor) {
  const { name } = processor;
  const args = argumentsOf(processor).flatMap(([arg, rule]) => {
    const typed = record.fields[fieldName(name, arg)];
    try {
      return typed ? [[arg, rule.type === "string" ? typed : JSON.parse(typed)]] : [];
    } catch {
      throw new Problem(`The argument ${arg} of ${name} must be JSON, such as 0.5 or ["a"].`, "logits_processors");
    }
  });
  return { name, args: Object.fromEntries(args) };
}

/** An empty seed box gives `seed`, or a random one: a request always has one, so that its copy gives the same reply. */
export function samplingFields(seed) {
  const bad = [...form.elements].find((control) => control.validity.badInput);
  if (bad) throw new Problem(`${bad.name || "A bias"} must be a number.`, bad.name || "logit_bias");
  const { fields } = record;
  const filled = NUMBERS.filter(([name]) => fields[name] !== "").map(([name]) => [name, Number(fields[name])]);
  const numbers = Object.fromEntries(filled);
  numbers.seed ??= seed ?? randomSeed();
  const count = (numbers.top_logprobs ??= 0);
  if (!Number.isInteger(count) || count < 0 || count > MOST_ALTERNATIVES) {
    throw new Problem(`The page shows from 0 to ${MOST_ALTERNATIVES} alternatives.`, "top_logprobs");
  }
  const lists = {
    stop: lines(fields.stop),
    bad_words: lines(fields.bad_words),
    logit_bias: Object.fromEntries(ownBiases().map(({ id, value }) => [id, Number(value)])),
    logits_processors: served.processors.filter(({ name }) => fields[fieldName(name)]).map(processorField),
  };
  const given = Object.entries(lists).filter(([, list]) => Object.keys(list).length > 0);
  return { ...numbers, ...Object.fromEntries(given), logprobs_mode: "processed_logprobs" };
}

// The controls for sampling fields, biases and processors, and the request fields that they make.

import { button, byId, element, lines, spelled, visible } from "./dom.js";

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
  ["logprobs", 8, "0"],
];

const form = byId("settings");
const biases = new Map(); // The input of each token id.
const processors = [];

function numberInput(properties) {
  return element("input", { type: "number", step: "any", ...properties });
}

byId("fields").append(
  ...NUMBERS.map(([name, value, placeholder]) => element("label", {}, name, numberInput({ name, value, placeholder }))),
);
form.onsubmit = (event) => event.preventDefault();

export function changeSeed() {
  form.elements.seed.value = Math.floor(Math.random() * 1e6);
}

export const biasOf = (id) => Number(biases.get(id)?.value ?? 0);

export function setBias(id, spelling, value) {
  if (!biases.has(id)) {
    const input = numberInput({ ariaLabel: `Bias of ${visible(spelling)}` });
    const remove = button("×", `Remove the bias of ${visible(spelling)}`, () => {
      biases.delete(id);
      row.remove();
    });
    const row = element("div", { className: "bias" }, spelled(spelling), input, remove);
    biases.set(id, input);
    byId("biases").append(row);
  }
  biases.get(id).value = Math.max(-100, Math.min(100, value));
}

/** `listed` is the data of GET /v1/logits_processors. */
export function showProcessors(listed) {
  for (const { name, description, args_schema: schema, default: always } of listed) {
    const box = element("input", { type: "checkbox" });
    const args = Object.entries(schema.properties ?? {}).map(([arg, rule]) => {
      const placeholder = "default" in rule ? JSON.stringify(rule.default) : (rule.type ?? "JSON");
      return { arg, isText: rule.type === "string", input: element("input", { placeholder }) };
    });
    const labels = args.map(({ arg, input }) => element("label", {}, arg, input));
    const details = element("div", { className: "arguments" }, element("p", { className: "quiet" }, description), ...labels);
    const title = element("label", { className: "check" }, box, always ? `${name} (already on every request)` : name);
    byId("processors").append(element("div", { className: "processor" }, title, details));
    processors.push({ name, box, args });
  }
}

function argument(name, { arg, isText, input }) {
  try {
    return [arg, isText ? input.value : JSON.parse(input.value)];
  } catch {
    throw new Error(`The argument ${arg} of ${name} must be JSON, such as 0.5 or ["a"].`);
  }
}

export function samplingFields() {
  if (!form.reportValidity()) throw new Error("A setting is not a number.");
  const filled = NUMBERS.map(([name]) => form.elements[name]).filter((input) => input.value !== "");
  const chosen = processors.filter(({ box }) => box.checked);
  const lists = {
    stop: lines(form.elements.stop.value),
    bad_words: lines(form.elements.bad_words.value),
    logit_bias: Object.fromEntries([...biases.keys()].map((id) => [id, biasOf(id)])),
    logits_processors: chosen.map(({ name, args }) => ({
      name,
      args: Object.fromEntries(args.filter(({ input }) => input.value !== "").map((arg) => argument(name, arg))),
    })),
  };
  return Object.fromEntries([
    ["logprobs", 0],
    ...filled.map((input) => [input.name, Number(input.value)]),
    ...Object.entries(lists).filter(([, list]) => Object.keys(list).length > 0),
  ]);
}

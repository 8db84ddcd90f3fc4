// A request as a curl command or a Python program. A key is never written out: both read it from the environment.

import { hasKey } from "./api.js";
import { byId } from "./dom.js";

const SDK_CALLS = { "v1/chat/completions": "chat.completions", "v1/completions": "completions" };
const SDK_ARGUMENTS = new Set(
  "model messages prompt temperature top_p max_tokens frequency_penalty presence_penalty seed logprobs top_logprobs stop logit_bias".split(" "),
);

const address = (path) => new URL(path, document.baseURI).href;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl({ path, body }) {
  return [
    `curl ${shellQuoted(address(path))}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $TRUEODDS_API_KEY"'] : []),
    `-d ${shellQuoted(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
}

function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([name, item]) => `${literal(name)}: ${literal(item)}`).join(", ")}}`;
}

export function asPython({ path, body }) {
  const key = hasKey() ? 'os.environ["TRUEODDS_API_KEY"]' : '"unused"';
  const imports = `${hasKey() ? "import os\n\n" : ""}from openai import OpenAI`;
  const start = `${imports}\n\nclient = OpenAI(base_url=${literal(address("v1"))}, api_key=${key})`;
  if (!(path in SDK_CALLS)) {
    return `${start}\nprint(client.post(${literal(path.slice(2))}, cast_to=object, body=${literal(body)}))\n`;
  }
  const fields = Object.entries(body);
  const extra = fields.filter(([name]) => !SDK_ARGUMENTS.has(name));
  const named = fields.filter(([name]) => SDK_ARGUMENTS.has(name));
  if (extra.length) named.push(["extra_body", Object.fromEntries(extra)]);
  const list = named.map(([name, value]) => `    ${name}=${literal(value)},\n`).join("");
  return `${start}\nreply = client.${SDK_CALLS[path]}.create(\n${list})\nprint(reply.choices[0].to_json())\n`;
}

/** Shows the text too, since browsers keep the clipboard from pages on plain HTTP beyond localhost. */
export async function offer(text) {
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  byId("snippet-title").textContent = copied ? "Copied" : "Select and copy";
  byId("snippet").textContent = text;
  byId("snippet-dialog").showModal();
}

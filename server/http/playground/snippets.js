// A request as a curl command or a Python program. A key is never written out: both read it from the environment.

import { hasKey } from "./key.js";

const SDK_CALLS = { "v1/chat/completions": "chat.completions", "v1/completions": "completions" };
const SDK_ARGUMENTS = new Set([
  ..."model messages prompt temperature top_p max_tokens seed stop".split(" "),
  ..."frequency_penalty presence_penalty logprobs top_logprobs logit_bias".split(" "),
]);

const address = (path) => new URL(path, document.baseURI).href;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function asCurl({ path, body }) {
  const fields = Object.entries(body).map(([name, value]) => `  "${name}": ${JSON.stringify(value)}`);
  return [
    `curl ${shellQuoted(address(path))}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $TRUEODDS_API_KEY"'] : []),
    `-d ${shellQuoted(`{\n${fields.join(",\n")}\n}`)}`,
  ].join(" \\\n  ");
}

function literal(value) {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value)
    .map(([name, item]) => `${literal(name)}: ${literal(item)}`)
    .join(", ")}}`;
}

const listed = (items) => `[\n${items.map((item) => `        ${literal(item)},\n`).join("")}    ]`;

const PRINT_LABELS = `print(f"{'share':>7}  {'logprob':>8}  label")
for entry in sorted(reply["data"], key=lambda entry: -entry["logprob"]):
    label = body["continuations"][entry["index"]]
    print(f"{entry['probability']:7.1%}  {entry['logprob']:8.3f}  {label!r}")
print(f"total_probability: {reply['data'][0]['total_probability']:.1%}")
`;
const CHAT_ROWS = `print(choice.message.content)
rows = [
    (entry.token, entry.logprob, {top.token: top.logprob for top in entry.top_logprobs})
    for entry in choice.logprobs.content
]`;
const completionRows = (start) => `print(${start ? `${literal(start)} + ` : ""}choice.text)
rows = zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, choice.logprobs.top_logprobs)`;
const PRINT_TOKENS = `print(f"\\n{'token':<20} {'odds':>6}  likeliest others")
for token, logprob, top in rows:
    others = [f"{other!r} {math.exp(value):.1%}" for other, value in top.items() if other != token and value > -9999]
    print(f"{token!r:<20} {math.exp(logprob):6.1%}  {', '.join(others[:3])}")
`;

/** `start` is the text of the reply that the request's prompt already holds. */
export function asPython({ path, body }, start) {
  const draws = path in SDK_CALLS;
  const imports = [...(draws ? ["import math\n"] : []), ...(hasKey() ? ["import os\n"] : [])].join("");
  const key = hasKey() ? 'os.environ["TRUEODDS_API_KEY"]' : '"unused"';
  const client = `client = OpenAI(base_url=${literal(address("v1"))}, api_key=${key})`;
  const opening = `${imports && `${imports}\n`}from openai import OpenAI\n\n${client}`;
  const fields = Object.entries(body);
  if (!draws) {
    const list = fields.map(([name, value]) => `    ${literal(name)}: ${literal(value)},\n`).join("");
    const reply = `reply = client.post(${literal(path.slice(2))}, cast_to=object, body=body)`;
    return `${opening}\nbody = {\n${list}}\n${reply}\n\n${PRINT_LABELS}`;
  }
  const extra = fields.filter(([name]) => !SDK_ARGUMENTS.has(name));
  const named = fields.filter(([name]) => SDK_ARGUMENTS.has(name));
  if (extra.length) named.push(["extra_body", Object.fromEntries(extra)]);
  const list = named
    .map(([name, value]) => `    ${name}=${(name === "messages" ? listed : literal)(value)},\n`)
    .join("");
  const reply = `reply = client.${SDK_CALLS[path]}.create(\n${list})`;
  const rows = "messages" in body ? CHAT_ROWS : completionRows(start);
  return `${opening}\n${reply}\n\nchoice = reply.choices[0]\n${rows}\n${PRINT_TOKENS}`;
}

// What the server serves: its model, adapters and processors, and what its token ids stand for.

import { call } from "./api.js";
import { bytesOfSpelling } from "./text.js";

// Two tokenizers hardly ever give this text the same ids. Stored records hold their hash, so it must not change.
const PROBE = "Quick foxes weigh 12,345 g.\n\tdef f(x): naïve 你好 🙂";
const POOLING_ROUTES = {
  embed: "/v1/embeddings, /v1/rerank or /score",
  classify: "/classify (with one label, also /v1/rerank or /score)",
};

/** Null until the server has answered. */
export let served = null;

const bytesById = new Map();

/** Asks anew, since a server may be restarted with another model, or load an adapter, while the page is open. */
export async function refreshServed(signal) {
  const { data: cards } = await call("v1/models", null, signal);
  const { id: base, task } = cards.find((card) => !card.parent);
  const adapters = cards.filter((card) => card.parent).map((card) => card.id);
  const found = { base, task, adapters, processors: [], endIds: [], chats: false, vocabulary: null };
  if (task === "generate") {
    const [tokenizer, probe, processors] = await Promise.all([
      call("tokenizer_info", null, signal),
      call("tokenize", { prompt: PROBE }, signal),
      call("v1/logits_processors", null, signal),
    ]);
    found.processors = processors.data;
    found.endIds = tokenizer.eos_token_ids;
    found.chats = Boolean(tokenizer.chat_template);
    found.vocabulary = `${base} ${probe.tokens.reduce((hash, id) => (hash * 31 + id) % 2 ** 32, 0)}`;
  }
  if (found.vocabulary !== served?.vocabulary) bytesById.clear();
  served = found;
}

/** Why the page's tab cannot run on this server, or null if it can. */
export function whyUnusable(tab) {
  const { task, chats } = served;
  if (task !== "generate") {
    return `This model does not generate text: its task is “${task}”. Use ${POOLING_ROUTES[task]} instead.`;
  }
  if (tab !== "chat" || chats) return null;
  return "This model has no chat template, so it cannot chat. Use Complete, or start the server with --chat-template.";
}

/** Why the branch's token ids cannot be sent to this server, or null if they can. */
export function whyForeign({ request, vocabulary }) {
  const { model } = request.body;
  if (vocabulary !== served.vocabulary)
    return `This reply is from another model (${model}), whose tokens are not this one’s.`;
  return [served.base, ...served.adapters].includes(model)
    ? null
    : `This reply is from the adapter “${model}”, which is not loaded.`;
}

export const knowsBytes = (id) => bytesById.has(id);

/** Each token's bytes. A completion's logprobs give ids or spellings, and never both. */
export async function bytesOf(ids, signal) {
  const unknown = [...new Set(ids)].filter((id) => !knowsBytes(id));
  if (unknown.length) {
    const { token_strs: spellings } = await call("tokenize", { prompt: unknown, return_token_strs: true }, signal);
    unknown.forEach((id, at) => bytesById.set(id, bytesOfSpelling(spellings[at])));
  }
  return ids.map((id) => bytesById.get(id));
}

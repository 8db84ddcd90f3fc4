// The request for a reply, from the record and the settings as they stand. Run, Redo, steering and Copy all use it.

import { call } from "./api.js";
import { record } from "./record.js";
import { served, whyForeign } from "./served.js";
import { chosenModel, samplingFields } from "./settings.js";
import { markupOf, messageOf } from "./text.js";

const CHAT_LENGTH = 8192; // Left to itself a completion ends after 16 tokens, where a chat reply goes on.

function messagesOf(earlier, system, said) {
  const history = earlier.flatMap((branch) => {
    const { text, thought } = messageOf(branch);
    return [
      { role: "user", content: branch.said },
      { role: "assistant", content: text, ...(thought && { reasoning_content: thought }) },
    ];
  });
  return [...(system ? [{ role: "system", content: system }] : []), ...history, { role: "user", content: said }];
}

/**
 * A new branch with its request, not yet sent or in the record, to follow the branches `earlier` in a tab.
 * It answers `said`, and begins with the tokens `given`, which go on from the prompt of its sibling `from`.
 */
export async function draftBranch(tab, { earlier, said, from = null, given = [], seed = null }, signal) {
  const chat = tab === "chat";
  const system = chat ? record.fields.system : "";
  const messages = chat && messagesOf(earlier, system, said);
  const model = chosenModel();
  const { top_logprobs: count, ...fields } = samplingFields(seed);
  const stale = from && (system !== from.system || model !== from.request.body.model);
  const branch = {
    said,
    system,
    vocabulary: served.vocabulary,
    promptIds: [],
    tokens: given.map((token) => (stale ? { ...token, stale } : token)),
    given: given.length,
    markup: null,
    text: "",
    thought: "",
    end: null,
    stop: null,
    next: null,
  };
  const asking = (path, body) => ({ ...branch, request: { path, body: { model, ...body } } });

  if (!given.length) {
    if (chat) return asking("v1/chat/completions", { messages, ...fields, logprobs: true, top_logprobs: count });
    return asking("v1/completions", { prompt: said, ...fields, logprobs: count });
  }
  branch.markup = chat ? markupOf(from) : null;
  branch.promptIds = system === from.system ? from.promptIds : (await call("tokenize", { messages }, signal)).tokens;
  const prompt = [...branch.promptIds, ...given.map((token) => token.id)];
  if (!given.at(-1).ends) {
    return asking("v1/completions", { prompt, ...(chat && { max_tokens: CHAT_LENGTH }), ...fields, logprobs: count });
  }
  // Nothing is left to draw, so this request is only ever copied.
  branch.end = "stop";
  return asking("v1/completions", {
    prompt: prompt.slice(0, -1),
    allowed_token_ids: prompt.slice(-1),
    logprobs: count,
  });
}

/** What `draftBranch` needs to write a branch again. Its given tokens stay, up to the last choice before `limit`. */
export function again(branch, earlier, limit = Infinity) {
  const count = whyForeign(branch) ? 0 : branch.tokens.findLastIndex((token, at) => token.picked && at < limit) + 1;
  const { said, tokens, request } = branch;
  return { earlier, said, from: branch, given: tokens.slice(0, count), seed: request.body.seed };
}

// Sends a branch's request, and fills the branch from the stream of either route.

import { stream } from "./api.js";
import { bytesOf, knowsBytes, served } from "./served.js";

// What the page needs beyond the user's own request. A token is then spelled "token_id:N".
const PAGE_FIELDS = {
  stream: true,
  stream_options: { include_usage: true },
  logprobs_detail: true,
  return_token_ids: true,
  return_tokens_as_token_ids: true,
};
const LOOKUP_PAUSE = 100; // Milliseconds. Tokens gather meanwhile, so that one request spells several.

const rounded = (value) => Number(value.toFixed(5)); // The browser's storage is small.

function tokenOf({ id, bytes, logprob, entropy, kept }, alternatives) {
  const pairs = alternatives.map(([name, value]) => [Number(name.replace("token_id:", "")), rounded(value)]);
  const ends = served.endIds.includes(id) && { ends: true };
  return { id, bytes, logprob: rounded(logprob), entropy: rounded(entropy), kept, alternatives: pairs, ...ends };
}

function tokensOf({ logprobs }) {
  if (logprobs?.content) {
    return logprobs.content.map((entry) =>
      tokenOf(
        entry,
        entry.top_logprobs.map((top) => [top.token, top.logprob]),
      ),
    );
  }
  return (logprobs?.detail ?? []).map((detail, at) =>
    tokenOf({ ...detail, logprob: logprobs.token_logprobs[at] }, Object.entries(logprobs.top_logprobs[at])),
  );
}

/** Calls `accepted` once the server has taken the request, and `grown` after each change. Resolves to the usage. */
export async function writeReply(branch, signal, { accepted, grown }) {
  if (branch.end) return accepted();
  const { path, body } = branch.request;
  const batches = await stream(path, { ...body, ...PAGE_FIELDS }, signal);
  let usage;
  try {
    accepted();
    for await (const chunks of batches) {
      const choices = chunks.flatMap((chunk) => chunk.choices);
      const tokens = choices.flatMap(tokensOf);
      const bare = tokens.filter((token) => !token.bytes);
      const looksUp = bare.some((token) => !knowsBytes(token.id));
      const bareIds = bare.map((token) => token.id);
      const found = await bytesOf(bareIds, signal);
      bare.forEach((token, at) => (token.bytes = found[at]));

      const promptIds = [...chunks, ...choices].find((each) => each.prompt_token_ids)?.prompt_token_ids;
      if (promptIds && !branch.given) branch.promptIds = promptIds;
      for (const token of tokens) branch.tokens.push(token);
      for (const choice of choices) take(branch, choice);
      usage = chunks.at(-1)?.usage ?? usage;
      grown();
      if (looksUp && !branch.end) await new Promise((resolve) => setTimeout(resolve, LOOKUP_PAUSE));
    }
    return usage;
  } finally {
    branch.end ??= signal.aborted ? "cancelled" : "failed";
  }
}

function take(branch, { text, delta, finish_reason: end, stop_reason: stop }) {
  branch.text += text ?? delta.content ?? "";
  branch.thought += delta?.reasoning_content ?? "";
  if (end) Object.assign(branch, { end, stop: typeof stop === "string" ? stop : null });
}

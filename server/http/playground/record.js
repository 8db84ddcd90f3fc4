// The one record of all that the page holds, as plain JSON. Views draw from it, and storage.js keeps it.
// Later releases must open what this one stored: a change of shape needs a new VERSION, and a way up from the old one.

export const VERSION = 1;

const is = (type) => (value) => typeof value === type;
const [text, number, flag] = ["string", "number", "boolean"].map(is);
const object = (value) => value?.constructor === Object;
const either =
  (...checks) =>
  (value) =>
    checks.some((check) => check(value));
const maybe = (check) => (value) => value == null || check(value);
const among =
  (...values) =>
  (value) =>
    values.includes(value);
const listOf = (check) => (value) => Array.isArray(value) && value.every(check);
const having = (checks) => (value) =>
  object(value) && Object.entries(checks).every(([name, check]) => check(value[name]));

const TOKEN = having({
  id: number,
  bytes: listOf(number),
  logprob: number,
  entropy: number,
  kept: number, // How many tokens the filters left.
  alternatives: listOf(listOf(number)), // Pairs of id and logprob.
  picked: maybe(flag), // The user chose it.
  stale: maybe(flag), // Its odds are from another system prompt or adapter than its branch has.
  ends: maybe(flag), // It is an end-of-sequence token.
});
const BRANCH = having({
  said: text, // The user's message, or the text to continue.
  system: text,
  request: having({ path: text, body: having({ model: text }) }),
  vocabulary: text, // Whose token ids these are.
  promptIds: listOf(number),
  tokens: listOf(TOKEN),
  given: number, // So many of the tokens were sent after promptIds, and not drawn by this request.
  markup: maybe(having({ open: text, close: text })), // What stands around a thought in the given tokens.
  text, // These two are the API's own, for the tokens that it drew.
  thought: text,
  end: maybe(text), // The API's finish_reason, "cancelled" or "failed". Null while it streams.
  stop: maybe(text), // The stop string that ended it.
  next: maybe((value) => TURN(value)),
});
const TURN = (value) => having({ branches: listOf(BRANCH), shown: number })(value) && value.shown in value.branches;
const CONVERSATION = having({ next: maybe(TURN), cleared: maybe(TURN) });
export const isSound = having({
  version: among(VERSION),
  tab: among("chat", "complete", "score"),
  fields: (value) => object(value) && Object.values(value).every(either(text, flag)), // By name, as typed.
  biases: listOf(having({ id: number, label: text, value: text, vocabulary: text })),
  chat: CONVERSATION,
  complete: CONVERSATION,
  scores: maybe(
    having({ total: number, labels: listOf(having({ label: text, probability: number, logprob: number })) }),
  ),
});

export const record = {
  version: VERSION,
  tab: "chat",
  fields: {},
  biases: [],
  chat: { next: null, cleared: null },
  complete: { next: null, cleared: null },
  scores: null,
};

/** Takes a stored record for the page's own. A reply that was streaming has lost its connection. */
export function adopt(stored) {
  const cancel = (turn) => {
    for (const branch of turn?.branches ?? []) {
      branch.end ??= "cancelled";
      cancel(branch.next);
    }
  };
  for (const { next, cleared } of [stored.chat, stored.complete]) [next, cleared].forEach(cancel);
  Object.assign(record, stored);
}

/** The branch that is shown of each turn. A turn is the `next` of its parent: the conversation, or a branch. */
export function pathOf(conversation) {
  const path = [];
  for (let turn = conversation.next; turn; turn = path.at(-1).next) path.push(turn.branches[turn.shown]);
  return path;
}

/** Shows `branch` in the turn after `parent`. That turn's other branches stay, with their own later turns. */
export function addBranch(parent, branch) {
  parent.next ??= { branches: [], shown: 0 };
  parent.next.shown = parent.next.branches.push(branch) - 1;
}

/** What was cleared before stays, as other branches of the first turn. */
export function clear(conversation) {
  conversation.next.branches.push(...(conversation.cleared?.branches ?? []));
  [conversation.cleared, conversation.next] = [conversation.next, null];
}

/** What was said since the clearing stays, as other branches of the first turn. */
export function undoClear(conversation) {
  conversation.cleared.branches.push(...(conversation.next?.branches ?? []));
  [conversation.next, conversation.cleared] = [conversation.cleared, null];
}

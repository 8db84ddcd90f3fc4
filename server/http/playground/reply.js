// One reply: its tokens as they stream in from either route, each shaded by the odds that it was drawn with.

import { events } from "./api.js";
import { element, percent } from "./dom.js";

// What the page needs beyond the user's own request. A token is then spelled "token_id:N".
const PAGE_FIELDS = {
  stream: true,
  stream_options: { include_usage: true },
  logprobs_mode: "processed_logprobs",
  logprobs_detail: true,
  return_token_ids: true,
  return_tokens_as_token_ids: true,
};
const MOVES = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };

const alternative = (name, logprob) => ({ id: Number(name.replace("token_id:", "")), logprob });

export class Reply {
  promptIds = null;
  tokens = []; // Each has id, text, logprob, alternatives, entropy, kept and node.
  text = ""; // What the next turn's history holds.

  /** `request` is { path, body } without the sampling fields. */
  constructor(request, onChoose) {
    this.request = request;
    this.onChoose = onChoose;
    this.node = element("span", { className: "tokens", role: "listbox", ariaLabel: "Tokens of the reply" });
    this.node.onkeydown = (event) => this.#move(event);
  }

  idsBefore(index) {
    return [...this.promptIds, ...this.tokens.slice(0, index).map((token) => token.id)];
  }

  /** Writes the whole reply anew. Resolves to its usage and why it ended. */
  write(fields, signal) {
    this.#keep(0);
    this.promptIds = null;
    return this.#read(this.request.path, { ...this.request.body, ...fields }, signal);
  }

  /** Puts `token` in the place of the one at `index`, and goes on from there. */
  branch(index, token, fields, signal) {
    this.#keep(index);
    this.#add(token).node.classList.add("picked");
    this.text += token.text;
    return this.#read("v1/completions", { prompt: this.idsBefore(index + 1), max_tokens: 256, ...fields }, signal);
  }

  async #read(path, body, signal) {
    const take = "messages" in body ? this.#chatReader() : this.#completionReader();
    const outcome = {};
    for await (const chunk of events(path, { ...body, ...PAGE_FIELDS }, signal)) {
      const [choice] = chunk.choices;
      this.promptIds ??= chunk.prompt_token_ids ?? choice?.prompt_token_ids;
      if (choice) take(choice);
      outcome.reason ??= choice?.finish_reason;
      outcome.usage = chunk.usage;
    }
    const last = this.tokens.at(-1);
    if (outcome.reason === "stop" && !this.text.endsWith(last.text)) last.node.classList.add("unsaid");
    return outcome;
  }

  #chatReader() {
    const decoder = new TextDecoder();
    return ({ delta, logprobs }) => {
      this.text += delta.content ?? "";
      for (const entry of logprobs?.content ?? []) {
        const text = decoder.decode(new Uint8Array(entry.bytes), { stream: true });
        const alternatives = entry.top_logprobs.map(({ token, logprob }) => alternative(token, logprob));
        this.#add({ ...entry, text, alternatives });
      }
    };
  }

  #completionReader() {
    const characters = []; // Offsets count code points.
    const own = [];
    let settled = 0;
    return ({ text, logprobs }) => {
      this.text += text;
      characters.push(...text);
      logprobs?.detail.forEach((detail, at) => {
        const alternatives = Object.entries(logprobs.top_logprobs[at]).map((pair) => alternative(...pair));
        const [logprob, offset] = [logprobs.token_logprobs[at], logprobs.text_offset[at]];
        own.push(this.#add({ ...detail, text: "", logprob, offset, alternatives }));
      });
      // Text that may begin a stop string comes later than its token.
      for (let at = settled; at < own.length; at++) {
        const [start, end] = [own[at].offset - own[0].offset, (own[at + 1]?.offset ?? Infinity) - own[0].offset];
        own[at].node.textContent = own[at].text = characters.slice(start, end).join("");
        if (end <= characters.length) settled = at + 1;
      }
    };
  }

  #add(fields) {
    const index = this.tokens.length;
    const probability = Math.exp(fields.logprob);
    const properties = { role: "option", tabIndex: index ? -1 : 0, title: percent(probability), ariaSelected: "false" };
    const node = element("span", { className: "token", ...properties }, fields.text);
    node.style.setProperty("--doubt", 1 - probability);
    node.onfocus = () => this.#choose(index);
    this.node.append(node);
    this.tokens.push({ ...fields, node });
    return this.tokens[index];
  }

  #keep(count) {
    for (const token of this.tokens.splice(count)) token.node.remove();
    this.tokens.forEach((token, at) => (token.node.tabIndex = at ? -1 : 0));
    this.text = this.tokens.map((token) => token.text).join("");
  }

  #choose(index) {
    this.tokens.forEach((token, at) => (token.node.tabIndex = at === index ? 0 : -1));
    this.onChoose(this, index);
  }

  #move(event) {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    const to = this.tokens.findIndex((token) => token.node === event.target) + MOVES[event.key];
    this.tokens[Math.max(0, Math.min(this.tokens.length - 1, to))].node.focus();
  }
}

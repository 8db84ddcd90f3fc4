// Draws a conversation's shown branches. While a reply streams, only its new tokens are touched.

import { button, element, percent, visible } from "./dom.js";
import { pathOf } from "./record.js";
import { labelOf, messageOf, newDecoder, pieceOf, piecesOf } from "./text.js";

const MOVES = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity };
const ENDS = { cancelled: "Stopped", failed: "Broke off", length: "Cut at the length limit" };
const SLACK = 12; // Pixels within which a reader is still at the end.

export class Transcript {
  #views = [];

  /** `on` has choose(depth, index, { reveal }), enter() and show(turn, index). */
  constructor(pane, conversation, on) {
    Object.assign(this, { pane, conversation, on });
  }

  /** The end stays in view if it was, or is brought there with `reveal`. */
  draw({ reveal = false } = {}) {
    const { pane } = this;
    const followsPane = pane.scrollHeight - pane.scrollTop - pane.clientHeight < SLACK;
    const { bottom } = pane.getBoundingClientRect();
    const followsPage = bottom > 0 && bottom < innerHeight + SLACK;

    const path = pathOf(this.conversation);
    let same = 0;
    while (same < path.length && this.#views[same]?.branch === path[same]) same++;
    for (const view of this.#views.splice(same)) view.node.remove();
    path.forEach((branch, depth) => {
      const turn = (path[depth - 1] ?? this.conversation).next;
      if (depth >= same) pane.append((this.#views[depth] = new BranchView(branch, turn, depth, this)).node);
      this.#views[depth].draw();
    });

    const follows = followsPane && this.#views.at(-1)?.grew;
    if (reveal || follows) this.scrollToEnd();
    if (reveal || (follows && followsPage)) pane.scrollIntoView({ block: "nearest" });
  }

  scrollToEnd() {
    this.pane.scrollTop = this.pane.scrollHeight;
  }

  tokenNode(depth, index) {
    return this.#views[depth]?.nodes[index];
  }

  /** Shows another branch. Its buttons are new, so the keyboard's place is carried over. */
  step(turn, depth, by) {
    this.on.show(turn, (turn.shown + by + turn.branches.length) % turn.branches.length);
    this.#views[depth].steps[by < 0 ? 0 : 1].focus();
  }
}

class BranchView {
  nodes = []; // Each token's.
  grew = false; // Whether the last draw added anything.
  #decoder = newDecoder();
  #ended = false;

  constructor(branch, turn, depth, transcript) {
    Object.assign(this, { branch, turn });
    this.tokens = element("span", { className: "tokens", role: "listbox", ariaLabel: `Tokens of reply ${depth + 1}` });
    this.tokens.append(element("span", { className: "paragraph" }));
    const choose = ({ dataset }, reveal) => transcript.on.choose(depth, Number(dataset.index), { reveal });
    this.tokens.addEventListener("focusin", ({ target }) => {
      this.tokens.querySelector("[tabindex='0']").tabIndex = -1;
      target.tabIndex = 0;
      choose(target, false);
    });
    this.tokens.onclick = ({ target }) => void (target.matches(".token") && choose(target, true));
    this.tokens.onkeydown = (event) =>
      this.#press(event, () => {
        choose(event.target, false);
        transcript.on.enter();
      });
    this.steps = [
      button("‹", "Previous branch", () => transcript.step(turn, depth, -1)),
      button("›", "Next branch", () => transcript.step(turn, depth, 1)),
    ];
    this.place = element("span", { className: "place" });
    this.switcher = element("span", { className: "branches" }, this.steps[0], this.place, this.steps[1]);
    this.ending = element("span", { className: "ending" });
    const footer = element("div", { className: "footer quiet" }, this.switcher, this.ending);
    this.node = element(
      "div",
      { className: "turn" },
      element("span", { className: "said" }, branch.said),
      this.tokens,
      footer,
    );
  }

  draw() {
    const { branch, turn } = this;
    const place = `${turn.shown + 1}/${turn.branches.length}`;
    if (this.place.textContent !== place) this.place.textContent = place;
    this.switcher.hidden = turn.branches.length === 1;
    this.grew = !this.#ended;
    if (this.#ended) return;
    for (let index = this.nodes.length; index < branch.tokens.length; index++) this.#add(index);
    this.node.classList.toggle("streaming", !branch.end);
    if (branch.end) this.#finish();
  }

  #add(index) {
    const token = this.branch.tokens[index];
    const probability = Math.exp(token.logprob);
    const title = token.stale ? "Drawn under another system prompt or adapter" : percent(probability);
    const properties = { role: "option", tabIndex: index ? -1 : 0, title, ariaSelected: "false" };
    const node = element("span", { className: "token", ...properties }, pieceOf(token, this.#decoder));
    node.dataset.index = index;
    node.style.setProperty("--doubt", token.stale ? 0 : 1 - probability);
    node.classList.toggle("picked", Boolean(token.picked));
    if (token.ends) node.dataset.mark = labelOf(token);
    if (!node.textContent) node.ariaLabel = labelOf(token);
    // The browser lays out a whole block again for each new token, so a long reply is many blocks.
    if (this.nodes.at(-1)?.textContent.endsWith("\n")) this.tokens.append(element("span", { className: "paragraph" }));
    this.tokens.lastChild.append(node);
    this.nodes.push(node);
  }

  /** Only now is it known where the stop string and the answer begin. */
  #finish() {
    const { branch } = this;
    const pieces = piecesOf(branch);
    const { text, thought } = messageOf(branch);
    let thoughtLeft = thought ? pieces.join("").lastIndexOf(text) : 0;
    this.nodes.forEach((node, index) => {
      const piece = pieces[index];
      if (node.textContent !== piece) {
        node.ariaLabel = labelOf(branch.tokens[index]);
        node.textContent = piece;
        if (!piece) node.dataset.mark = "∎";
      }
      if (thoughtLeft > 0) node.classList.add("thought");
      thoughtLeft -= piece.length;
    });
    this.ending.textContent = branch.stop
      ? `Ended by the stop string ${visible(branch.stop)}`
      : (ENDS[branch.end] ?? "");
    this.#ended = true;
  }

  #press(event, enter) {
    if (event.ctrlKey || event.metaKey || event.altKey || !(event.key in MOVES || event.key === "Enter")) return;
    event.preventDefault();
    if (event.key === "Enter") return enter();
    const to = Number(event.target.dataset.index) + MOVES[event.key];
    this.nodes[Math.max(0, Math.min(this.nodes.length - 1, to))].focus();
  }
}

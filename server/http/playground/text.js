// From tokens' bytes to characters: what a branch shows, and what the next turn's history holds of it.

const THINK = { open: "<think>", close: "</think>" }; // The server reads this form for any model.

export const newDecoder = () => new TextDecoder("utf-8", { ignoreBOM: true });

const startsCharacter = (byte) => byte >> 6 !== 0b10;

const decode = (bytes) => newDecoder().decode(Uint8Array.from(bytes));

/** The characters that a token completes. `decoder` holds the bytes of an unfinished one. */
export const pieceOf = (token, decoder) =>
  token.ends ? "" : decoder.decode(Uint8Array.from(token.bytes), { stream: true });

/** Reads the API's spelling of a token. */
export function bytesOfSpelling(spelling) {
  if (/^bytes:(\\x[0-9a-f]{2})+$/.test(spelling))
    return spelling
      .split("\\x")
      .slice(1)
      .map((hex) => parseInt(hex, 16));
  return /^token_id:\d+$/.test(spelling) ? [] : [...new TextEncoder().encode(spelling)];
}

/** A name for a token after those `before`. A part of a character is named by the one that it completes, if any. */
export function labelOf({ id, bytes }, before = []) {
  if (!bytes.length) return `token ${id}`;
  const decoder = newDecoder();
  for (const token of before.slice(-3)) pieceOf(token, decoder);
  const piece = pieceOf({ bytes }, decoder);
  if (piece.includes("\ufffd") || decoder.decode()) {
    const hex = bytes.map((byte) => byte.toString(16).toUpperCase().padStart(2, "0")).join("·");
    return `${decode(bytes).replace(/\ufffd+/g, "…")}(${hex})`;
  }
  return decode(bytes) === piece ? piece : `…${piece}`;
}

/** Each token's characters. As in the API's own text, a stop string and what follows it are left out. */
export function piecesOf({ tokens, stop }) {
  const decoder = newDecoder();
  const pieces = tokens.map((token) => pieceOf(token, decoder));
  const last = tokens.findLastIndex((token) => !token.ends);
  if (last < 0) return pieces;
  pieces[last] += decoder.decode();
  const whole = pieces.join("");
  let left = stop ? whole.indexOf(stop, whole.length - pieces.at(-1).length - stop.length + 1) : -1;
  if (left < 0) return pieces;
  return pieces.map((piece) => {
    const said = piece.slice(0, left);
    left -= said.length;
    return said;
  });
}

export const givenText = (tokens) => decode(tokens.flatMap((token) => (token.ends ? [] : token.bytes)));

/** What stands before and after the thought of a chat reply. It is the template's own, so it is read off the reply. */
export function markupOf(branch) {
  if (branch.given) return branch.markup;
  const [whole, thought, answer] = [piecesOf(branch).join(""), branch.thought.trim(), branch.text.trim()];
  const start = whole.indexOf(thought);
  if (!thought || start < 0) return THINK;
  const rest = whole.slice(start + thought.length);
  const close = rest.slice(0, Math.max(0, rest.lastIndexOf(answer))).trim();
  return { open: whole.slice(0, start).trim(), close: close || THINK.close };
}

/** A branch's `text` and `thought`, as chat would have returned them. A continued one came as a completion. */
export function messageOf(branch) {
  const { tokens, given, markup, text, thought } = branch;
  if (!given) return { text, thought };
  const whole = piecesOf(branch).join("").trimStart();
  if (markup && whole.startsWith(markup.open)) {
    const [inside, ...after] = whole.slice(markup.open.length).split(markup.close);
    return { text: after.join(markup.close).trimStart(), thought: inside.trim() };
  }
  // The API wrote U+FFFD for each byte that finishes a character of its prompt.
  const drawn = tokens.slice(given, given + 3).flatMap((token) => token.bytes);
  const start = drawn.findIndex(startsCharacter);
  const seam = start < 0 ? drawn : drawn.slice(0, start);
  return { text: givenText([...tokens.slice(0, given), { bytes: seam }]) + text.slice(seam.length), thought: "" };
}

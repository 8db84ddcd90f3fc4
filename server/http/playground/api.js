// Calls to the server's public routes. Paths are relative, so the page works behind a prefix.

import { askForKey, keyHeader } from "./key.js";
import { Problem } from "./notices.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, then try again.";
const BROKEN = "The connection to the server broke. Check that it is running, then try again.";

const failing = (message, signal) => (error) => {
  throw signal?.aborted ? error : new Problem(message);
};

const problemOf = ({ message, param }) => new Problem(message.replace(": Input should be", " must be"), param);

async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...keyHeader() };
  const request = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const response = await fetch(path, request).catch(failing(UNREACHABLE, signal));
  if (response.ok) return response;
  if (response.status === 401) {
    if (await askForKey()) return send(path, body, signal);
    throw new Problem("This server needs an API key. Run asks for it again.");
  }
  const refusal = await response.json().catch(() => null);
  throw problemOf(
    refusal?.error?.message ? refusal.error : { message: `The server answered with status ${response.status}.` },
  );
}

export const call = async (path, body, signal) =>
  (await send(path, body, signal)).json().catch(failing(BROKEN, signal));

/** Resolves once the server has accepted the request, to an iterator of lists of the events that came together. */
export async function stream(path, body, signal) {
  return events(await send(path, body, signal), signal);
}

/** Reads on while its consumer is busy, and then gives all the text that has come. A slow page then keeps up. */
async function* gathered(body) {
  let [text, wake, ended] = ["", () => {}, false];
  const write = (more) => {
    text += more;
    wake();
  };
  const end = () => {
    ended = true;
    wake();
  };
  body.pipeThrough(new TextDecoderStream()).pipeTo(new WritableStream({ write })).then(end, end);
  while (text || !ended) {
    if (!text) await new Promise((resolve) => (wake = resolve));
    const all = text;
    text = "";
    yield all;
  }
}

async function* events(response, signal) {
  let unread = "";
  for await (const text of gathered(response.body)) {
    const whole = (unread + text).split("\n");
    unread = whole.pop();
    const data = whole.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6));
    const parsed = data.filter((each) => each !== "[DONE]").map((each) => JSON.parse(each));
    yield parsed.filter((event) => !event.error);
    const failure = parsed.find((event) => event.error);
    if (failure) throw problemOf(failure.error);
    if (data.includes("[DONE]")) return;
  }
  throw signal.reason ?? new Problem(BROKEN);
}

// Which requests the Copy buttons offer.

import { scoreRequest } from "./labels.js";
import { showError } from "./notices.js";
import { pathOf, record } from "./record.js";
import { again, draftBranch } from "./requests.js";
import { whyForeign } from "./served.js";
import { givenText } from "./text.js";

const CONTINUED = "The prompt’s ids end with the reply up to the token that you chose, and the request gives the rest.";
const UNFINISHED = "The reply did not finish here, so the request goes on beyond what is shown.";

/** What Run would send if it has a new text; what Redo would; and what made the last reply. `write` makes a snippet. */
export async function snippetsOf(tab, write) {
  if (tab === "score") return [{ text: write(scoreRequest()) }];
  const path = pathOf(record[tab]);
  const shown = path.length && !whyForeign(path.at(-1)) ? [["The last reply, as it is shown", path.at(-1)]] : [];
  const drafts = await draftsOf(tab, path).catch((error) => {
    if (!shown.length) throw error;
    showError(error); // A bad setting leaves the shown reply's own request sound.
    return [];
  });
  return [...drafts, ...shown].map(([name, { request, tokens, given, end }]) => {
    const notes = [given && CONTINUED, ["cancelled", "failed"].includes(end) && UNFINISHED];
    return { name, text: write(request, givenText(tokens.slice(0, given))), note: notes.filter(Boolean).join(" ") };
  });
}

/** Pairs of a name and a branch. */
async function draftsOf(tab, path) {
  const last = path.at(-1);
  const [said, earlier] = tab === "chat" ? [record.fields.message, path] : [record.fields.prompt, []];
  const isUnsent = said && (tab === "chat" || said !== last?.said);
  const drafts = [];
  if (!last || isUnsent) drafts.push(["The text that is not yet sent", await draftBranch(tab, { earlier, said })]);
  if (last) {
    const redone = await draftBranch(tab, again(last, path.slice(0, -1)));
    const differs = JSON.stringify(redone.request) !== JSON.stringify(last.request);
    if (differs) drafts.push(["The last reply, with the settings as they are now", redone]);
  }
  return drafts;
}

// Which requests the Copy buttons offer.

import { scoreRequest } from "./labels.js";
import { pathOf, record } from "./record.js";
import { again, draftBranch } from "./requests.js";
import { whyForeign } from "./served.js";
import { givenText } from "./text.js";

const CONTINUED = "The prompt’s ids end with the reply up to the token that you chose, and the request gives the rest.";

/** What Run would send if it has a new text; what Redo would; and what made the last reply. `write` makes a snippet. */
export async function snippetsOf(tab, write) {
  if (tab === "score") return [{ text: write(scoreRequest()) }];
  const path = pathOf(record[tab]);
  const last = path.at(-1);
  const [said, depth] = tab === "chat" ? [record.fields.message, path.length] : [record.fields.prompt, 0];
  const branches = new Map();
  if (!last || (said && (tab === "chat" || said !== last.said))) {
    branches.set("The text that is not yet sent", await draftBranch(tab, { depth, said }));
  }
  if (last) {
    const redone = await draftBranch(tab, { ...again(last, path.length - 1), seed: last.request.body.seed });
    const same = JSON.stringify(redone.request) === JSON.stringify(last.request);
    if (!same) branches.set("The last reply, with the settings as they are now", redone);
    if (!whyForeign(last)) branches.set("The last reply, as it is shown", last);
  }
  return [...branches].map(([name, { request, tokens, given }]) => {
    return { name, text: write(request, givenText(tokens.slice(0, given))), note: given ? CONTINUED : "" };
  });
}

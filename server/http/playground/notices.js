// What the page has to tell: errors, beside the field at fault, and lasting notices at its top.

import { byId, element } from "./dom.js";

/** An error in words for the user. `param` names the request's field, as in the API's own errors. */
export class Problem extends Error {
  constructor(message, param = null) {
    super(message);
    this.param = param;
  }
}

export function clearErrors() {
  byId("error").textContent = "";
  byId("problem")?.remove();
  for (const control of document.querySelectorAll("[aria-invalid]")) {
    control.removeAttribute("aria-invalid");
    control.removeAttribute("aria-describedby");
  }
}

/** A field's holder lists in `data-params` the names that the API has for it. */
export function showError(error) {
  if (error.name === "AbortError") return;
  if (!(error instanceof Problem)) reportError(error);
  clearErrors();
  const param = error.param?.match(/^\w+/)?.[0];
  const holders = [...document.querySelectorAll("[data-params]")].filter((node) => !node.closest("[hidden]"));
  const holder = holders.find((node) => node.dataset.params.split(" ").includes(param));
  const problem = holder && element("p", { id: "problem", role: "alert" }, error.message);
  if (holder) {
    holder.append(problem);
    const controls = holder.querySelectorAll("input, textarea, select");
    if (controls.length === 1) {
      controls[0].setAttribute("aria-invalid", "true");
      controls[0].setAttribute("aria-describedby", "problem");
    }
  } else {
    byId("error").textContent = error.message;
  }
  (holder ?? byId("error")).scrollIntoView({ block: "nearest" });
}

/** There is one notice at most on each `topic`. */
export function notify(topic, text, ...actions) {
  if (byId(`${topic}-notice`)?.firstChild.textContent === text) return;
  dismiss(topic);
  const properties = { id: `${topic}-notice`, className: "notice", role: "alert" };
  byId("notices").append(element("div", properties, element("p", {}, text), ...actions));
}

export const dismiss = (topic) => byId(`${topic}-notice`)?.remove();

// The only way that the page makes elements. Strings become text nodes, so no text is ever read as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (text, ariaLabel, onclick) => element("button", { type: "button", ariaLabel, onclick }, text);

export function table(headings, rows) {
  const head = element("tr", {}, ...headings.map((text) => element("th", { scope: "col" }, text)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows));
}

export const cell = (...children) => element("td", {}, ...children);

export function percent(probability) {
  return probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}

export function bar(probability, kind) {
  const fill = element("i");
  fill.style.width = `${100 * probability}%`;
  const figure = element("span", { className: "figure" }, percent(probability));
  return element("div", { className: `bar ${kind}` }, element("span", { className: "track" }, fill), figure);
}

/** A token with its spaces and line ends made visible. */
export const visible = (text) => text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");

export const spelled = (text) => element("code", {}, visible(text));

export const lines = (text) => text.split("\n").filter((line) => line !== "");

// Building the page. Strings only ever become text nodes, so users' text stays text.

/** h("td.figure", {title: "…"}, children…). Children that are null or false are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.filter(Boolean).join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  fill(element, children);
  return element;
}

function fill(element, ...children) {
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  element.replaceChildren(...shown);
}

const card = (title, subtitle, ...children) =>
  h("section.card", h("h3", title), subtitle && h("small", subtitle), children);

const tile = (label, value, note, kind = "") =>
  h(`div.card.tile.${kind}`, h("small", label), h("strong", value), note && h("small", note));

const empty = (text) => h("p.card.empty", text);

/** trainmark's own messages mark flags and commands with backticks. */
const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, odd) => (odd % 2 ? h("code", part) : part));

const bullets = (items) =>
  h(
    "ul",
    items.map((item) => h("li", prose(item))),
  );

const swatch = (colour) => h("span.swatch", { style: `background: ${colour}` });

const key = (entries) =>
  h(
    "div.key",
    entries.map(([colour, label]) => h("span", swatch(colour), label)),
  );

/** `figures` are the columns that align right. */
function table(headers, rows, figures = []) {
  const cells = (tag, row) =>
    h(
      "tr",
      row.map((cell, column) => h(figures.includes(column) ? `${tag}.figure` : tag, cell)),
    );
  const head = headers && h("thead", cells("th", headers));
  return h(
    "table.facts",
    head,
    h(
      "tbody",
      rows.map((row) => cells("td", row)),
    ),
  );
}

/** Buttons of which one is pressed. */
function choice(labels, chosen, choose) {
  const button = ([value, label]) =>
    h("button", { "aria-pressed": value === chosen, onclick: () => choose(value) }, label);
  return h("div.buttons", Object.entries(labels).map(button));
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const words = (name) => name.replaceAll("_", " ");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const when = (run) => run.started.slice(0, 16).replace("T", " ");
const distinct = (values) => [...new Set(values)];

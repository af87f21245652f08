// DOM and formatting helpers. Strings only become text nodes, so a run's text cannot be markup.

const BLUE = "#0072b2",
  ORANGE = "#e69f00",
  GREEN = "#009e73",
  PINK = "#cc79a7";
const SKY = "#56b4e9",
  RED = "#d55e00",
  GREY = "#a3adb8",
  YELLOW = "#d9c62e";

const find = (selector) => document.querySelector(selector);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}

const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (text) => html("p", { class: "note" }, text);

function legend(entries) {
  const keys = entries.map(({ name, colour }) => {
    const swatch = html("i", {});
    swatch.style.background = colour;
    return html("span", {}, swatch, name);
  });
  return html("div", { class: "legend" }, keys);
}

function table(head, rows) {
  const row = (tag, cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html(tag, {}, cell)),
    );
  return html(
    "table",
    {},
    row("th", head),
    rows.map((cells) => row("td", cells)),
  );
}

const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });
const brief = (number) =>
  number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
const percent = (share) => `${count(100 * (share || 0))}%`;
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const most = (numbers) => numbers.reduce((best, each) => Math.max(best, each), -Infinity);
const least = (numbers) => -most(numbers.map((each) => -each));
const range = (length) => Array.from({ length }, (_, index) => index);

function clock(seconds) {
  const tenths = Math.round(10 * seconds),
    two = (number) => String(number).padStart(2, "0");
  const whole = Math.floor(tenths / 10),
    minutes = Math.floor(whole / 60);
  const start = minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${two(minutes % 60)}`;
  return `${start}:${two(whole % 60)}${tenths % 10 ? `.${tenths % 10}` : ""}`;
}

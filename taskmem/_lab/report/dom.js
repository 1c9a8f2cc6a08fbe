// What every part of the page builds with. Stored text only ever becomes text nodes, never markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const percent = (share) => `${Math.round(100 * share)}%`;
const number = (value) => value.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const when = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
const FOLDED_CHARS = 900;
const FOLDED_LINES = 12;

// html("p.quiet", {id: "x"}, "text", node). Children that are null, false or "" are left out.
function html(name, ...children) {
  const [tag, ...classes] = name.split(".").filter(Boolean);
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const section = (title, ...children) => html("section", html("h2", { tabIndex: -1 }, title), children);
const quiet = (...children) => html("p.quiet", children);
const line = (...parts) => html("div.line.quiet", parts.flat().filter(Boolean).map((part) => html("span", part)));
const button = (text, onclick, style = "") => html(`button.${style}`, { type: "button", onclick }, text);
const field = (text, control, style = "") => html(`label.${style}`, text, control);
const rows = (entries, build) => html("ul.rows", entries.map((entry) => html("li", build(entry))));
const table = (heads, cells) => html("table",
  html("tr", heads.map((head) => html("th", { scope: "col" }, head))),
  cells.map((row) => html("tr", row.map((cell) => html("td", cell)))));

// `options` are [value, text] pairs.
function choice(text, name, options, value, onchange) {
  const select = html("select", { name, id: name, onchange }, options.map(([value, text]) => html("option", { value }, text)));
  select.value = value ?? options[0][0];
  select.setAttribute("aria-label", text);
  return field(text, select);
}

// The address after the # says all that is shown, so a view survives Back and a reload, and can be passed on.
function address(path, asked = {}) {
  const query = new URLSearchParams(Object.entries(asked).filter(([, value]) => value)).toString();
  return `#${path}${query && `?${query}`}`;
}

function here() {
  const [path, ...query] = location.hash.slice(1).split("?");
  const [view, key] = path.split("/");
  return { view: view || "overview", key, asked: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

const link = (text, path, asked, style = "") => html(`a.${style}`, { href: address(path, asked) }, text);

// Words, and phrases in double quotes.
const termsOf = (query = "") => [...query.toLowerCase().matchAll(/"([^"]+)"|([^\s"]+)/g)].map((match) => match[1] ?? match[2]);

// The text, with the current search's matches marked.
function marked(text) {
  const terms = here().view === "try" ? [] : termsOf(here().asked.q).sort((one, other) => other.length - one.length);
  if (!text || !terms.length) return [text];
  const pattern = new RegExp(`(${terms.map((term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|")})`, "giu");
  return text.split(pattern).map((part, n) => (n % 2 ? html("mark", part) : part));
}

// All of a text. A long one starts folded, unless it holds a match.
function whole(text, tag = "div") {
  if (!text) return null;
  const parts = marked(text);
  const node = html(`${tag}.text`, parts);
  if (parts.length > 1 || (text.length < FOLDED_CHARS && text.split("\n").length < FOLDED_LINES)) return node;
  const toggle = () => {
    const folded = node.classList.toggle("folded");
    more.textContent = folded ? `Show all ${number(text.length)} characters` : "Show less";
    more.ariaExpanded = !folded;
  };
  const more = button("", toggle, "small");
  toggle();
  return [node, more];
}

const STYLES = { success: "good", approved: "good", right: "good", failure: "bad", rejected: "bad", wrong: "bad", flagged: "bad" };
const badge = (word) => html(`span.badge.${STYLES[word] ?? "quiet"}`, word);
const owner = ({ user, project, author }) => Object.entries({ user, project, "shared by": author })
  .map(([what, name]) => name && html("span", `${what} `, marked(name)));
const scoreOf = (verdict) => (verdict?.score == null ? "" : `score ${verdict.score}${verdict.out_of > 1 ? ` of ${verdict.out_of}` : ""}`);

function verdictOf(verdict, [good, bad], ...more) {
  if (!verdict) return null;
  const word = verdict.success === null ? (verdict.score === null ? "comment" : "undecided") : verdict.success ? good : bad;
  return html("div", line(badge(word), scoreOf(verdict), more), whole(verdict.comment));
}

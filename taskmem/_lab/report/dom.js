"use strict";
// What every part of the page builds with. Stored text only ever becomes text nodes, never markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const live = !data.file;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const when = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

// html("p.quiet", {id: "x"}, "text", node). Children that are null, false or "" are left out.
function html(name, ...children) {
  const [tag, ...classes] = name.split(".").filter(Boolean);
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const STYLES = { success: "good", approved: "good", right: "good", failure: "bad", rejected: "bad", withheld: "bad", wrong: "bad" };
const section = (title, ...children) => html("section", html("h2", { tabIndex: -1 }, title), children);
const quiet = (...children) => html("p.quiet", children);
const line = (...parts) => html("div.line", parts.flat().filter(Boolean).map((part) => html(`span.${STYLES[part] ?? ""}`, part)));
const button = (text, onclick, more = {}) => html("button", { type: "button", onclick, ...more }, text);
const field = (text, control, style = "") => html(`label.${style}`, text, control);
const link = (text, path, asked, style = "") => html(`a.${style}`, { href: address(path, asked) }, text);

// A list whose entries past the first `shown` wait behind a button.
function rows(entries, build, shown = 25) {
  const list = html("ul.rows", entries.slice(0, shown).map((entry) => html("li", build(entry))));
  const more = button(`Show more of the ${entries.length}`, () => holder.replaceWith(rows(entries, build, shown + 100)));
  const holder = html("div", list, entries.length > shown && more);
  return holder;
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

// A request in the page's own scope. The browser adds the token that it was given for the page.
async function ask(path, body) {
  const url = new URL(path, location.origin + location.pathname);
  const { user, project } = data.overview.scope;
  url.search = new URLSearchParams(Object.entries({ user, project }).filter(([, value]) => value));
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const answer = await fetch(url, post).catch(() => {
    throw new Error("The proxy does not answer. Check that it is running, and try again.");
  });
  const content = await answer.json().catch(() => null);
  if (answer.ok && content) return content;
  throw new Error(content?.error?.message ?? `The proxy answered with status ${answer.status}. See its log, and try again.`);
}

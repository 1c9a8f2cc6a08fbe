// Runs: reading them from the file or the proxy, searching them, and showing one whole.
const RUNS_A_READ = 50;
const A_PAGE = 25;
const SPEAKERS = { system: "System", user: "User", assistant: "Agent", tool: "Result" };
const RELATIONS = { broke: "broke", supports: "are evidence for", contradicts: "contradict", served: "were served" };
const known = new Map(data.file?.runs.map((run) => [run.key, { ...run, prompt: data.file.prompts[run.prompt] }]));

async function runsOf(keys) {
  const missing = keys.filter((key) => !known.has(key));
  if (live && missing.length) for (const run of await ask("report/episodes", { keys: missing })) known.set(run.key, run);
  return keys.map((key) => known.get(key)).filter(Boolean);
}

// Phones and word processors curl quotation marks. Straightening them keeps every letter in its place.
const straight = (text) => text.replace(/[“”„«»]/g, '"').replace(/[‘’]/g, "'");
const termsOf = (query = "") => [...straight(query).toLowerCase().matchAll(/"([^"]+)"|([^\s"]+)/g)].map((match) => match[1] ?? match[2]);
const said = (run, role) => run.messages.filter((message) => message.role === role).flatMap(({ text, calls = [] }) => [text, ...calls]);
const comments = (run) => [...run.outcomes, ...run.messages.map(({ verdict }) => verdict)].map((verdict) => verdict?.comment);
const PLACES = {
  "": ["The whole run", (run) => [...Object.keys(SPEAKERS).flatMap((role) => said(run, role)), ...comments(run), run.id, run.user, run.project, ...run.tags]],
  user: ["The user's words", (run) => said(run, "user")],
  agent: ["The agent's words and calls", (run) => said(run, "assistant")],
  results: ["Tools' results", (run) => said(run, "tool")],
  comments: ["Comments", comments],
  prompt: ["System prompt and advice", (run) => [run.prompt, ...Object.values(run.advice)]],
};

// The run with an excerpt around the first term, or null if it is not what was asked for.
function match(run, { q, place, outcome, arm, rule, as = "broke" }) {
  const isExplained = () => run.broke.some((id) => (adviceFor(id)?.status ?? "rejected") !== "rejected");
  if (rule && !(rule === "none" ? run.failed && !isExplained() : adviceFor(rule)?.ids.some((id) => run[as]?.includes(id)))) return null;
  if ((outcome && outcome !== run.outcome) || (arm && arm !== run.arm)) return null;
  const terms = termsOf(q);
  const text = terms.length ? (PLACES[place] ?? PLACES[""])[1](run).join("\n") : "";
  const lower = straight(text).toLowerCase();
  if (!terms.every((term) => lower.includes(term))) return null;
  const at = lower.indexOf(terms[0]);
  return { ...run, excerpt: text.slice(Math.max(text.lastIndexOf("\n", at) + 1, at - 60), at + 200).split("\n")[0] };
}

function marked(text) {
  const terms = termsOf(here().asked.q).sort((one, other) => other.length - one.length);
  if (!text || !terms.length) return [text];
  const pattern = new RegExp(`(${terms.map((term) => term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|")})`, "giu");
  let at = 0;
  return straight(text).split(pattern).map(({ length }) => text.slice(at, (at += length))).map((part, n) => (n % 2 ? html("mark", part) : part));
}

const runFacts = (run) => line(run.outcome, run.arm, when(run.at), run.user && `user ${run.user}`, run.project && `project ${run.project}`, run.tags);

function runRow(run, asked) {
  const detail = run.excerpt || comments(run).find(Boolean);
  return [link(marked(run.task), `episodes/${run.key}`, asked, "title.clamp"), runFacts(run), detail && html("p.clamp", marked(detail))];
}

// Runs are read, newest first, only until the page is full, so a rare word takes longer.
async function listPage(asked) {
  const keys = data.overview.rows.filter((key) => live || known.has(key));
  const wanted = Number(asked.shown) || A_PAGE;
  const [found, turn] = [[], shown];
  for (let read = 0; read < keys.length && found.length <= wanted && turn === shown; read += RUNS_A_READ) {
    byId("matches")?.replaceChildren(`Searching, ${read} of ${counted(keys.length, "run")} read…`);
    found.push(...(await runsOf(keys.slice(read, read + RUNS_A_READ))).map((run) => match(run, asked)).filter(Boolean));
  }
  const onsubmit = (event) => {
    event.preventDefault();
    go(address("episodes", { ...Object.fromEntries(new FormData(form)), rule: asked.rule, as: asked.as }));
  };
  const choice = (text, name, options) => field(text, html("select", { name, id: name, onchange: onsubmit },
    options.map(([value, text = value]) => html("option", { value, selected: value === asked[name] }, text))));
  const form = html("form", { role: "search", onsubmit },
    field('Words, or "a phrase"', html("input", { id: "search", name: "q", type: "search", value: asked.q ?? "" }), "wide"),
    choice("In", "place", Object.entries(PLACES).map(([name, [text]]) => [name, text])),
    choice("Outcome", "outcome", [["", "Any"], ["success"], ["failure"], ["unjudged"]]),
    choice("Holdout", "arm", [["", "Any"], ["with memory"], ["held out"]]), html("button", "Search"));
  const narrowed = asked.rule === "none" ? "Only the failures that no rule explains. "
    : [`Only the runs that ${RELATIONS[asked.as ?? "broke"]} `, link("this advice", `advice/${asked.rule}`), ". "];
  return section("Runs", form, asked.rule && html("p", narrowed, link("Show all", "episodes")),
    html("p.quiet", { id: "matches", role: "status" },
      found.length > wanted ? `More than ${wanted} runs, newest first.` : found.length ? `${counted(found.length, "run")}, newest first.` : "Nothing matches."),
    html("div", { id: "episodes" }, rows(found.slice(0, wanted), (run) => runRow(run, { q: asked.q }), wanted)),
    found.length > wanted && button("Show more", () => go(address("episodes", { ...asked, shown: wanted + 2 * A_PAGE })), { id: "more" }),
    keys.length < data.overview.rows.length && html("p.quiet", { id: "extent" },
      `This file holds ${keys.length} of ${counted(data.overview.rows.length, "run")}. For the rest, use the proxy's page, or more --episodes or --megabytes.`));
}

async function runPage(key, asked) {
  const [run] = await runsOf([key]);
  if (!run) throw new Error(live ? "This run is not stored any more, or belongs to another user or project." : "This file does not hold that run.");
  const related = (title, ids) => ids.length > 0 && [html("h3", title), rows(ids, (id) => (
    adviceFor(id) ? adviceRow(adviceFor(id)) : run.advice[id] ? [html("p.clamp", run.advice[id]), line(id)] : quiet("It is not stored any more.")))];
  const prompt = run.prompt && html("div.text", marked(run.prompt));
  const cited = adviceFor(asked.from)?.steps ?? [];
  return [
    section(`Run ${run.id}`, runFacts(run), asked.from && html("p", link("Back to the advice", `advice/${asked.from}`)),
      judging(run), html("div", { id: "outcomes" }, run.outcomes.map((outcome) => verdictOf(outcome, "success", "failure"))),
      html("div", { id: "rules" }, related("It broke", run.broke), related("It contradicts", run.contradicts),
        related("It is evidence for", run.supports.filter((id) => !run.broke.includes(id)))),
      html("details", { id: "served" }, html("summary", `It was served ${counted(run.served.length, "item")}`), related("Advice", run.served))),
    section("Conversation", prompt && html("details", { open: Boolean(prompt.querySelector("mark")) }, html("summary", "System prompt"), prompt),
      html("div", { id: "conversation" }, run.messages.map(({ role, name, text, calls = [], error, step, verdict }) => (
        html(`div.message.${error ? "error" : role}.${cited.includes(step) ? "cited" : ""}`, line(html("strong", error ? "Error" : SPEAKERS[role]), name),
          whole(text, role === "tool" ? "pre" : "div"), calls.map((call) => whole(call, "pre")), verdictOf(verdict, "right", "wrong")))))),
  ];
}

// All of a text. A long one starts folded, unless it holds a match.
function whole(text, tag) {
  const node = text && html(`${tag}.text`, marked(text));
  if (!text || text.length < 900 || node.querySelector("mark")) return node;
  node.classList.add("folded");
  return [node, button("Show all", ({ target }) => {
    node.classList.remove("folded");
    target.remove();
  })];
}

function verdictOf(verdict, good, bad) {
  if (!verdict) return null;
  const score = verdict.score !== null && `score ${verdict.score}${verdict.out_of ? ` of ${verdict.out_of}` : ""}`;
  return html("div", line(verdict.success === null ? "comment" : verdict.success ? good : bad, score), whole(verdict.comment, "div"));
}

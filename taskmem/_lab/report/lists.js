// The lists of episodes and of advice, with their search.
const STATUSES = ["learned", "approved", "flagged", "rejected"];
const ORDERS = { served: "the most served first", newest: "the newest first", worst: "the least useful first" };
const TYPING_MS = 250;

function episodeFacts(episode) {
  const { outcome, arm, tag } = episode.facets;
  return line(badge(outcome[0]), scoreOf(episode.ending), data.overview.all.holdout && arm, counted(episode.length, "step"),
    when(episode.at), owner(episode), tag.map((each) => html("span", marked(each))));
}

function episodeRow(episode, step) {
  const comment = episode.ending?.comment;
  return [
    link(marked(episode.task || episode.id), `episodes/${episode.key}`, { q: here().asked.q, step }, "title.clamp"),
    episodeFacts(episode),
    comment && html("p.clamp", marked(comment)),
    excerptOf(episode, [episode.task, comment, episode.user, episode.project, ...episode.facets.tag]),
  ];
}

function adviceFacts(item) {
  const useful = `usefulness ${item.usefulness > 0 ? "+" : ""}${item.usefulness.toFixed(2)}`;
  return line(item.facets.status.map(badge), item.facets.kind, item.served ? `served in ${counted(item.served, "episode")}` : "not served yet",
    item.runs_for + item.runs_against > 0 && `${counted(item.runs_for, "run")} for it, ${number(item.runs_against)} against`,
    item.won + item.lost > 0 && `${number(item.won)} won, ${number(item.lost)} lost`,
    item.trials > 0 && html(`span.${item.usefulness > 0 ? "good" : item.usefulness < 0 ? "bad" : ""}`, useful),
    owner(item));
}

function adviceRow(item, style = "title.clamp") {
  return [link(marked(item.text), `advice/${item.key}`, { q: here().view !== "try" && here().asked.q }, style), adviceFacts(item), excerptOf(item, [item.text.slice(0, 120)])];
}

// Where a match lies, unless the row shows it already.
function excerptOf({ excerpt, indirect }, shown) {
  const [term] = termsOf(here().asked.q);
  if (!excerpt || (!indirect && shown.some((text) => text?.slice(0, 120).toLowerCase().includes(term)))) return null;
  return html("p.quiet.clamp", indirect && "In its system prompt or advice: ", marked(excerpt));
}

async function listPage(kind, asked) {
  const choices = { tool: [], tag: [] };
  const filters = kind === "episodes"
    ? { outcome: ["success", "failure", "unjudged"], arm: data.overview.all.holdout ? ["with memory", "held out", "outside the holdout"] : [], status: STATUSES, ...choices }
    : { status: [...STATUSES, "pinned", "current", "replaced"], kind: ["rule", "quoted step", "note"], ...choices };
  const linked = { served: asked.served, step: asked.step };
  const matches = html("p.quiet", { id: "matches", role: "status" });
  const found = html("div", { id: kind });
  let latest = 0, running = Promise.resolve(), timer, typing = false;

  async function fill(asked) {
    const turn = ++latest;
    matches.textContent = "Searching…";
    // One search at a time, and only the latest, so that typing does not pile work on the proxy.
    const answer = await (running = running.then(() => turn === latest && source.list(kind, asked)).catch((error) => error));
    if (turn !== latest) return;
    if (answer instanceof Error) return matches.replaceChildren(html("span.bad", answer.message));
    const order = kind === "advice" ? ORDERS[asked.sort] ?? ORDERS.served : "the newest first";
    const last = kind === "episodes" && asked.q ? "; those that match only in their system prompt or advice come last" : "";
    const narrowed = asked.q || data.search.facets.some((name) => asked[name]);
    matches.textContent = answer.total ? `${answer.more ? "At least " : ""}${counted(answer.total, kind === "advice" ? "item" : "episode")}, ${order}${last}.`
      : narrowed ? "Nothing matches. Try fewer words or filters." : "There is none yet.";
    found.replaceChildren(html("div", rows(answer.rows, kind === "advice" ? adviceRow : episodeRow), pager(kind, asked, answer)));
  }

  // One stretch of typing is one entry in the browser's history.
  function update(typed) {
    clearTimeout(timer);
    if (!form.isConnected) return;
    const now = { ...Object.fromEntries(new FormData(form)), ...linked };
    history[typed && typing ? "replaceState" : "pushState"](null, "", address(kind, now));
    typing = typed;
    fill(now);
  }

  const hint = kind === "advice" ? "Search advice and its evidence" : "Search messages, calls, results and comments";
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(update, TYPING_MS, true);
  };
  const form = html("form", { role: "search", onsubmit: (event) => { event.preventDefault(); update(true); } },
    field(hint, html("input", { id: "search", name: "q", type: "search", value: asked.q ?? "", placeholder: 'Words, or "a phrase"', oninput }), "wide"),
    Object.entries(filters).map(([name, values]) => {
      const options = [...new Set([...values, asked[name]])].filter(Boolean).map((value) => [value, value]);
      const text = kind === "episodes" && name === "status" ? "Status of its advice" : capital(name);
      return Object.assign(choice(text, name, [["", "Any"], ...options], asked[name], () => update(false)), { hidden: !options.length });
    }),
    kind === "advice" && choice("Order", "sort", Object.entries(ORDERS).map(([name, text]) => [name, capital(text.slice(4))]), asked.sort, () => update(false)));
  await fill(asked);
  // These take the proxy longer, so the list does not wait for them.
  source.choices().then((offered) => {
    for (const [name, values] of Object.entries(offered)) {
      const select = form.elements[name];
      for (const value of values) if (value !== asked[name]) select.append(html("option", { value }, value));
      select.parentNode.hidden = select.length < 2;
    }
  }, (error) => matches.replaceChildren(html("span.bad", error.message)));
  return section(capital(kind), form,
    (asked.served || asked.step) && html("p", asked.served ? ["Only those that were served ", link("this advice", `advice/${asked.served}`)] : "Only those that took one step",
      ". ", link("Show all", kind)),
    matches, found,
    kind === "advice" && quiet("Usefulness runs from −1 to 1. It is the credit that an item has earned from outcomes in its own scope."),
    !live && html("p.quiet", { id: "extent" }, extentOf(kind)));
}

function pager(kind, asked, { total, page, more }) {
  const pages = Math.ceil(total / data.search.page);
  return pages > 1 && html("nav.line", { ariaLabel: "Pages of results" },
    page > 1 && link("Previous", kind, { ...asked, page: page - 1 }),
    html("span.quiet", `Page ${page} of ${number(pages)}${more ? " or more" : ""}`),
    page < pages && link("Next", kind, { ...asked, page: page + 1 }));
}

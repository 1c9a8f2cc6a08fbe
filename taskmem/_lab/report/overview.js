// The first page, with the answers of `taskmem stats`, and the lists of advice.
const adviceFor = (id) => data.overview.advice.find((item) => item.ids.includes(id));
const adviceRow = (item) => [link(item.text, `advice/${item.key}`, {}, "title.clamp.long"), line(item.facts)];

function overviewPage() {
  const { playbook, versions, mistakes, helping, cost, ...byTag } = data.overview.answers;
  const widest = Math.max(...mistakes.items.flatMap(({ shares }) => shares), 0.01);
  const mistake = (item) => {
    const [, count, rest] = item.text.match(/^(\S+ failed runs?)(.*)/s);
    const text = [html("strong", count), rest];
    return [link(text, item.id ? `advice/${item.id}` : "episodes", { rule: !item.id && "none" }, "title.clamp.long"), facts(item, widest)];
  };
  return [
    !data.overview.rows.length && firstSteps(),
    html("div.columns",
      html("div", answer("mistakes", mistakes, mistake, 12)),
      html("div", answer("helping", helping), answer("cost", cost),
        answer("playbook", playbook, ({ id }) => adviceRow(adviceFor(id)), 12),
        Object.entries(byTag).map(([name, split]) => answer(name, split, undefined, 5)))),
    answer("versions", versions, versionRow, 5),
  ];
}

function answer(id, { title, said, items, caveat }, build = (item) => [item.text, facts(item)], shown) {
  return Object.assign(section(title, said.map((text) => html("p", text)), rows(items, build, shown), caveat && quiet(caveat)), { id });
}

// An item's facts, each beside its bar if it has one. `widest` is the share that fills a bar.
function facts({ facts: texts, shares }, widest = 1) {
  if (!shares.length) return line(texts);
  return html("div.bars", texts.map((text, n) => {
    const bar = html(`div.bar.${n ? "after" : ""}`);
    bar.style.width = `${(100 * shares[n]) / widest}%`;
    return [html("span", text), bar];
  }));
}

function versionRow({ id, text, facts: changes }) {
  return html("details", html("summary", `${text}: ${counted(changes.length, "change")}`),
    changes.map((change) => html("p.text", change)), line(id), rollingBack(id));
}

function firstSteps() {
  const { user, project } = data.overview.scope;
  return section("No runs yet",
    (user || project) && html("p", "If you expected some, check the user and the project, or leave them out to see everyone's."),
    live && !data.overview.read_only && html("p", `Set your agent's base URL to ${new URL("../v1", location.origin + location.pathname)}.`),
    html("p", "Bring in logs with ", html("code", "taskmem import FILE"), ", or store a run with ", html("code", "memory.add_messages()"), "."));
}

function adviceLists() {
  const { advice } = data.overview;
  const lists = {
    "Waiting for a review": advice.filter(({ waiting }) => waiting),
    "Not waiting": advice.filter(({ waiting, kind }) => !waiting && kind !== "note"),
    Notes: advice.filter(({ kind }) => kind === "note"),
  };
  return Object.entries(lists).map(([title, items], n) => (!n || items.length > 0)
    && section(`${title}: ${items.length}`, html("div", { id: n ? "" : "waiting" }, rows(items, adviceRow))));
}

async function advicePage(key) {
  const item = adviceFor(key);
  if (!item) return section("It is not stored any more", html("p", link("See the advice that is", "advice")));
  const runs = await runsOf(item.runs);
  const [buttons, rewording] = item.kind === "note" ? [] : reviewing(item);
  const all = (text, as) => link(text, "episodes", { rule: item.key, as });
  return html("div.columns",
    section(`A ${item.kind}`, buttons, html("p.text", { id: "wording" }, item.text), html("div", { id: "facts" }, line(item.facts, item.id)),
      item.status === "withheld" && html("p", "It is not served, since it repeats a rule that a person has reviewed."),
      item.original && quiet("Before it was reworded: ", item.original), rewording),
    section("The latest runs behind it", html("div", { id: "evidence" }, rows(runs, (run) => runRow(run, { from: item.key }))),
      line(item.kind === "rule" && [all("All runs for it", "supports"), all("that broke it", "broke"), all("against it", "contradicts")],
        all("All that were served it", "served"))));
}

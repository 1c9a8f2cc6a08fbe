"use strict";
// Stored text only ever becomes text nodes, never markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const percent = (share) => `${Math.round(100 * share)}%`;
const number = (value) => value.toLocaleString("en");
const when = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function html(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A chart of shares. x runs from 0 to 1; a series is {name, style, joined, points: [{x, y, tip, size}]}.
function chart(label, series, ticks, [low, high]) {
  const px = (x) => 50 + 890 * x;
  const py = (y) => 190 - (180 * (y - low)) / (high - low);
  const plot = svg("svg", { viewBox: "0 0 960 220", role: "img", "aria-label": label });
  for (let n = 0; n <= 4; n++) {
    const y = low + ((high - low) * n) / 4;
    plot.append(svg("line", { x1: px(0), x2: px(1), y1: py(y), y2: py(y) }));
    plot.append(svg("text", { x: px(0) - 10, y: py(y) + 4, "text-anchor": "end" }, percent(y)));
  }
  for (const [x, text] of ticks) {
    plot.append(svg("text", { x: px(x), y: 214, "text-anchor": x === 0 ? "start" : x === 1 ? "end" : "middle" }, text));
  }
  const drawn = series.filter(({ points }) => points.length);
  for (const { style, joined, points } of drawn) {
    if (joined) plot.append(svg("polyline", { class: style, points: points.map(({ x, y }) => `${px(x)},${py(y)}`).join(" ") }));
    for (const { x, y, tip, size } of points) {
      plot.append(svg("circle", { class: style, cx: px(x), cy: py(y), r: size ?? 3.5 }, svg("title", {}, tip)));
    }
  }
  return [plot, html("p", "legend", ...drawn.map(({ name, style }) => html("span", style, `● ${name}`)))];
}

function verdictText({ correctness, score, comment }) {
  const mark = correctness === null ? "" : correctness ? "Right." : "Wrong.";
  return [mark, score === null ? "" : `Score ${score}.`, comment].filter(Boolean).join(" ");
}

function stepCard(step) {
  const rows = { Saw: step.observation, Did: step.action, Result: step.result, Verdict: step.verdict && verdictText(step.verdict), Id: step.id };
  const filled = Object.entries(rows).filter(([, text]) => text);
  return html("dl", "step", ...filled.flatMap(([name, text]) => [html("dt", "", name), html("dd", "", text)]));
}

// A row whose body is built when it is first opened.
function row(mark, style, text, aside, body) {
  const node = html("details", "", html("summary", "", html("span", style, mark), html("span", "", text), html("span", "quiet", aside)));
  node.addEventListener("toggle", () => node.append(...body()), { once: true });
  return node;
}

function list(holder, entries, build, first) {
  let shown = 0;
  const more = html("button", "", "Show more");
  const extend = (count) => {
    more.before(...entries.slice(shown, (shown += count)).map(build));
    more.hidden = shown >= entries.length;
  };
  more.addEventListener("click", () => extend(50));
  holder.replaceChildren(more);
  extend(first);
}

function showCounts() {
  const { steps, episodes, succeeded, failed, rules, notes, embedder } = data.summary;
  const success = succeeded + failed ? percent(succeeded / (succeeded + failed)) : "–";
  const tiles = { Steps: number(steps), Episodes: number(episodes), Succeeded: success, "Cached rules": number(rules), Notes: number(notes) };
  byId("counts").append(...Object.entries(tiles).map(([name, value]) => html("div", "", html("dt", "", name), html("dd", "", value))));
  byId("made").textContent = [when(data.made), embedder].filter(Boolean).join(" · ");
}

function showTimeline() {
  const points = data.timeline;
  byId("finding").textContent = data.finding ?? "No episodes are held out. Set retrieve.holdout in the policy to measure what memory adds.";
  if (!points.length) return byId("timeline").append(html("p", "quiet", "No episode has been judged yet."));
  const line = (style, name) => ({
    name, style, joined: true,
    points: points.flatMap(({ at, [style]: [wins, runs] }, n) => runs
      ? [{ x: points.length > 1 ? n / (points.length - 1) : 0.5, y: wins / runs, tip: `${wins} of ${runs}, up to ${when(at)}` }] : []),
  });
  const ticks = points.length > 1 ? [[0, when(points[0].at)], [1, when(points.at(-1).at)]] : [[0.5, when(points[0].at)]];
  const series = [line("memory", data.finding ? "With memory" : "All episodes"), line("held", "Without memory (held out)")];
  byId("timeline").append(...chart("Success over time", series, ticks, [0, 1]));
}

function showItems() {
  if (!data.items.length) return byId("items").append(html("p", "quiet", "Nothing has been served yet."));
  list(byId("items"), data.items, (item) => row(
    item.trials ? `${item.usefulness > 0 ? "+" : ""}${item.usefulness.toFixed(2)}` : "untried",
    item.usefulness > 0 ? "good" : item.usefulness < 0 ? "bad" : "quiet",
    item.text,
    [item.retired && "retired", item.kind, item.trials && `${item.wins} of ${item.trials} won`].filter(Boolean).join(" · "),
    () => [html("p", "quiet", item.id), ...item.steps.map(stepCard)],
  ), 6);
}

function episodeRow(episode) {
  const [mark, style] = episode.success === null ? ["unjudged", "quiet"] : episode.success ? ["success", "good"] : ["failure", "bad"];
  const aside = [episode.held && "held out", episode.who, `${episode.length} step${episode.length === 1 ? "" : "s"}`];
  return row(mark, style, episode.task, aside.filter(Boolean).join(" · "), () => [
    html("p", "quiet", [episode.id, when(episode.at), episode.outcome && verdictText(episode.outcome)].filter(Boolean).join(" · ")),
    ...episode.steps.map(stepCard),
    episode.length > episode.steps.length ? html("p", "quiet", `For the rest, run: taskmem show ${episode.id}`) : "",
  ]);
}

function showEpisodes() {
  const words = (value) => (typeof value === "string" ? value : Object.values(value ?? {}).map(words).join(" "));
  const texts = data.episodes.map((episode) => words(episode).toLowerCase());
  const pool = data.episodes.length < data.summary.episodes ? `the newest ${number(texts.length)}` : number(texts.length);
  const update = () => {
    const terms = byId("search").value.toLowerCase().split(/\s+/);
    const found = data.episodes.filter((_, n) => terms.every((term) => texts[n].includes(term)));
    byId("matches").textContent = `${number(found.length)} of ${pool} episodes`;
    list(byId("episodes"), found, episodeRow, 6);
  };
  byId("search").addEventListener("input", update);
  update();
}

function showFront() {
  const all = data.front;
  if (!all.length) return byId("front").append(html("p", "quiet", "Run taskmem evolve. If its policy file is not the store's own, name it with --policy."));
  const most = 1.05 * Math.max(1, ...all.map(({ tokens }) => tokens));
  const rates = all.map(({ success }) => success);
  const low = Math.min(0.8, Math.floor(5 * Math.min(...rates)) / 5);
  const range = [low, Math.max(low + 0.2, Math.ceil(5 * Math.max(...rates)) / 5)];
  const group = (name, style, size, keep) => ({
    name, style,
    points: all.filter(keep).map(({ name, success, tokens, latency }) => ({
      x: tokens / most, y: success, size, tip: `${name}: ${percent(success)}, ${Math.round(tokens)} tokens, ${Math.round(1000 * latency)} ms`,
    })),
  });
  const series = [
    group("Dominated", "quiet", 3.5, (c) => !c.on_front && !c.adopted),
    group("On the front of success, tokens and latency", "memory", 5, (c) => c.on_front && !c.adopted),
    group("Adopted", "good", 8, (c) => c.adopted),
  ];
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((x) => [x, `${Math.round(x * most)} tokens`]);
  byId("front").append(...chart("Success against tokens for each candidate policy", series, ticks, range));
}

for (const show of [showCounts, showTimeline, showItems, showEpisodes, showFront]) show();

// One episode, whole, and one piece of advice with its evidence.
const SPEAKERS = { system: "System", user: "User", assistant: "Agent", tool: "Result" };

async function episodePage(key, asked) {
  const episode = await source.entry("episodes", key);
  const { given, removed, outcomes } = episode;
  const taught = episode.messages.filter(({ lessons }) => lessons?.length);
  const steps = episode.messages.filter(({ step }) => step);
  const prompt = episode.prompt && html("div.text", marked(episode.prompt));
  return [
    section(["Episode ", marked(episode.id)],
      episodeFacts(episode),
      episode.by_last_step && quiet("No outcome decides it, so the verdict on its last step does."),
      html("div", { id: "outcomes" }, outcomes.map((outcome) => verdictOf(outcome, ["success", "failure"], when(outcome.at)))),
      taught.length > 0 && html("p.line", "The rules that it supports are shown at:",
        taught.map((message) => link(`step ${steps.indexOf(message) + 1}`, `episodes/${key}`, { ...asked, step: message.step }))),
      canAct(episode) && judging(episode)),
    section("Advice that it was served",
      html("div", { id: "served" }, rows(given, adviceRow)),
      removed > 0 && quiet(`${counted(removed, "item")} that it was served ${removed === 1 ? "is" : "are"} no longer stored.`),
      !given.length && !removed && quiet(episode.facets.arm[0] === "held out" ? "None: it was held out." : "None.")),
    section("Conversation",
      prompt && html("details", { open: Boolean(prompt.querySelector("mark")) }, html("summary", "System prompt"), prompt),
      html("div", { id: "conversation" }, episode.messages.map((message) => turn(episode, message, steps.indexOf(message) + 1, asked)))),
  ];
}

function turn(episode, { role, name, text, calls = [], error, step, verdict, lessons = [] }, place, asked) {
  const speaker = html("strong", step ? `Step ${place}: agent` : error ? "Error" : SPEAKERS[role]);
  return html(`div.turn.${lessons.length ? "taught" : ""}.${step && step === asked.step ? "here" : ""}`,
    html(`div.message.${role}.${error ? "error" : ""}`,
      line(speaker, name && html("span", marked(name)), verdict && canAct(episode) && link("Review its quote", `advice/${step}`)),
      whole(text, role === "tool" ? "pre" : "div"),
      calls.map((call) => whole(call, "pre")),
      verdictOf(verdict, ["right", "wrong"])),
    lessons.length > 0 && html("aside", { ariaLabel: `Rules at step ${place}` },
      lessons.map((lesson) => html("div.lesson", line(html("strong", "Learned from this run")), adviceRow(lesson, "title")))));
}

async function advicePage(key) {
  const item = await source.entry("advice", key);
  const [kind] = item.facets.kind;
  return html("div.beside",
    section(capital(kind),
      html("div.text", { id: "wording" }, marked(item.text)),
      adviceFacts(item),
      item.facets.status.includes("flagged") && html("p.bad", "It is approved, but later runs contradict it."),
      line(item.key, when(item.at)),
      item.served > 0 && html("p", link(`The ${counted(item.served, "episode")} that it was served in`, "episodes", { served: item.key })),
      kind !== "note" && reviewing(item)),
    section("Evidence", html("div", { id: "evidence" }, item.evidence.map(evidenceOf)),
      !item.evidence.length && quiet(kind === "note" ? "A note rests on no step." : "It cites no step that is still stored.")));
}

function evidenceOf({ step, saw, did, result, verdict, episodes, taken }) {
  const part = (name, text, tag) => text && [line(html("strong", name)), whole(text, tag)];
  return html("div.evidence",
    part("The agent saw", saw), part("It did", did), part("Result", result, "pre"), verdictOf(verdict, ["right", "wrong"]),
    episodes.length > 0 && html("h3", `In ${counted(taken, "episode")}`),
    rows(episodes, (episode) => episodeRow(episode, step)),
    taken > episodes.length && html("p", link(`All ${number(taken)}`, "episodes", { step })));
}

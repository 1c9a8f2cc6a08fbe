// What only the proxy's page can do: review advice, judge an episode, and try a request.
const canAct = (entry) => live && entry.own && !data.overview.read_only;

// Buttons that each send one write. `send` returns the address to show next. After a refusal, what was typed stays.
function writing(control, actions) {
  const notice = html("p", { id: "notice", role: "status" });
  let busy = false;
  const press = ([text, done, send]) => button(text, async () => {
    if (busy) return;
    busy = true;
    try {
      history.replaceState(null, "", (await send()) ?? location.hash);
      await show({ stay: true });
      byId("notice")?.replaceChildren(html("span.good", done));
      byId("notice")?.focus();
    } catch (error) {
      notice.replaceChildren(html("span.bad", error.message));
    }
    busy = false;
  });
  notice.tabIndex = -1;
  return [html("div.controls", control, actions.filter(Boolean).map(press)), notice];
}

function reviewing(item) {
  if (!live) return quiet("This file only reads. Review it on the proxy's page, or with ", html("code", `taskmem review ${item.key}`), ".");
  if (!canAct(item)) return quiet(item.own ? "The store is open read-only." : "It belongs to a wider scope. Review it on the page that names no user or project.");
  const [status] = item.facets.status;
  const wording = html("textarea", { id: "rewording", value: item.text });
  const unedited = wording.value.trim(); // A text area rewrites line ends, which is no rewording.
  const decide = (status) => async () => {
    const text = status === "approved" && wording.value.trim() !== unedited ? wording.value : undefined;
    const rule = await ask("review", {}, { id: item.key, status, text });
    if (status !== "learned") return address(`advice/${rule.id}`);
    // A quote goes back to its step, and a rule that outlived its evidence goes with its review.
    if (item.facets.kind[0] === "quoted step" && item.evidence.length) return address(`advice/${item.evidence[0].step}`);
    return source.entry("advice", rule.id).then(() => location.hash, () => address("advice"));
  };
  const next = async () => {
    const waiting = await source.list("advice", { status: "learned" }).catch(() => ({ rows: [] }));
    const following = waiting.rows[waiting.rows.findIndex(({ key }) => key === item.key) + 1];
    location.hash = following ? address(`advice/${following.key}`) : address("advice", { status: "learned" });
  };
  return [writing(field("Wording: edit it and approve to reword", wording, "wide"), [
    ["Approve", "Approved.", decide("approved")],
    status !== "rejected" && ["Reject", "Rejected. It is no longer served.", decide("rejected")],
    ["approved", "rejected"].includes(status) && ["Undo review", "The review is undone.", decide("learned")],
  ]), button("Next unreviewed", next)];
}

function judging(episode) {
  const comment = html("textarea", { id: "comment" });
  const judge = (correctness) => async () => {
    if (correctness === null && !comment.value.trim()) throw new Error("Write the comment first.");
    await ask(`report/episodes/${episode.key}`, {}, { verdict: { correctness, comment: comment.value.trim() } });
  };
  return writing(field("Judge it. A comment on what should have happened teaches the most.", comment, "wide"), [
    ["It succeeded", "Judged a success.", judge(true)],
    ["It failed", "Judged a failure.", judge(false)],
    ["Only comment", "The comment is stored.", judge(null)],
  ]);
}

async function tryPage(asked) {
  const request = html("input", { id: "request", name: "q", value: asked.q ?? "", required: true });
  const named = (name, placeholder) => !data.overview.scope[name] && field(capital(name), html("input", { id: name, name, placeholder, value: asked[name] ?? "" }));
  const onsubmit = (event) => {
    event.preventDefault();
    go(address("try", Object.fromEntries(new FormData(event.target))));
  };
  const form = section("Try a request",
    quiet("See what an agent would be told, and why. The request is not stored, and is never held out."),
    html("form", { onsubmit }, field("What a user says", request, "wide"), named("user", "anonymous"), named("project", "none"), html("button", { id: "recall" }, "Recall")));
  if (!asked.q) return form;
  const recall = await ask("report/recall", {}, { q: asked.q, user: asked.user, project: asked.project }).catch((error) => error);
  if (recall instanceof Error) return [form, section("No answer", html("p.bad", { role: "alert" }, recall.message))];
  return [form,
    section("What would be recalled", line(owner(recall), counted(recall.tokens, "token")),
      recall.text ? html("pre.message", { id: "block" }, recall.text) : html("p", "Nothing.")),
    section("Why", html("div", { id: "why" }, rows(recall.explanation, consideredRow)),
      !recall.explanation.length && quiet("Nothing that this user and project can read is near the request."))];
}

function consideredRow({ id, kind, text, served, reason, detail, scores }) {
  return [
    link(text, `advice/${id}`, {}, "title.clamp"),
    line(html(`span.badge.${served ? "good" : "held"}`, served ? "served" : `not served: ${reason}`), kind,
      Object.entries(scores).map(([name, score]) => `${name} ${score.toFixed(2)}`)),
    detail && quiet(detail),
  ];
}

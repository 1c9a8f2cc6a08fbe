// What only the proxy's page can do: review advice, roll back, judge a run, and try a request.
const canAct = ({ own }) => live && own && !data.overview.read_only;
// What has been typed and not sent, by the key of its advice or run.
const drafts = new Map();
// The keys of all advice that has waited for a review, in a fixed order, so that a decision keeps one's place.
const queue = new Set();

const drafted = (id, key, value = "") => html("textarea", { id, value: drafts.get(key) ?? value, oninput: ({ target }) => drafts.set(key, target.value) });

// Buttons that each send one write. They stand above all that a write changes, and one that does not
// apply is disabled, so that a second click never lands on another button.
function writing(key, actions, ...more) {
  const notice = html("p.notice", { role: "status", tabIndex: -1 });
  let busy = false;
  const press = ([text, done, send, disabled]) => button(text, async () => {
    if (busy) return;
    busy = true;
    try {
      if (await send() !== false) {
        drafts.delete(key);
        known.delete(key);
        await show({ stay: true, fresh: true });
        const shownNotice = document.querySelector(".notice");
        shownNotice?.replaceChildren(html("span.good", done));
        shownNotice?.focus({ preventScroll: true });
      }
    } catch (error) {
      notice.replaceChildren(html("span.bad", error.message));
    }
    busy = false;
  }, { disabled });
  return [html("div.controls", actions.map(press), more), notice];
}

// The buttons, and the box for a new wording.
function reviewing(item) {
  if (!live) return [quiet("This file only reads. Review it on the proxy's page, or with ", html("code", `taskmem review ${item.id}`), ".")];
  if (!canAct(item)) return [quiet(item.own ? "The store is open read-only." : "It belongs to a wider scope. Review it on the page that names no user or project.")];
  const wording = drafted("rewording", item.key, item.text);
  const isReworded = () => wording.value.trim() !== item.text.trim();
  const decide = (status) => () => ask("review", { id: item.id, status, text: status === "approved" && isReworded() ? wording.value : undefined });
  const next = () => {
    const keys = [...queue];
    const at = keys.indexOf(item.key);
    const following = [...keys.slice(at + 1), ...keys.slice(0, Math.max(at, 0))].find((key) => adviceFor(key)?.waiting);
    location.hash = address(following ? `advice/${following}` : "advice");
  };
  return [writing(item.key, [
    ["Approve", "Approved.", decide("approved"), false],
    ["Reject", "Rejected. It is no longer served.", decide("rejected"), item.status === "rejected"],
    ["Undo review", "The review is undone.", decide("learned"), !["approved", "rejected"].includes(item.status)],
  ], button("Next unreviewed", next)),
  html("details", { open: drafts.has(item.key) }, html("summary", "Reword it"), field("Edit this, and approve", wording, "wide"))];
}

function rollingBack(version) {
  const question = "Undo what has been learned since this version? Reviews and runs stay.";
  const send = () => confirm(question) && ask("report/rollback", { version });
  return canAct({ own: true }) && writing(version, [["Roll back to this version", "Rolled back.", send, false]]);
}

function judging(run) {
  if (!canAct(run)) return null;
  const comment = drafted("comment", run.key);
  const judge = (correctness) => () => {
    if (correctness === null && !comment.value.trim()) throw new Error("Write the comment first.");
    return ask(`report/episodes/${run.key}`, { verdict: { correctness, comment: comment.value.trim() } });
  };
  return [writing(run.key, [
    ["It succeeded", "Judged a success.", judge(true), false],
    ["It failed", "Judged a failure.", judge(false), false],
    ["Only comment", "The comment is stored.", judge(null), false],
  ]), field("A comment on what should have happened teaches the most", comment, "wide")];
}

async function tryPage(asked) {
  const { scope, projects: used, advice } = data.overview;
  // The project with the most runs comes first, and so is the default.
  const projects = [...new Set([...used, ...advice.map((item) => item.project), asked.project])].filter(Boolean);
  const onsubmit = (event) => {
    event.preventDefault();
    go(address("try", Object.fromEntries(new FormData(event.target))));
  };
  const chosen = asked.request ? asked.project ?? "" : projects[0];
  const options = [...projects, ""].map((value) => html("option", { value, selected: value === chosen }, value || "(none)"));
  const form = section("Try a request", quiet("See what an agent would be told, and why. The request is not stored, and is never held out."),
    html("form", { onsubmit }, field("What a user says", html("input", { id: "request", name: "request", value: asked.request ?? "", required: true }), "wide"),
      !scope.user && field("User", html("input", { id: "user", name: "user", placeholder: "anonymous", value: asked.user ?? "" })),
      !scope.project && projects.length > 0 && field("Project", html("select", { id: "project", name: "project" }, options)), html("button", "Recall")));
  if (!asked.request) return form;
  const recall = await ask("report/recall", { q: asked.request, as_user: asked.user, in_project: asked.project }).catch((error) => error);
  if (recall instanceof Error) return [form, section("No answer", html("p.bad", { role: "alert" }, recall.message))];
  const considered = ({ id, kind, text, served, reason, detail }) => [
    adviceFor(id) ? link(text, `advice/${id}`, {}, "title.clamp") : html("p.clamp", text),
    line(html(`span.${served ? "good" : "bad"}`, served ? "served" : `not served: ${reason}`), kind, id, detail)];
  return [form,
    section("What would be recalled", line(`user ${recall.user}`, `project ${recall.project ?? "(none)"}`, counted(recall.tokens, "token")),
      html("pre.message", { id: "block" }, recall.text || "Nothing.")),
    section("Why", html("div", { id: "why" }, rows(recall.explanation, considered)),
      !recall.explanation.length && quiet("Nothing that this user and project can read is near the request."))];
}

// Shows the page that the address names.
const PAGES = { overview: "Overview", advice: "Review", episodes: "Runs", ...(live && { try: "Try" }) };
let shown = 0;

async function pageFor({ view, key, asked }, fresh) {
  if (live && (fresh || (shown > 1 && !key && view !== "try" && !asked.shown))) data.overview = await ask("report/overview");
  if (live && key) known.delete(key);
  for (const item of data.overview.advice) if (item.waiting) queue.add(item.key);
  if (view === "episodes") return key ? runPage(key, asked) : listPage(asked);
  if (view === "advice") return key ? advicePage(key) : adviceLists();
  return view === "try" && live ? tryPage(asked) : overviewPage();
}

function showHeader(view) {
  const { scope: { user, project, tags }, made, rows: runs, outcomes, projects } = data.overview;
  const names = [user && `user ${user}`, project && `project ${project}`].filter(Boolean);
  const used = projects.filter(Boolean);
  const scope = names.length ? `What ${names.join(" in ")} can see` : `The whole store${used.length ? `, with project ${used.slice(0, 5).join(", ")}` : ""}`;
  const only = Object.entries(tags).map(([name, value]) => `only ${name}=${value}`);
  byId("scope").textContent = [scope, ...only, !live && `written ${when(made)}`, `${counted(runs.length, "run")}: ${outcomes}`].filter(Boolean).join(" · ");
  byId("pages").replaceChildren(
    ...Object.entries(PAGES).map(([name, text]) => html("a", { href: address(name), ariaCurrent: name === view ? "page" : null }, text)),
    live ? html("a", { href: "../docs" }, "API") : "");
}

// With `stay`, the page keeps its place and its focus. With `fresh`, it first asks the proxy what has changed.
async function show({ stay, fresh } = {}) {
  const [turn, place, focused, main] = [++shown, here(), document.activeElement?.id, byId("main")];
  main.ariaBusy = true;
  const content = await pageFor(place, fresh).catch((error) => section("This cannot be shown", html("p.bad", { role: "alert" }, error.message)));
  if (turn !== shown) return;
  showHeader(place.view);
  main.replaceChildren(html("div", content));
  main.ariaBusy = false;
  if (stay) return byId(focused)?.focus({ preventScroll: true });
  if (turn > 1) main.querySelector("h2")?.focus({ preventScroll: true });
  const sought = main.querySelector("#conversation mark, .cited");
  if (sought && !history.state) sought.scrollIntoView({ block: "center" });
  else scrollTo(0, history.state?.scrolled ?? 0);
}

function go(to) {
  history.pushState(null, "", to);
  show({ stay: true });
}

// The browser would restore the position before the content is there.
history.scrollRestoration = "manual";
addEventListener("click", ({ target }) => target.closest("a") && history.replaceState({ scrolled: scrollY }, ""));
addEventListener("popstate", () => show());
show();

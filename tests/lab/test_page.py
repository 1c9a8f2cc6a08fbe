"""The report in a real browser, as a file and on the proxy, over the real embedder."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from distilling import NEW, OLD, Distiller, edit, store_run
from fixtures import assistant, call, exchange, result, system, user
from loopback import Loopback
from playwright.sync_api import expect, sync_playwright
from proxies import start_proxy

from taskmem import ChromaDB, ModelError, Policy, TaskMem, Verdict
from taskmem.integrations._turns.link import Link

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\"><!-- $data"
REQUEST = "Please refund my broken kettle."
LESSON = "When a customer wants a refund for a kettle, ask for the receipt first."
COMMENT = "Ask for the receipt first. See https://example.test/" + "policy" * 60
TOKEN = "open-sesame"
RUN = [
    system("You follow the returns handbook."),
    user(REQUEST),
    call("look_up", order=17),
    result("delivered " * 200 + "in Tromsø"),
    call("refund", order=17),
    result("Refunded."),
    assistant("It's on its way."),
    user("Thanks, goodbye!"),
]


def finish(work, *arguments):
    """Playwright has an event loop in this thread, so async work gets another."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(anyio.run, work, *arguments).result()


async def fill(memory, holding_out):
    support = memory.scoped(project="support")
    await support.add_messages(RUN, outcome=Verdict(False, comment=COMMENT), episode_id="kettle")
    await support.learn()
    quoting = holding_out.scoped(project="support")
    for n in range(60):
        served = await quoting.recall(REQUEST, episode_id=f"run-{n}")
        await quoting.add_messages(
            exchange(f"Ticket{n} {HOSTILE}", "Goodbye." if n == 0 else "Done."),
            outcome=bool(served.text),
            episode_id=f"run-{n}",
            served=served,
            tags={"model": "big" if n % 3 else "small" * 40},
        )
    await memory.scoped("long.name" * 12).add_messages(
        exchange("Where is my parcel?", "Soon."), episode_id="kettle"
    )


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def serving(stack, memory):
    return start_proxy(stack, Link(memory=memory), stack.enter_context(Loopback()).url, token=TOKEN)


@pytest.fixture(scope="module")
def site(tmp_path_factory, embedder):
    """A store with a holdout, as two files and on a proxy."""
    folder = tmp_path_factory.mktemp("page")

    def opened(**options):
        return TaskMem(
            vectorstore=ChromaDB(persist_directory=folder / "store", embedding=embedder), **options
        )

    finish(
        fill,
        opened(chat_client=Distiller(edit("add", LESSON, broken_by=[1]))),
        opened(policy=Policy(retrieve={"holdout": 0.5})),
    )
    files = {}
    for name, count in (("file", "500"), ("part", "3")):
        words = [
            "report",
            "--store",
            str(folder / "store"),
            "--episodes",
            count,
            "--out",
            str(folder / f"{name}.html"),
        ]
        with ThreadPoolExecutor() as pool:
            assert pool.submit(CliRunner().invoke, app, words).result().exit_code == 0
        files[name] = (folder / f"{name}.html").as_uri()
    with ExitStack() as stack:
        proxy = serving(stack, opened())
        yield SimpleNamespace(http=proxy.http, proxy=f"{proxy.url}/", **files)


@pytest.fixture
def small(embedder):
    """A proxy on a store of its own, with two rules that were learned from one failed run."""
    distiller = Distiller(edit("add", OLD, broken_by=[1]), edit("add", NEW))
    memory = TaskMem(vectorstore=ChromaDB(embedding=embedder), chat_client=distiller)
    finish(store_run, memory)
    finish(memory.learn)
    with ExitStack() as stack:
        yield SimpleNamespace(url=f"{serving(stack, memory).url}/", memory=memory, distiller=distiller)


@pytest.fixture
def page(browser):
    """A tab that knows the token. No script may fail, and nothing may be loaded from elsewhere."""
    faults, requests = [], []
    page = browser.new_page(http_credentials={"username": "", "password": TOKEN})
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "status of 4" in said.text or faults.append(said.text))
    page.on("request", lambda request: requests.append(request.url))
    expect.set_options(timeout=30_000)
    yield page
    page.close()
    assert not faults and all(url.startswith(("http://127.0.0.1:", "file:")) for url in requests)


def press(page, name, notice=None):
    page.get_by_role("button", name=name).click()
    if notice:
        expect(page.locator(".notice").first).to_contain_text(notice)


def search(page, words):
    page.fill("#search", words)
    page.press("#search", "Enter")


both = pytest.mark.parametrize("where", ["file", "proxy"])


@both
def test_a_mistake_leads_to_its_rule_and_its_run_at_a_phones_width(site, page, where):
    def fits():
        return page.evaluate("document.documentElement.scrollWidth") <= 390

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(getattr(site, where))
    expect(page.locator("#helping")).to_contain_text("Memory helps")
    assert fits() and "1 LLM call" in page.inner_text("#cost") and "model=big: 40" in page.inner_text("main")
    page.locator("#mistakes").get_by_role("link", name=LESSON).press("Enter")
    expect(page.locator("#evidence")).to_contain_text(COMMENT)
    assert fits() and "1 run for, 0 against" in page.inner_text("#facts")
    page.locator("#evidence .title").press("Enter")
    expect(page.locator(".cited")).to_contain_text("on its way")
    said = page.inner_text("#conversation")
    assert (
        said.count("Refunded.") == said.count("in Tromsø") == 1
        and said.endswith("Thanks, goodbye!")
        and fits()
    )
    press(page, "Show all")
    assert page.locator(".folded").count() == 0

    page.click("#rules .title")
    page.get_by_role("link", name="All that were served it").click()
    page.locator("#episodes .title").first.click()
    expect(page.locator("#served")).to_contain_text(LESSON)
    assert HOSTILE in page.inner_text("#conversation") and page.locator("img").count() == 0
    page.click("#pages >> text=Overview")
    count = (unexplained := page.get_by_role("link", name="no rule explains")).inner_text().split()[0]
    unexplained.click()
    page.goto(page.url + "&shown=100")
    expect(page.locator("#episodes li")).to_have_count(int(count))


@both
def test_search_takes_curly_quotes_keeps_to_the_users_words_and_survives_a_reload(site, page, where):
    page.goto(getattr(site, where) + "#episodes")
    matches = page.locator("#matches")
    press(page, "Show more")
    expect(page.locator("#episodes li")).to_have_count(62)
    search(page, "refund( “IN TROMSØ” it’s")
    expect(matches).to_contain_text("1 run,")
    page.click("#episodes .title")
    expect(page.locator("#conversation mark")).to_have_text(["in Tromsø", "refund(", "It's"])
    page.go_back()
    page.reload()
    expect(matches).to_contain_text("1 run,")
    search(page, "goodbye")
    expect(matches).to_contain_text("2 runs,")
    page.select_option("#place", "user")
    expect(page.locator("#episodes .title")).to_have_text([REQUEST])
    page.select_option("#outcome", "success")
    expect(matches).to_contain_text("Nothing matches")
    page.goto(getattr(site, where) + "#episodes?q=handbook&place=prompt")
    expect(page.locator("#episodes .title")).to_have_text([REQUEST])


def test_the_file_says_where_it_stops_and_only_reads(site, page):
    page.goto(site.part + "#episodes")
    expect(page.locator("#extent")).to_contain_text("holds 4 of 62 runs")
    page.locator("#episodes .title").first.click()
    expect(page.locator("#conversation")).to_contain_text("Where is my parcel?")
    assert page.locator("textarea").count() == 0 and "Try" not in page.inner_text("#pages")


def test_try_asks_in_the_project_that_has_the_advice(site, page):
    page.goto(site.proxy + "#try")
    page.fill("#request", REQUEST)
    page.press("#request", "Enter")
    expect(page.locator("#block")).to_contain_text(LESSON)
    page.select_option("#project", "")
    press(page, "Recall")
    expect(page.locator("#block")).to_have_text("Nothing.")


def test_a_run_is_judged_though_another_has_its_name_and_only_by_our_own_page(site, page):
    page.goto(site.proxy + "#episodes?q=parcel")
    page.click("#episodes .title")
    page.fill("#comment", "Give the tracking link.")
    press(page, "It succeeded")
    expect(page.locator("#outcomes")).to_contain_text(re.compile("success.*Give the tracking link."))
    token, key = {"X-TaskMem-Token": TOKEN}, re.search(r"episodes/(\w+)", page.url)[1]
    other = site.http.get("/memory/records/kettle?project=support", headers=token).json()
    assert other["outcome"]["comment"] == COMMENT
    bob, path = {**token, "X-TaskMem-User": "bob"}, "/memory/report/episodes"
    for headers, status in [({}, 401), ({**token, "Origin": "https://example.test"}, 403), (bob, 404)]:
        assert site.http.post(f"{path}/{key}", json={"verdict": True}, headers=headers).status_code == status
    assert site.http.post(path, json={"keys": [key]}, headers=bob).json() == []


@pytest.mark.filterwarnings("ignore::taskmem.TaskMemWarning")
def test_a_comment_on_a_judged_run_leaves_its_rules_though_the_model_fails(small, page):
    small.distiller.will(edit("confirm", rules=["A rule that the script cannot find, so that it raises."]))
    page.goto(small.url + "#episodes")
    page.click("#episodes .title")
    page.fill("#comment", "They wrote again.")
    press(page, "Only comment", "The comment is stored")
    expect(page.locator("#outcomes")).to_contain_text(re.compile("failure.*comment.*They wrote again."))
    with pytest.raises(ModelError):
        finish(small.memory.learn)
    page.reload()
    expect(page.locator("#rules .title")).to_have_text([OLD, NEW])


@pytest.mark.parametrize("width", [390, 1100])
def test_a_second_click_on_reject_changes_nothing_and_the_other_rule_stays(small, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(small.url)
    page.locator("#playbook").get_by_role("link", name=OLD).click()
    box = (reject := page.get_by_role("button", name="Reject")).bounding_box()
    press(page, "Reject", "Rejected")
    assert reject.bounding_box() == box and reject.is_disabled()
    page.mouse.click(box["x"] + 5, box["y"] + 5)
    page.click("#pages >> text=Overview")
    expect(page.locator("#playbook li")).to_have_text([re.compile(f"{NEW}learned")])
    assert [rule.text for rule in finish(small.memory.playbook.show)] == [NEW]


def test_a_draft_survives_its_evidence_and_an_undo_brings_the_learned_words_back(small, page):
    page.goto(small.url + "#advice")
    page.get_by_role("link", name=OLD).click()
    page.click("text=Reword it")
    page.fill("#rewording", " ")
    press(page, "Approve", "A rule must be text")
    page.fill("#rewording", reworded := "Refund up to a month after delivery.")
    page.click("#evidence .title")
    page.get_by_role("link", name="Back to the advice").click()
    expect(page.locator("#rewording")).to_have_value(reworded)
    press(page, "Approve", "Approved")
    assert page.inner_text("#wording") == reworded and f"reworded: {OLD}" in page.inner_text("main")
    press(page, "Undo review", "undone")
    assert page.inner_text("#wording") == OLD and page.inner_text("#facts").startswith("learned")


def test_next_unreviewed_goes_through_all_that_waits_and_keeps_its_place(small, page):
    for n in range(28):
        verdict = Verdict(False, comment=f"Send it to desk {n}.")
        finish(
            lambda n=n, verdict=verdict: small.memory.add_messages(
                exchange(f"Case {n}", "No."), verdict=verdict
            )
        )
    page.goto(small.url + "#advice")
    page.locator("#waiting .title").first.click()
    seen = []
    for n in range(30):
        seen.append(page.inner_text("#wording"))
        if n in (1, 2, 26):
            press(page, *(("Approve", "Approved") if n % 2 else ("Reject", "Rejected")))
        press(page, "Next unreviewed")
        expect(page.locator("#wording")).not_to_have_text(seen[-1])
    assert len(set(seen)) == 30 and page.inner_text("#wording") == seen[0]


def test_a_version_is_rolled_back_once_that_is_confirmed(small, page):
    small.distiller.will(edit("add", LESSON))
    finish(store_run, small.memory)
    finish(small.memory.learn)
    page.goto(small.url)
    page.locator("#versions summary").last.click()
    for answer, rules in (("dismiss", 3), ("accept", 2)):
        page.once("dialog", lambda dialog, answer=answer: getattr(dialog, answer)())
        press(page, "Roll back")
        expect(page.locator("#playbook li")).to_have_count(rules)
    expect(page.locator("#versions li").first).to_contain_text(re.compile(f"rollback.*dropped: {LESSON}"))


def test_an_empty_store_says_how_to_begin_and_the_two_pages_link(page):
    with ExitStack() as stack:
        page.goto(url := serving(stack, TaskMem()).url)
        expect(page.locator("main")).to_contain_text(f"base URL to {url}/v1")
        page.click("#pages >> text=API")
        page.get_by_role("link", name="The report page").click()
        expect(page.locator("main")).to_contain_text("No runs yet")

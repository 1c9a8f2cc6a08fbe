"""The report in a real browser, as a file and on the proxy, over the real embedder and a distiller."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import anyio
import pytest
from fixtures import assistant, call, exchange, result, user
from loopback import Loopback
from playwright.sync_api import expect, sync_playwright
from proxies import start_proxy

from taskmem import ChromaDB, Policy, TaskMem, Verdict
from taskmem._lab.report.page import render_report
from taskmem.integrations._turns.link import Link
from taskmem.testing import ScriptedChat

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\"><!-- $data"
REQUEST = "Please refund my broken kettle."
LESSON = "When a customer wants a refund for a kettle, ask for the receipt first."
COMMENT = "Ask for the receipt first. See https://example.test/" + "policy" * 60
EMAIL = "somebody.with.a.long.name" * 4 + "@example.test"
TOKEN = "open-sesame"
RUN = [
    {"role": "system", "content": "You follow the returns handbook."},
    user(REQUEST),
    call("look_up", order=17),
    result("delivered " * 200 + "in Tromsø"),
    call("refund", order=17),
    result("Refunded."),
    assistant("It is on its way."),
    user("Thanks, goodbye!"),
]


async def fill(memory):
    await memory.add_messages(RUN, outcome=Verdict(False, comment=COMMENT), episode_id="kettle")
    await memory.learn()
    for n in range(60):
        served = await memory.recall(REQUEST, episode_id=f"run-{n}")
        await memory.add_messages(
            exchange(f"Ticket{n} {HOSTILE}", "By the handbook." if n == 0 else "Done."),
            outcome=bool(served.text),
            episode_id=f"run-{n}",
            served=served,
            tags={"model": "big" if n % 3 else "small" * 40},
        )
    wrong = Verdict(False, comment="Check the serial number.")
    await memory.scoped("eve").add_messages(exchange("Is it under warranty?", "Yes."), verdict=wrong)
    await memory.scoped(EMAIL).add_messages(exchange("Where is my parcel?", "Soon."), episode_id="kettle")
    return await render_report(memory), await render_report(memory, episodes=3)


@pytest.fixture(scope="module")
def site(tmp_path_factory, embedder):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("needs Chromium on PATH")

    def reply(messages):
        return f"- {LESSON} [1]" if "Tromsø" in messages[-1].content else "No lessons."

    folder = tmp_path_factory.mktemp("page")
    memory = TaskMem(
        vectorstore=ChromaDB(persist_directory=folder / "store", embedding=embedder),
        policy=Policy(retrieve={"holdout": 0.5}),
        chat_client=ScriptedChat(reply),
    )
    with ThreadPoolExecutor() as pool:
        for name, text in zip(("file", "part"), pool.submit(anyio.run, fill, memory).result(), strict=True):
            (folder / f"{name}.html").write_text(text, encoding="utf-8")
    with ExitStack() as stack:
        proxy = start_proxy(stack, Link(memory=memory), stack.enter_context(Loopback()).url, token=TOKEN)
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=chromium)
        files = {name: (folder / f"{name}.html").as_uri() for name in ("file", "part")}
        yield SimpleNamespace(browser=browser, http=proxy.http, proxy=f"{proxy.url}/", **files)


@pytest.fixture
def page(site):
    """A tab that knows the token. No script may fail, and nothing may be loaded from elsewhere."""
    faults, requests = [], []
    page = site.browser.new_page(http_credentials={"username": "", "password": TOKEN})
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "status of 4" in said.text or faults.append(said.text))
    page.on("request", lambda request: requests.append(request.url))
    expect.set_options(timeout=30_000)
    yield page
    page.close()
    assert not faults and all(url.startswith(("http://127.0.0.1:", site.file, site.part)) for url in requests)


both = pytest.mark.parametrize("where", ["file", "proxy"])


@both
def test_the_evidence_leads_from_a_lesson_to_its_run_and_back_at_any_width(site, page, where):
    def fits():
        return page.evaluate("document.documentElement.scrollWidth") <= 390

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(getattr(site, where))
    expect(page.locator("#finding")).to_contain_text("Memory helps")
    page.select_option("#by", "model")
    expect(page.locator("#groups tr")).to_have_count(4)
    assert (
        fits()
        and page.locator("#timeline polyline").count() == 2
        and "whole store" in page.inner_text("#scope")
    )
    page.get_by_role("link", name=LESSON).press("Enter")
    expect(page.locator("#evidence")).to_contain_text(COMMENT)
    assert fits()
    page.locator("#evidence .title").press("Enter")
    expect(page.locator(".turn.here .lesson")).to_contain_text(LESSON)
    assert "1 run for it, 0 against" in page.inner_text(".turn.here") and fits()
    said = page.inner_text("#conversation")
    assert said.count("Refunded.") == said.count("in Tromsø") == 1 and said.endswith("Thanks, goodbye!")
    page.get_by_role("button", name="Show all").press("Enter")
    assert page.locator(".folded").count() == 0
    page.set_viewport_size({"width": 1100, "height": 800})
    step, lesson = (page.locator(f".here .{name}").bounding_box() for name in ("message", "lesson"))
    assert step["y"] == lesson["y"] and step["x"] < lesson["x"]

    page.click(".lesson .title")
    page.get_by_role("link", name="that it was served in").click()
    page.locator("#episodes .title").first.click()
    expect(page.locator("#served")).to_contain_text(LESSON)
    assert HOSTILE in page.inner_text("#conversation") and page.locator("img").count() == 0


@both
def test_search_narrows_marks_pages_and_survives_back_and_a_reload(site, page, where):
    page.goto(getattr(site, where) + "#episodes")
    matches = page.locator("#matches")
    page.click("text=Next")
    page.click("a[href='#episodes?page=3']")
    expect(page.locator("#episodes li")).to_have_count(63 - 50)
    page.fill("#search", 'refund( "IN TROMSØ"')
    expect(matches).to_contain_text("1 episode,")
    page.click("#episodes .title")
    expect(page.locator("#conversation mark")).to_have_text(["in Tromsø", "refund("])
    page.go_back()
    page.reload()
    expect(matches).to_contain_text("1 episode,")
    assert page.input_value("#search") == 'refund( "IN TROMSØ"'

    page.fill("#search", "handbook")  # In one run's words, and in another's system prompt.
    expect(page.locator("#episodes li")).to_have_text(
        [re.compile("^Ticket0"), re.compile("In its system prompt")]
    )
    page.select_option("#tool", "refund")
    expect(matches).to_contain_text("1 episode,")
    page.select_option("#outcome", "success")
    expect(matches).to_contain_text("Nothing matches")
    page.goto(getattr(site, where) + "#episodes?tag=model%3Dbig&arm=held+out&outcome=success")
    expect(matches).to_contain_text("Nothing matches")
    page.select_option("#arm", "")
    page.select_option("#outcome", "")
    expect(matches).to_contain_text("40 episodes")
    page.goto(getattr(site, where) + "#advice?q=kettle&status=learned&kind=rule")
    expect(page.locator("#advice .title")).to_have_text([LESSON])


def test_the_file_says_where_it_stops_and_only_reads(site, page):
    page.goto(site.part + "#episodes")
    expect(page.locator("#extent")).to_contain_text(
        re.compile("newest 3 of 63 episodes, back to .* older, each whole")
    )
    page.locator("#episodes .title").first.click()
    expect(page.locator("#conversation")).to_contain_text("Where is my parcel?")
    assert page.locator("textarea").count() == 0 and "Try" not in page.inner_text("#pages")


def test_a_rule_is_reworded_and_rejected_and_a_request_shows_the_effect(site, page):
    def recalled():
        page.click("#pages >> text=Try")
        expect(page.locator("#why")).to_have_count(0)
        page.fill("#request", REQUEST)
        page.press("#request", "Enter")
        expect(page.locator("#why")).to_contain_text("receipt")
        return page.inner_text("section:has-text('What would be recalled')")

    page.goto(site.proxy)
    page.get_by_role("link", name=LESSON).click()
    address = page.url
    page.fill("#rewording", " ")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#notice .bad")).to_be_visible()
    page.fill("#rewording", reworded := "Before a refund for a broken kettle, check the receipt.")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#wording")).to_have_text(reworded)
    page.get_by_role("button", name="Next unreviewed").click()
    expect(page.locator("#wording")).to_contain_text("A run that failed did")
    page.get_by_role("button", name="Reject").click()
    expect(page.locator("#notice")).to_contain_text("Rejected")
    page.get_by_role("button", name="Next unreviewed").click()
    expect(page.locator("#wording")).to_contain_text("Check the serial number.")
    page.get_by_role("button", name="Approve").click()  # A correction that has never been quoted.
    expect(page.locator(".badge").first).to_have_text("approved")
    page.get_by_role("button", name="Undo review").click()
    expect(page.locator(".badge").first).to_have_text("learned")
    assert reworded in recalled()
    page.goto(address)
    page.get_by_role("button", name="Reject").click()
    expect(page.locator("#notice")).to_contain_text("Rejected")
    assert reworded not in recalled() and "not served: status" in page.inner_text("#why")
    page.goto(address)
    page.fill("#rewording", LESSON)
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#notice")).to_contain_text("Approved")
    page.get_by_role("button", name="Undo review").click()
    expect(page.locator("#notice")).to_contain_text("undone")


def test_a_run_is_judged_though_another_has_its_name_and_only_by_our_own_page(site, page):
    page.goto(site.proxy + "#episodes?q=parcel")
    page.click("#episodes .title")
    page.fill("#comment", "Give the tracking link.")
    page.get_by_role("button", name="It failed").click()
    expect(page.locator("#outcomes")).to_contain_text(re.compile("failure.*Give the tracking link."))
    token, path = {"X-TaskMem-Token": TOKEN}, "/memory/report/" + re.search(r"episodes/\w+", page.url)[0]
    assert (
        site.http.get("/memory/records/kettle?all=true", headers=token).json()["outcome"]["comment"]
        == COMMENT
    )
    for headers, status in [
        ({}, 401),
        ({**token, "Origin": "https://example.test"}, 403),
        ({**token, "X-TaskMem-User": "bob"}, 404),
    ]:
        assert site.http.post(path, json={"verdict": True}, headers=headers).status_code == status
    assert site.http.get(path, params={"user": "bob"}, headers=token).status_code == 404
    page.goto(site.proxy + "?user=bob#episodes?q=parcel")
    expect(page.locator("#matches")).to_contain_text("Nothing matches")
    assert "user bob" in page.inner_text("#scope")


def test_an_empty_store_says_how_to_begin_and_the_two_pages_link(site, page):
    with ExitStack() as stack:
        url = start_proxy(stack, Link(memory=TaskMem()), stack.enter_context(Loopback()).url).url
        page.goto(url)
        expect(page.locator("main")).to_contain_text(f"base URL to {url}/v1")
        page.click("#pages >> text=API")
        page.get_by_role("link", name="The report page").click()
        expect(page.locator("main")).to_contain_text("No episodes yet")

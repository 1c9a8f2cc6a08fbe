"""Reviewing on the command line and over the proxy, and the playbook's way out and back in."""

import json
import re

import anyio
import pytest
from click.testing import CliRunner
from commands import app
from fixtures import exchange
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from proxies import serve  # noqa: F401

from taskmem import ChromaDB, InputError, TaskMem, Verdict
from taskmem._service.playbook.markdown import Line, Playbook, flat, read_playbook, write_playbook
from taskmem._service.review import servable
from taskmem.integrations._turns.link import Link
from taskmem.testing import InstantEmbed, ScriptedChat

CORRECTIONS = {
    "Refund my parcel. I am ines@example.com.": "Ask ines@example.com for the receipt.",
    "Change my flight.": "Quote the fare first.",
    "Close my account.": "Offer a pause.",
}


def cli(store, *words, typed=None):
    return CliRunner().invoke(app, [*map(str, words), "--store", str(store)], input=typed)


def rules(store):
    listed = json.loads(cli(store, "list", "--kind", "rule", "--json").stdout)
    return {rule["text"].split(" (")[0].split(": ")[-1]: rule["status"] for rule in listed}


def open_store(folder, **options):
    return TaskMem(vectorstore=ChromaDB(persist_directory=folder, embedding=InstantEmbed()), **options)


@pytest.fixture
def dev(tmp_path):
    async def fill():
        async with open_store(tmp_path / "dev") as memory:
            for asked, comment in CORRECTIONS.items():
                shop = memory.scoped(project="shop")
                await shop.add_messages(exchange(asked, "No."), verdict=Verdict(False, comment=comment))

    anyio.run(fill)
    return tmp_path / "dev"


def test_review_goes_through_what_waits_with_its_evidence(dev):
    shown = cli(dev, "review", typed="w\nAsk for the receipt.\nr\nq\n").stdout
    assert "asked: Change my flight." in shown and "Approved 1, rejected 1, left 1." in shown
    assert rules(dev) == {"Ask for the receipt.": "approved", "Quote the fare first.": "rejected"}
    (left,) = json.loads(cli(dev, "review", "--json").stdout)
    assert cli(dev, "review", left["rule"]["id"], "r" + "a" * 12, "--approve").exit_code == 1
    assert "approved" in cli(dev, "review", left["rule"]["id"], "--approve").stdout
    assert "Nothing is waiting" in cli(dev, "review", "--list").stderr
    assert "rejected as" in cli(dev, "recall", "Change my flight.", "--project", "shop", "--explain").stdout


def test_a_playbook_is_edited_shipped_and_rolled_back(dev, tmp_path):
    first, second, live = tmp_path / "first.md", tmp_path / "second.md", tmp_path / "live"
    cli(dev, "review", typed="a\na\na\n")
    assert "to say when they apply" in cli(dev, "playbook", "export", first).stderr
    text = first.read_text()
    assert "ines" not in text and "Nothing changed" in cli(dev, "playbook", "import", first).stdout
    assert "3 added" in cli(live, "playbook", "import", first, "--dry-run").stdout and not live.exists()
    assert "3 added" in cli(live, "playbook", "import", first).stdout
    assert cli(live, "playbook", "export").stdout == text
    edited = re.sub(r"- .*Offer a pause.*\n", "* Greet by the\n  hour of day.\n", text)
    edited = edited.replace("In a similar case: Quote the fare", "To change my flight: quote the tax")
    second.write_bytes(b"\xef\xbb\xbf" + edited.replace("\n", "\r\n").encode())
    for store in (dev, live):
        assert "1 reworded, 1 added, 1 removed." in cli(store, "playbook", "import", second).stdout
        assert "Nothing changed" in cli(store, "playbook", "import", second).stdout
    assert rules(live)["Offer a pause."] == "rejected" and rules(live) == rules(dev)
    assert "the tax" in cli(live, "recall", "Change my flight.", "--project", "shop").stdout
    cli(live, "playbook", "import", first)
    assert cli(live, "playbook", "export").stdout == text
    cli(live, "export", tmp_path / "backup.jsonl")
    assert cli(tmp_path / "copy", "import", tmp_path / "backup.jsonl").exit_code == 0
    assert rules(tmp_path / "copy") == rules(live)


def test_an_old_playbook_undoes_no_newer_review(dev, tmp_path):
    cli(dev, "review", typed="a\nq\n")
    cli(dev, "playbook", "export", file := tmp_path / "old.md")
    cli(dev, "review", re.search(r"<!-- (r\w{12})", file.read_text())[1], "--reject")
    cli(dev, "review", typed="a\nq\n")
    before = rules(dev)
    assert "Kept 2 reviews" in cli(dev, "playbook", "import", file).stderr and rules(dev) == before
    assert "1 approved, 1 removed" in cli(dev, "playbook", "import", file, "--force").stdout


def test_learned_rules_and_skills_leave_out_a_users_own(tmp_path):
    lesson = "When a parcel is late, apologise for the parcel."

    async def fill():
        async with open_store(tmp_path / "dev", chat_client=ScriptedChat(f"- {lesson}")) as memory:
            await memory.add_messages(exchange("My parcel is late.", "So?"), outcome=False)
            await memory.learn()
            own = await memory.scoped(user="ann").add_messages(exchange("Bonjour.", "Hi."), verdict=False)
            await memory.review(own.step_ids[0], "approved", "Answer in French.")

    anyio.run(fill)
    plain = cli(tmp_path / "dev", "playbook", "export")
    assert "parcel" not in plain.stdout and "French" not in plain.stdout and "--user" in plain.stderr
    assert cli(tmp_path / "dev", "playbook", "export", tmp_path / "My Skill", "--skill").exit_code == 1
    cli(tmp_path / "dev", "playbook", "export", skill := tmp_path / "shop-rules", "--skill", "--learned")
    text = (skill / "SKILL.md").read_text()
    assert text.startswith("---\nname: shop-rules\ndescription: ") and f"## Learned\n\n- {lesson}" in text
    cli(tmp_path / "new", "playbook", "import", skill)
    assert lesson in cli(tmp_path / "new", "recall", "My parcel is late.").stdout
    (skill / "SKILL.md").write_text(text.replace("## Learned", "## Approved"))
    assert "1 approved." in cli(tmp_path / "dev", "playbook", "import", skill).stdout


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("A rule without a dash.", "no list item"),
        ("- Copied. <!-- raaaaaaaaaaaa -->", "same id"),
        ("- <!-- rbbbbbbbbbbbb -->", "no text"),
        ("- Open. <!-- rbbbbbbbbbbbb", "not closed"),
        ("- One. <!-- rbbbbbbbbbbbb -->\nTwo.", "joined"),
        ("<<<<<<< HEAD", "merge conflict"),
        ("<!-- never closed\n\n- Lost.", "no list item"),
        ("- " + "x" * 10_001, "10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_and_nothing_is_applied(tmp_path, bad, cause):
    (file := tmp_path / "book.md").write_text(f"## Approved\n\n- Good. <!-- raaaaaaaaaaaa -->\n\n{bad}\n")
    said = cli(tmp_path / "store", "playbook", "import", file).stderr
    assert "line 5:" in said and cause in said and not (tmp_path / "store").exists()


def test_rules_under_a_mistyped_heading_are_not_approved():
    with pytest.raises(InputError, match="line 5: this rule is under no heading"):
        read_playbook("## Approved\n### Refunds\n- Good.\n## Rejcted\n- Bad.\n")


def test_a_rule_that_is_indented_into_a_code_block_is_not_taken_for_a_comment():
    with pytest.raises(InputError, match="line 3: this is no list item"):
        read_playbook("## Approved\n\n    - Good. <!-- raaaaaaaaaaaa -->\n")


@pytest.mark.parametrize("char", "`\\<&*_[ -1\t>")
def test_long_runs_of_one_character_are_read(char):
    line = Line(f"a{char * 9000}b", id="r" + "a" * 12)
    assert read_playbook(write_playbook(Playbook([line], [None], 0))).lines[0].text == line.text


PIECES = [
    "<name>",
    "<!--",
    "-->",
    "`",
    "```",
    "\n```sql\n",
    "\n```\n",
    "\\",
    "&lt;",
    "# ",
    "- ",
    "12. ",
    "*",
    "_",
]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*PIECES, "[a](b)", "\n", "  ", "a", "é"]), max_size=9).map("".join))
def test_any_text_comes_back_as_it_was_and_renders_as_text(text):
    assume(text.strip())
    line = Line(servable(flat(text)), "approved", "my_ shop #", "r" + "a" * 12, ("t",), {"k": "-->"})
    written = write_playbook(
        Playbook([line, Line("Next.", project=line.project, id="r" + "b" * 12)], [line.project], 1)
    )
    read, following = read_playbook(written).lines
    assert (read.text, read.project, read.tags, following.text) == (
        line.text,
        line.project,
        line.tags,
        "Next.",
    )
    assert "`" in text or not re.search("<(name|em|a |h[3-6]|ol)", MarkdownIt().render(written))


async def test_the_proxy_lists_and_takes_reviews(serve, memory, make_memory):  # noqa: F811
    await memory.scoped(user="ann").add_messages(
        exchange("Change my flight.", "No."), verdict=(False, 0, "Ask.")
    )
    http = serve().http
    (waiting,) = http.get("/memory/review").json()["data"]
    decision = {"id": waiting["rule"]["id"], "status": "approved", "text": "Ask for the flight's date."}
    assert waiting["evidence"][0]["action"] == "No."
    assert http.post("/memory/review?user=bob", json=decision).status_code == 404
    assert (
        serve(Link(memory=make_memory(read_only=True))).http.post("/memory/review", json=decision).status_code
        == 403
    )
    assert http.post("/memory/review", json=decision).json()["text"] == decision["text"]
    assert http.get("/memory/review").json()["data"] == []

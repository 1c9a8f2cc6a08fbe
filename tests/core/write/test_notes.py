import re
import time

import pytest
from fixtures import assistant, call, result, user

from taskmem import InputError, NotFoundError, Policy, Provenance

KNOWN = [
    "The integration tests need the Postgres container running.",
    "Releases go out on Tuesdays after the stand-up.",
    "The user is allergic to peanuts.",
    "Invoices are rounded half up, to two decimals.",
]


async def served(memory, query, **options):
    return [note.text for note in (await memory.recall(query, **options)).notes]


async def test_nothing_stored_means_no_block(memory):
    assert (await memory.recall("anything")).text == (await memory.recall("")).text == ""


@pytest.mark.parametrize("kind", ["preference", "fact", "context", "convention", "insight", "open thread"])
async def test_a_note_keeps_its_kind_importance_and_provenance(memory, kind):
    origin = Provenance(source="chat-7", tool="editor", branch="main", rules_version="3")
    note = await memory.remember("Keep the changelog.", kind=kind, importance=0.9, provenance=origin)
    assert note == await memory.get(note.id) and note.created > 0
    assert (note.kind, note.importance, note.provenance) == (kind.replace(" ", "_"), 0.9, origin)


@pytest.mark.parametrize("options", [{"text": " "}, {"text": 7}, {"kind": "gossip"}, {"importance": 2}])
async def test_a_bad_note_is_refused(memory, options):
    with pytest.raises(InputError):
        await memory.remember(**{"text": "Fine.", **options})
    assert await memory.count("note") == 0


async def test_preferences_follow_the_user_and_knowledge_stays_in_its_project(memory):
    shop = memory.scoped("ada", "shop")
    await shop.remember("Show the failing test first.", kind="preference")
    await shop.remember("The failing test needs the database.")
    assert len(await served(shop, "failing test")) == 2
    assert await served(memory.scoped("ada", "blog"), "failing test") == ["Show the failing test first."]
    assert await served(memory.scoped("bo", "shop"), "failing test") == []


async def test_notes_are_found_by_meaning(make_memory, embedder):
    memory = make_memory(embedder)
    for text in KNOWN:
        await memory.remember(text)
    queries = [
        "why can't my test suite reach the database?",
        "which day do we ship a new version?",
        "can I eat a snack with nuts in it?",
        "how do we round amounts on a bill?",
    ]
    for query, text in zip(queries, KNOWN, strict=True):
        assert await served(memory, query) == [text]
    assert await served(memory, "Who won the chess championship?") == []


@pytest.mark.filterwarnings("ignore:The embedder cannot read")
async def test_chinese_notes_are_found_with_the_english_embedder(make_memory, embedder):
    memory = make_memory(embedder)
    for text in "运行测试之前要先启动数据库。", "用户对花生过敏。", "订单ZX-40417已经退款。":
        await memory.remember(text)
    assert await served(memory, "测试连不上数据库怎么办") == ["运行测试之前要先启动数据库。"]
    assert await served(memory, "查一下ＺＸ－４０４１７") == ["订单ZX-40417已经退款。"]
    assert await served(memory, "明天北京天气怎么样") == []


async def test_an_order_number_finds_its_note_among_hundreds_alike(memory, make_memory):
    texts = [f"Order ZX-{40_300 + n} of 2031 was refunded." for n in range(200)]
    notes = [await memory.remember(text) for text in texts]
    tool_says = [user("Check the queue."), call("peek"), result('{"file": "orders/ZX-40417.pdf"}')]
    for query in "ZX-40417", "what happened to order #zx-40417?", "parcel 40417", tool_says:
        assert await served(memory, query) == [texts[117]]
    by_keyword = make_memory(policy=Policy(retrieve={"note_floor": 1}))
    assert await served(by_keyword, "ZX-40417") == [texts[117]] and await served(by_keyword, "2031") == []
    await memory.forget(notes[117].id)
    assert texts[117] not in await served(memory, "ZX-40417")


@pytest.mark.parametrize(
    "wordings",
    [
        (
            "Show me the failing test first.",
            "please show me the failing test first",
            "First, show me the failing test!",
            "Always show me the failing test first",
        ),
        ("I prefer tabs over spaces.", "The user prefers tabs to spaces", "Prefers tabs rather than spaces."),
        ("The tests need the database running.", "Tests require the database to be running"),
        ("We deploy on Tuesdays.", "On Tuesdays, we deploy.", "Our team deploys every Tuesday."),
        ("Don't edit `src/app.py`.", "Do not edit src/app.py", "Don’t edit src/app.py."),
        (
            "I'm allergic to peanuts",
            "The user is allergic to peanuts.",
            "Note that I am allergic to peanuts.",
        ),
        ("Keep replies brief.", "I want you to keep answers short."),
        ("我更喜欢使用制表符。", "用户喜欢用制表符"),
    ],
)
async def test_a_reworded_repeat_is_merged(memory, wordings):
    first = await memory.remember(wordings[0], kind="convention", pinned=True, importance=0.9)
    for text in wordings[1:]:
        note = await memory.remember(text)
        assert (note.id, note.kind, note.pinned, note.importance) == (first.id, "convention", True, 0.9)
    assert await served(memory, "") == [wordings[-1]] and await memory.count("note") == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("I prefer tabs over spaces.", "I prefer spaces over tabs."),
        ("Copy from staging to production.", "Copy to staging from production."),
        ("Before linting, run the tests.", "Run the tests after linting."),
        ("Ana reports to Raj.", "Raj reports to Ana."),
        ("Use Postgres.", "Use MySQL."),
        ("Use port 5432.", "Use port 5433."),
        ("Retry 1.5 times.", "Retry 15 times."),
        ("Wait 1-5 days.", "Wait 1,5 days."),
        ("Keep it at -5 degrees.", "Keep it at 5 degrees."),
        ("Alert if load > 5.", "Alert if load < 5."),
        ("Alert if code != 0.", "Alert if code = 0."),
        ("The cap is $50.", "The cap is €50."),
        ("The cap is 5 MB.", "The cap is 5 Mb."),
        ("Pass -v to curl.", "Pass -V to curl."),
        ("Edit .env by hand.", "Edit env by hand."),
        ("Logs are in /var/log.", "Logs are in var/log."),
        ("Write it in C++.", "Write it in C#."),
        ("I take vitamin A.", "I take vitamin."),
        ("Always squash commits.", "Never squash commits."),
        ("Don't always squash.", "Don't squash."),
        ("I can swim.", "I can't swim."),
        ("I live in Oslo.", "I lived in Oslo."),
        ("我喜欢猫。", "我不喜欢猫。"),
        ("从北京到上海", "从上海到北京"),
        ("👍", "👎"),
        ("The link is 10 Mbps.", "The link is 10 MBps."),
        ("Split on ';'.", "Split on ','."),
        ("Indent with '  '.", "Indent with '    '."),
        ('Sign off with "the end".', 'Sign off with "end".'),
        ("Use (a+b)*c.", "Use a+b*c."),
        ("Use a + b.", "Use + b."),
        ("The offset is \u20135.", "The offset is 5."),
        ("The area is 10² m.", "The area is 102 m."),
        ("The table is User.", "The table is user."),
        ("Build with just test.", "Build with test."),
        ("No, merge it.", "No merge it."),
        ("Deploy on Friday?", "Deploy on Friday."),
        ("Run git add .", "Run git add"),
    ],
)
async def test_notes_that_differ_in_meaning_stay_apart(memory, one, other):
    first, second = await memory.remember(one), await memory.remember(other)
    assert first.id != second.id and await memory.count("note") == 2


async def test_a_replaced_note_is_kept_but_not_served(memory):
    old = await memory.remember("Order ZX-40417 ships on Monday.")
    new = await memory.remember("That parcel has been cancelled.", replaces=old.id)
    assert (await memory.get(old.id)).replaced_by == new.id
    assert await served(memory, old.text) == [] and await served(memory, "") == [new.text]
    with pytest.raises(NotFoundError):
        await memory.scoped("bo").remember("It ships after all.", replaces=new.id)
    assert await memory.count("note") == 2


async def test_a_replacement_keeps_the_pin_the_kind_and_the_owner_unless_told_otherwise(memory):
    old = await memory.scoped("ada").remember("Be brief.", kind="preference", pinned=True, importance=0.9)
    new = await memory.remember("Be thorough.", replaces=old.id)
    assert (new.user, new.kind, new.pinned, new.importance) == ("ada", "preference", True, 0.9)
    assert not (await memory.remember(new.text, replaces=new.id, pinned=False)).pinned


async def pin_until_refused(view, word):
    for n in range(100):
        try:
            await view.remember(f"Always address {word} {n} by its full registered name.", pinned=True)
        except InputError as error:
            assert "raise the budget" in str(error)
            break
    return n


async def test_every_pin_that_is_taken_is_served_in_every_view_and_leaves_room(make_memory):
    memory = make_memory(policy=Policy(retrieve={"budget": 400}))
    await memory.remember("Order ZX-40417 was cancelled.")
    await memory.scoped(project="shop").remember("Prices include tax.", pinned=True)
    taken = await pin_until_refused(memory.scoped("ada"), "branch")
    assert taken > 5 and await pin_until_refused(memory.scoped("bo"), "branch") == taken
    assert await pin_until_refused(memory, "office") == 0
    texts = await served(memory.scoped("ada", "shop"), "Where is ZX-40417?")
    assert len(texts) == taken + 2 and "ZX-40417" in texts[-1]


async def test_the_block_says_when_a_note_was_written(memory):
    today = time.strftime("%Y-%m-%d")
    await memory.remember("Answer in French.", pinned=True)
    await memory.remember("The audit is tomorrow.", pinned=True)
    await memory.remember("The dentist is at nine.")
    await memory.remember("The dentist is at ten.")
    labels = re.findall(r"- \((.*)\) .* (\w+)\. ", (await memory.recall("the dentist")).text)
    assert {word: label.replace(today, "day") for label, word in labels} == {
        "French": "fact",
        "tomorrow": "fact, day",
        "nine": "fact, day, earlier",
        "ten": "fact, day",
    }


async def test_upkeep_never_merges_different_facts(make_memory):
    memory = make_memory(policy=Policy(manage={"merge": "similar"}))
    for text in "Copy from staging to production.", "Copy from production to staging.":
        await memory.remember(text)
    assert (await memory.maintain()).merged == {} and await memory.count("note") == 2


async def test_many_replaced_versions_do_not_hide_the_live_one(make_memory):
    memory, last = make_memory(policy=Policy(retrieve={"candidates": 4})), None
    for n in range(12):
        last = await memory.remember(f"The staging password hint is {n}", replaces=last and last.id)
    last = await memory.remember("The staging password hint is now kept in the vault", replaces=last.id)
    assert await served(memory, "The staging password hint is") == [last.text]


async def test_the_block_has_pinned_notes_then_the_thread_then_the_relevant(memory):
    session = Provenance(source="session-1")
    await memory.remember("The linter runs in docker sometimes, when the cache is cold.")
    await memory.remember("The linter runs\nin docker.")
    await memory.remember("Lunch is at noon.")
    first = await memory.remember("Next: read the parser.", kind="open_thread", provenance=session)
    thread = await memory.remember("Next: fix the parser.", kind="open_thread", provenance=session)
    await memory.remember("Answer in French.", pinned=True)
    recall = await memory.recall("the linter runs in docker")
    lines = [re.fullmatch(r"- \(.*?\) (.*) \[(\w{13})\]", line) for line in recall.text.splitlines()[2:-1]]
    assert first.id == thread.id and [line[2] for line in lines] == [note.id for note in recall.notes]
    assert [line[1] for line in lines] == [
        "Answer in French.",
        "Next: fix the parser.",
        "The linter runs in docker.",
        "The linter runs in docker sometimes, when the cache is cold.",
    ]
    tight = await memory.recall("the linter runs in docker", budget=recall.tokens - 1)
    assert tight.tokens < recall.tokens and tight.notes[:2] == recall.notes[:2]


async def test_a_cited_note_is_credited_once(memory):
    note = await memory.remember("The linter runs in docker.")
    history = [user("Lint it."), assistant(f"Using docker [{note.id}], as {note.id} says.")]
    for messages in history, history, [*history, user("Again."), assistant(f"See [{note.id}].")]:
        recorded = await memory.add_messages(messages)
        assert (await memory.get(note.id)).wins == 1
    await memory.feedback(recorded.episode_id, True)
    credited = await memory.get(note.id)
    assert (credited.trials, credited.wins) == (1, 1)

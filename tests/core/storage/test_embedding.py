"""A store and its embedder: the scale of its cosines, its languages, its identity and its settings."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from fixtures import assistant, call, exchange, result, user
from languages import measure, read_pairs
from loopback import Loopback

from taskmem import (
    ChromaDB,
    InputError,
    ModelError,
    OpenAIEmbed,
    Policy,
    SentenceTransformerEmbed,
    StoreError,
    TaskMem,
    TaskMemWarning,
)
from taskmem._backends import hub
from taskmem._core.storage import embedding
from taskmem._memory import service_of
from taskmem.testing import InstantEmbed

UNMASKED = Policy(retrieve={"mask": "never"})
PAIRS = read_pairs("development")
COMPLAINT, REWORDED = "My phone suddenly has no network signal", "I can't get online on my mobile"


class Altered:
    """Another embedder's vectors, passed through `change`."""

    def __init__(self, inner, change=lambda vectors: vectors, model="altered"):
        self.inner, self.change, self.model, self.texts = inner, change, model, []

    async def embed(self, texts):
        self.texts += texts
        return self.change(await self.inner.embed(texts))


def narrow(vectors):
    """Unrelated texts get a cosine of 0.75."""
    return np.hstack([vectors, np.full((len(vectors), 1), 1.7)])


def opened(folder, embedder=None):
    return TaskMem(policy=UNMASKED, vectorstore=ChromaDB(persist_directory=folder, embedding=embedder))


async def actions(memory, query):
    return [step.action for step in (await memory.recall(query)).steps]


async def as_in_format_1(memory):
    db = service_of(memory).parts.db
    await db.write(lambda tx: tx.set_manifest(prefix=None, signature=None, settings=None))


async def test_a_narrow_embedder_scores_as_the_default_does(embedder):
    middle = [call("line_state"), result('{"plan": "prepaid", "data_enabled": false}')]
    run = [user(COMPLAINT), *middle, assistant("Top up.")]
    scores = []
    for each in embedder, Altered(embedder, narrow):
        async with TaskMem(policy=UNMASKED, vectorstore=ChromaDB(embedding=each)) as memory:
            await memory.add_messages(run, verdict=False)
            await memory.remember("Invoices go out on Fridays.")
            assert "Top up." in await actions(memory, REWORDED)
            assert (await memory.recall("What is the tallest volcano on Mars?")).text == ""
            assert len((await memory.recall("When are bills sent?")).notes) == 1
            texts = [COMPLAINT, REWORDED, "My phone bill is too high", "Write a limerick about a goose."]
            situations = [embedding.Situation(text, text, text, "", (), False) for text in texts]
            db = service_of(memory).parts.db
            scores.append(
                np.array(await db.vectors(situations, query=True)) @ np.array(await db.vectors(situations)).T
            )
    np.testing.assert_allclose(*scores, atol=0.1)


@pytest.mark.parametrize("language", ["Russian", "Arabic", "Korean", "Thai", "Turkish"])
async def test_the_default_matches_other_languages_by_their_words(embedder, language):
    with pytest.warns(TaskMemWarning, match="multilingual") as told:
        found, silent = await measure(embedder, PAIRS[language][:6])
    assert all(found) and all(silent)
    assert len([each for each in told if each.category is TaskMemWarning]) == 2  # Once for each memory.


async def test_a_stray_foreign_request_among_english_ones_gives_no_warning(embedder, recwarn):
    texts = ["Oui, s'il vous plaît. Merci beaucoup!", *(f"Cancel flight {number}." for number in range(20))]
    situations = [embedding.Situation(text, text, text, "", (), False) for text in texts]
    async with TaskMem(policy=UNMASKED, vectorstore=ChromaDB(embedding=embedder)) as memory:
        await service_of(memory).parts.db.vectors(situations)
        assert TaskMemWarning not in [each.category for each in recwarn]
        with pytest.warns(TaskMemWarning, match="multilingual"):
            await memory.add_messages(exchange(texts[0], "Done."))


async def test_any_english_only_embedder_is_found_out(embedder):
    with pytest.warns(TaskMemWarning, match="multilingual"):
        found, silent = await measure(Altered(embedder, narrow), PAIRS["Hindi"][:6])
    assert all(found) and all(silent)


async def test_english_about_other_countries_is_still_read_as_english(embedder):
    async with TaskMem(policy=UNMASKED, vectorstore=ChromaDB(embedding=embedder)) as memory:
        await memory.add_messages(exchange("Italian restaurant", "Try Nino."), verdict=True)
        assert await actions(memory, "Where can I eat pasta and pizza?") == ["Try Nino."]
        assert await actions(memory, "spanish lessons") == await actions(memory, "kubectl rollout undo") == []


@pytest.mark.parametrize(
    ("model", "prefix"),
    [
        ("intfloat/multilingual-e5-base", "query: "),
        ("openai:nomic-embed-text:v1.5", "search_query: "),
        ("e5x", ""),
    ],
)
async def test_a_model_gets_its_prefix(model, prefix):
    spy = Altered(InstantEmbed(), model=model)
    async with TaskMem(policy=UNMASKED, vectorstore=ChromaDB(embedding=spy)) as memory:
        await memory.add_messages(exchange(COMPLAINT, "Top up."))
        await memory.recall(REWORDED)
    assert {prefix + COMPLAINT, prefix + REWORDED} <= set(spy.texts)


async def test_a_store_made_without_a_prefix_gets_one_only_by_a_reindex(tmp_path):
    spy = Altered(InstantEmbed(), model="e5-small-v2")
    async with opened(tmp_path, spy) as memory:
        await memory.remember("Invoices go out on Fridays.")
        await as_in_format_1(memory)
    store = ChromaDB(persist_directory=tmp_path, embedding=spy)
    async with TaskMem(policy=UNMASKED, vectorstore=store) as memory:
        await memory.add_messages(exchange(COMPLAINT, "Top up."), verdict=True)
        assert COMPLAINT in spy.texts and (await service_of(memory).read(lambda tx: tx.manifest))["signature"]
        await store.reindex()
        await memory.count()
        spy.texts.clear()
        assert await actions(memory, COMPLAINT) == ["Top up."]
        assert "query: " + COMPLAINT in spy.texts


async def test_another_model_under_the_same_name_is_refused_until_a_reindex(embedder, tmp_path):
    async with opened(tmp_path, Altered(embedder)) as memory:
        await memory.add_messages(exchange(COMPLAINT, "Top up."), verdict=True)
    async with opened(tmp_path, Altered(embedder, lambda vectors: np.round(vectors * 40))) as quantised:
        assert await actions(quantised, REWORDED) == ["Top up."]
    other = Altered(embedder, lambda vectors: vectors[:, ::-1])
    store = ChromaDB(persist_directory=tmp_path, embedding=other)
    async with TaskMem(policy=UNMASKED, vectorstore=store) as memory:
        for attempt in memory.recall, memory.remember:
            with pytest.raises(StoreError, match=r"another model.*taskmem reindex"):
                await attempt(REWORDED)
        assert REWORDED not in other.texts
        await store.reindex()
        assert await actions(memory, REWORDED) == ["Top up."]


async def test_a_model_that_changes_under_a_running_program_is_noticed(monkeypatch):
    served = Altered(InstantEmbed())
    async with TaskMem(policy=UNMASKED, vectorstore=ChromaDB(embedding=served)) as memory:
        await memory.add_messages(exchange(COMPLAINT, "Top up."), verdict=True)
        monkeypatch.setattr(embedding, "_TRUSTED_SECONDS", -1)
        assert await actions(memory, COMPLAINT) == ["Top up."]
        served.change = lambda vectors: vectors[:, ::-1]
        with pytest.raises(StoreError, match="another model"):
            await memory.recall(COMPLAINT)


FAULTS = {
    "wider": narrow,
    "not finite": lambda vectors: vectors * np.nan,
    "too few": lambda vectors: vectors[1:],
    "zeros": np.zeros_like,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("bad", range(4))
async def test_one_bad_reply_fails_one_call_at_most(fault, bad):
    replies = iter(range(100))
    flaky = Altered(
        InstantEmbed(), lambda vectors: FAULTS[fault](vectors) if next(replies) == bad else vectors
    )
    requests = ["Where is the parcel", "Reset my router", "Book a table for us"]
    failed = 0
    async with TaskMem(policy=UNMASKED, vectorstore=ChromaDB(embedding=flaky)) as memory:
        for request in requests:
            try:
                await memory.add_messages(exchange(request, request), verdict=True)
            except ModelError:
                failed += 1
                await memory.add_messages(exchange(request, request), verdict=True)
        assert [await actions(memory, request) for request in requests] == [[each] for each in requests]
    assert failed == (fault != "zeros")


async def test_a_store_and_its_export_send_text_only_where_it_was_embedded(llm, tmp_path, monkeypatch):
    folder = tmp_path / "store"
    async with opened(folder, OpenAIEmbed("m", llm.client_kwargs, max_chars=40)) as memory:
        await memory.remember("Patient Ann has lupus.")
        assert str(llm._server.server_port) not in str(
            (await service_of(memory).read(lambda tx: tx.manifest))["settings"]
        )
    with Loopback() as general:
        monkeypatch.setenv("OPENAI_BASE_URL", general.url)
        async with opened(folder) as memory:
            with pytest.raises(InputError, match="another address"):
                await memory.recall("What does Ann have?")
        command = [sys.executable, "-m", "taskmem"]
        export = subprocess.run([*command, "export", "--store", folder], capture_output=True, check=True)
        again = subprocess.run(
            [*command, "import", "--store", tmp_path / "copy"], input=export.stdout, capture_output=True
        )
        assert again.returncode and b"another address" in again.stdout + again.stderr
        assert general.requests == []
    monkeypatch.setenv("OPENAI_BASE_URL", llm.url + "/")
    async with opened(folder) as memory:
        assert (await memory.recall("Patient Ann has what, " * 9)).notes
    assert max(len(text) for request in llm.requests for text in request["input"]) == 40


async def test_a_server_that_moved_is_remembered_once_it_is_named(llm, tmp_path, monkeypatch):
    with Loopback() as old:
        async with opened(tmp_path, OpenAIEmbed("m", old.client_kwargs)) as memory:
            await memory.remember("Invoices go out on Fridays.")
    async with opened(tmp_path, OpenAIEmbed("m", llm.client_kwargs)) as memory:
        await memory.remember("Parcels go by sea.")
    monkeypatch.setenv("OPENAI_BASE_URL", llm.url)
    async with opened(tmp_path) as memory:
        assert (await memory.recall("When do invoices go out?")).notes


@pytest.mark.skipif(not hub.has_local_extra(), reason="needs the extra 'local'")
async def test_a_store_keeps_its_revision_when_the_hub_moves_on(tmp_path, monkeypatch, symlinks):
    from taskmem._backends.sentence_embed import DEFAULT_MODEL

    await SentenceTransformerEmbed(backend="torch").embed(["download"])
    commit, cache = hub.commit_of(DEFAULT_MODEL, None), tmp_path / "models--some--model"
    shutil.copytree(hub._folder(DEFAULT_MODEL) / "refs", cache / "refs")
    (cache / "snapshots").symlink_to(hub._folder(DEFAULT_MODEL) / "snapshots")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    async with opened(tmp_path / "store", SentenceTransformerEmbed("some/model")) as memory:
        await memory.add_messages(exchange(COMPLAINT, "Top up."), verdict=True)
    (cache / "refs" / "main").write_text("0" * 40)
    async with opened(tmp_path / "store") as memory:
        assert await actions(memory, REWORDED) == ["Top up."]
        assert (await service_of(memory).embedder()).revision == commit

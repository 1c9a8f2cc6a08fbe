import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

from taskmem import InputError, ModelError, OpenAIEmbed, SentenceTransformerEmbed
from taskmem._backends import hub
from taskmem._backends.choose import embedder_for
from taskmem._backends.sentence_embed import DEFAULT_MODEL, MULTILINGUAL_MODEL
from taskmem.testing import InstantEmbed

TEXTS = [
    "My phone has no signal.",
    "The handset lost its network.",
    "Bake the bread for an hour.",
    "",
    '{"城市": "北京"} café 🙂',
    "log line with several words in it " * 400,
    " " * 9000 + "after much padding",
]
CHINESE = ["我的手机连不上网络了", "电话没有信号怎么办", "推荐一家好吃的餐馆"]
needs_local = pytest.mark.skipif(not hub.has_local_extra(), reason="needs the extra 'local'")


async def test_the_default_embeds_meaning_whatever_else_is_in_the_batch(embedder):
    vectors = await embedder.embed(TEXTS)
    assert (vectors.shape, vectors.dtype) == ((len(TEXTS), 384), np.float32)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2
    alone = np.concatenate([await embedder.embed([text]) for text in TEXTS])
    np.testing.assert_allclose(vectors, alone, atol=1e-5)


@needs_local
async def test_onnx_gives_the_vectors_of_sentence_transformers(embedder):
    on_torch = SentenceTransformerEmbed("all-MiniLM-L6-v2", "cpu", backend="torch")
    assert (on_torch.model, on_torch.backend, embedder.backend) == (embedder.model, "torch", "onnx")
    ours = await embedder.embed(TEXTS)
    np.testing.assert_allclose(await on_torch.embed(TEXTS), ours, atol=1e-5)
    np.testing.assert_allclose(on_torch._encoder._model.encode(TEXTS), ours, atol=1e-5)  # Unclipped.


async def test_odd_input(embedder):
    assert np.isfinite(await embedder.embed(["\0 \ud800", "x" * 5_000_000])).all()
    assert len(await embedder.embed([])) == 0
    with pytest.raises(InputError, match="list of strings"):
        await embedder.embed("one text")


def test_one_embedder_serves_many_loops_and_threads(embedder):
    def embed(backend):
        return anyio.run(embedder.embed, TEXTS[:3], backend=backend)

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(embed, ["asyncio", "trio"] * 2)
    assert all(np.allclose(first, other, atol=1e-6) for other in others)


async def test_the_default_knows_that_it_cannot_read_chinese(embedder):
    await embedder.embed(["load"])
    assert embedder.readable(TEXTS[0]) == embedder.readable("") == 1
    assert max(map(embedder.readable, CHINESE)) < 0.6


@needs_local
async def test_a_new_chinese_store_gets_a_model_that_reads_chinese():
    embedder = embedder_for(None, zh=True)
    phone, signal, food = await embedder.embed(CHINESE)
    assert embedder.model == MULTILINGUAL_MODEL
    assert phone @ signal > phone @ food + 0.3
    assert min(map(embedder.readable, CHINESE)) == 1


async def test_a_cached_model_needs_no_network_no_hub_client_and_no_torch(embedder, llm):
    await embedder.embed(["download"])
    code = (
        "import sys, anyio, taskmem; anyio.run(taskmem.SentenceTransformerEmbed().embed, ['x']);"
        "sys.exit(sorted({'torch', 'huggingface_hub'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env={**os.environ, "HF_ENDPOINT": llm.url})
    assert llm.requests == []


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and knows where onnxruntime keeps its device id")
async def test_onnxruntime_starts_no_telemetry_and_survives_a_fork(embedder, tmp_path):
    await embedder.embed(["download"])
    code = """if True:
        import os, signal, sys, anyio, chromadb, taskmem
        embed = taskmem.SentenceTransformerEmbed().embed
        anyio.run(embed, ["parent"])
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1] and "the child hung or failed")
        signal.alarm(60)
        anyio.run(embed, ["child"])
    """
    env = {name: value for name, value in os.environ.items() if name not in ("ORT_DISABLE_TELEMETRY", "CI")}
    env |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "OMP_NUM_THREADS": "2"}
    env["HF_HUB_CACHE"] = str(hub._folder("any/model").parent)
    subprocess.run([sys.executable, "-c", code], check=True, env=env)
    assert list(tmp_path.rglob("deviceid")) == []


def test_a_model_that_cannot_be_downloaded_is_a_model_error(tmp_path, llm):
    code = "import anyio, taskmem; anyio.run(taskmem.SentenceTransformerEmbed().embed, ['x'])"
    env = {**os.environ, "HF_ENDPOINT": llm.url, "HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "ModelError: Cannot load the model" in result.stderr


def test_without_the_local_extra(monkeypatch):
    monkeypatch.setattr(hub, "has_local_extra", lambda: False)
    assert embedder_for(None, zh=True).model == DEFAULT_MODEL
    assert SentenceTransformerEmbed(device="cpu", model="all-minilm-l6-v2").model == DEFAULT_MODEL
    for arguments in ({"model": MULTILINGUAL_MODEL}, {"device": "cuda"}, {"backend": "torch"}):
        with pytest.raises(InputError, match=r'pip install ".\[local\]"'):
            SentenceTransformerEmbed(**arguments)


@pytest.mark.parametrize(
    "arguments",
    [{"model": ""}, {"revision": "../x"}, {"backend": "tpu"}, {"backend": "onnx", "model": "a/b"}],
)
def test_bad_arguments(arguments):
    with pytest.raises(InputError):
        SentenceTransformerEmbed(**arguments)


def test_embedders_are_reopened_by_name(monkeypatch, llm):
    remote = OpenAIEmbed("org/model:v2", dimensions=8)
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        embedder_for(remote.model, zh=False)
    with pytest.raises(InputError, match="embedding="):
        embedder_for("my-own", zh=False)
    monkeypatch.setenv("OPENAI_BASE_URL", llm.url)
    for embedder in (remote, InstantEmbed(16), SentenceTransformerEmbed()):
        again = embedder_for(embedder.model, zh=True)
        assert (type(again), again.model) == (type(embedder), embedder.model)
    assert anyio.run(embedder_for(remote.model, zh=False).embed, ["x"]).shape == (1, 8)
    assert llm.requests[0]["model"] == "org/model:v2"


async def test_the_api_embedder_batches_clips_and_keeps_order(llm):
    in_order = llm.routes["/v1/embeddings"]
    llm.routes["/v1/embeddings"] = lambda request: {"data": in_order(request)["data"][::-1]}
    texts = [f"text {number}" for number in range(40)]
    embedder = OpenAIEmbed("m", llm.client_kwargs, max_chars=50)
    vectors = await embedder.embed([*texts, "", "long " * 99])
    await embedder.aclose()
    np.testing.assert_allclose(vectors[:40], await InstantEmbed().embed(texts), atol=1e-6)
    assert len(llm.requests) == 2
    assert all(0 < len(text) <= 50 for request in llm.requests for text in request["input"])


@pytest.mark.parametrize(("most", "status"), [(10, 400), (1, 413), (25, 422)])
async def test_a_server_that_takes_few_texts_gets_few(llm, most, status):
    answer = llm.routes["/v1/embeddings"]
    llm.routes["/v1/embeddings"] = lambda request: status if len(request["input"]) > most else answer
    texts = [f"text {number}" for number in range(35)]
    embedder = OpenAIEmbed("m", llm.client_kwargs)
    np.testing.assert_allclose(await embedder.embed(texts), await InstantEmbed().embed(texts), atol=1e-6)
    await embedder.aclose()


async def test_a_text_too_long_for_the_server_is_shortened_alone(llm):
    answer = llm.routes["/v1/embeddings"]
    llm.routes["/v1/embeddings"] = lambda request: 400 if max(map(len, request["input"])) > 510 else answer
    embedder = OpenAIEmbed("m", llm.client_kwargs)
    fits, long = "other " * 80 + "end", "word " * 300 + "end"
    expected = await InstantEmbed().embed([fits, long[:375], "x"])
    np.testing.assert_allclose(await embedder.embed([fits, long, "x"]), expected, atol=1e-6)
    await embedder.embed(["x"] * 32)
    await embedder.aclose()
    assert len(llm.requests[-1]["input"]) == 32


@pytest.mark.parametrize("reply", [400, 500, {"data": []}, {"data": [{"embedding": [0, 0]}]}, {"data": [{}]}])
async def test_a_bad_embeddings_response_is_a_model_error(llm, reply):
    llm.routes["/v1/embeddings"] = reply
    with pytest.raises(ModelError):
        await OpenAIEmbed("m", llm.client_kwargs).embed(["x"])


async def test_the_instant_embedder_sees_overlap_and_is_the_same_everywhere():
    texts = ["Reset my router", "reset the ROUTER", "bake bread", "手机没有信号", "手机信号不好", ""]
    vectors = await InstantEmbed().embed(texts)
    alike = vectors @ vectors.T
    assert alike[0, 1] > 0.6 and alike[3, 4] > 0.3 and abs(alike[0, 2]) < 0.1
    np.testing.assert_allclose(alike.diagonal(), 1, atol=1e-6)
    assert np.flatnonzero((await InstantEmbed().embed(["a"]))[0]) == [0xE8B7BE43 % 384]  # CRC-32 of "a".

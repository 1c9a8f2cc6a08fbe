import base64
import gzip
import json
import random
import string
import uuid

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from languages import read_pairs
from paths import ROOT
from tokenizers import Tokenizer

from taskmem._core.text.strings import estimate_tokens

MAKERS = {
    "digits": lambda chance: str(chance.getrandbits(chance.randrange(2, 80))),
    "uuid": lambda chance: str(uuid.UUID(int=chance.getrandbits(128))),
    "base64": lambda chance: base64.b64encode(chance.randbytes(30)).decode(),
    "letters": lambda chance: "".join(chance.choices(string.ascii_lowercase, k=24)),
    "capitals": lambda chance: "".join(chance.choices(string.ascii_uppercase, k=6)),
    "our ids": lambda chance: "[s" + "".join(chance.choices(string.ascii_lowercase + "234567", k=12)) + "]",
    "emoji": lambda chance: chr(chance.randrange(0x1F300, 0x1FA00)) * 2,
    "chinese": lambda chance: chance.choice(
        ["退款之前请先核对订单号。", "手机连不上网络，怎么办？", "請檢查無線網路設定"]
    ),
    "json": lambda chance: json.dumps({"城市": "北京", "id": chance.random(), "tags": [[], {}]}, indent=2),
    "other scripts": lambda chance: chance.choice(
        ["Проверьте сеть", "설정을 확인하세요", "せっていをみて", "تحقق"]
    ),
}


@pytest.fixture(scope="module")
def real_count():
    """The larger count of two real tokenizers."""
    files = [
        try_to_load_from_cache(name, "tokenizer.json") or hf_hub_download(name, "tokenizer.json")
        for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    ]
    loaded = [Tokenizer.from_file(file) for file in files]
    # From version 1, which an install without the `local` extra gets, only a compiled tokenizer encodes.
    tokenizers = [each.compile() if hasattr(each, "compile") else each for each in loaded]
    return lambda text: max(len(tokenizer.encode(text).ids) for tokenizer in tokenizers)


@pytest.mark.parametrize("kind", MAKERS)
def test_dense_text_is_not_undercounted(kind, real_count):
    chance = random.Random(kind)
    for _ in range(20):
        text = " ".join(MAKERS[kind](chance) for _ in range(20))
        assert estimate_tokens(text) >= real_count(text), text


@pytest.mark.parametrize(("language", "pairs"), read_pairs("development").items())
def test_other_languages_are_counted_closely(language, pairs, real_count):
    text = " ".join(text for pair in pairs for text in pair)
    assert 1 <= estimate_tokens(text) / real_count(text) <= 1.4, language


def test_prose_is_not_much_overcounted(real_count):
    prose = " ".join((ROOT / "LICENSE").read_text().split())
    assert 1 <= estimate_tokens(prose) / real_count(prose) <= 1.35


@pytest.mark.parametrize(
    "name", ["intents/crosswoz_zh_test", "intents/banking77_test", "episodes/tau_retail"]
)
def test_real_data_is_not_undercounted(name, shared, real_count):
    with gzip.open(shared / f"{name}.jsonl.gz", "rt") as lines:
        rows = [json.loads(line) for line, _ in zip(lines, range(300), strict=False)]
    texts = [row.get("text") or json.dumps(row["messages"][-8:])[:300] for row in rows]
    for start in range(0, len(texts), 5):
        block = "\n".join(texts[start : start + 5])
        assert 1 <= estimate_tokens(block) / real_count(block) <= 1.6, block


def test_odd_text():
    assert estimate_tokens("") == 0
    assert all(estimate_tokens(text) >= 1 for text in (" ", "a", "\0", "\ud800"))

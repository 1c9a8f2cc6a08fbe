"""Does it recall the right answer as often as plain search does? Short and long requests, with no LLM.

python benchmarks/recall.py DATA [--split development] [--only SET ...] [--floor 0] [--cache FILE]

Each stored case is a request that the agent answered with its label, in a run that succeeded. A new request
is then put to taskmem under the default policy, and to three plain searches over the same texts. taskmem
never serves one answer twice, so the plain searches also get three different answers. They are never
silent; with `--floor 0`, neither is taskmem. It needs `pip install bm25s regex scikit-learn`.
"""

import argparse
import asyncio
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import bm25s
import numpy as np
import regex
from _cases import NO_ANSWER, SETS, Case, Cases
from _data import CachedEmbed, Row, each
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer

from taskmem import ChromaDB, Policy, SentenceTransformerEmbed, TaskMem, TaskMemWarning

RECALLED = Policy().retrieve.top_k
# A word, or in these scripts each pair of characters, as Lucene's CJK analyser has it.
PAIRED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}"
TERM = regex.compile(rf"(?=([{PAIRED}]{{2}}))|([^\W{PAIRED}]+)")


async def recalled(cases: Cases, embed: CachedEmbed, policy: Policy) -> list[list[str]]:
    """For each new request, the answers that taskmem serves, in order."""

    def run(case: Case) -> list[Row]:
        return [{"role": "user", "content": case.text}, {"role": "assistant", "content": case.answer}]

    async with TaskMem(vectorstore=ChromaDB(embedding=embed), policy=policy) as shared:
        memory = shared.scoped(cases.user) if cases.user else shared
        await each(lambda case: memory.add_messages(run(case), outcome=True), cases.stored)
        return [[step.action for step in (await memory.recall(case.text)).steps] for case in cases.asked]


async def plain_scores(cases: Cases, embed: CachedEmbed) -> dict[str, NDArray[np.floating]]:
    """For each plain search, the score of every stored text for every new one."""

    def terms(text: str) -> list[str]:
        return [pair or word for pair, word in TERM.findall(text.lower())]

    stored, asked = ([case.text for case in part] for part in (cases.stored, cases.asked))
    index = bm25s.BM25()
    index.index([*map(terms, stored)], show_progress=False)
    pairs = TfidfVectorizer(analyzer="char", ngram_range=(2, 2)).fit(stored)
    return {
        "cosine": await embed.embed(asked) @ (await embed.embed(stored)).T,
        "BM25": np.array([index.get_scores(terms(text)) for text in asked]),
        "TF-IDF": (pairs.transform(asked) @ pairs.transform(stored).T).toarray(),
    }


def best_answers(scores: NDArray[np.floating], stored: Sequence[Case]) -> Iterator[list[str]]:
    for row in scores:
        yield [*dict.fromkeys(stored[at].answer for at in np.argsort(-row))][:RECALLED]


async def measure(name: str, cases: Cases, embed: CachedEmbed, policy: Policy) -> None:
    """Print the set's row of the table."""
    scores = await plain_scores(cases, embed)
    ours = await recalled(cases, embed, policy)
    cells = []
    for answers in (ours, *(best_answers(rows, cases.stored) for rows in scores.values())):
        pairs = [
            (c.answer, got) for c, got in zip(cases.asked, answers, strict=True) if c.answer != NO_ANSWER
        ]
        first, among = fmean([right] == got[:1] for right, got in pairs), fmean(r in got for r, got in pairs)
        cells.append(f"{first:.2f}, {among:.2f}")
    size = fmean(len(case.text) for case in cases.asked)
    print(f"| {name} | {size:.0f} | {len(cases.stored)} | {len(pairs)} | {' | '.join(cells)} |", flush=True)
    if silent := [not got for case, got in zip(cases.asked, ours, strict=True) if case.answer == NO_ANSWER]:
        print(f"  It is silent on {sum(silent)} of {len(silent)} requests that are out of scope.")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of episodes and intents")
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS, help="the sets to run")
    parser.add_argument("--split", choices=("reported", "development"), default="reported")
    parser.add_argument("--floor", type=float, default=Policy().retrieve.floor)
    parser.add_argument("--embedder", default="all-MiniLM-L6-v2", metavar="NAME")
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep embeddings here between runs")
    options = parser.parse_args()
    # The default model's warning that it cannot read Chinese is the very case that is measured.
    warnings.filterwarnings("ignore", "The embedder cannot read", TaskMemWarning)
    embed = await CachedEmbed(SentenceTransformerEmbed(options.embedder), options.cache).load()
    print(f"The share of requests whose right answer is first, and is among the {RECALLED} recalled.")
    print("| Set | Characters | Stored | Asked | taskmem | Cosine | BM25 | TF-IDF |\n" + "| --- " * 8 + "|")
    policy = Policy(retrieve={"floor": options.floor})
    for name in options.only:
        await measure(name, SETS[name](options.data, options.split == "reported"), embed, policy)


if __name__ == "__main__":
    asyncio.run(main())

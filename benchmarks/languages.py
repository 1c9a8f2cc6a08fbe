"""In each language, is a close rewording found, and does an unrelated request recall nothing?

python benchmarks/languages.py [--pairs development] [--embedders NAME ...]

Half of a language's requests are stored. The rewording of each should recall it first, and the requests and
rewordings of the other half should recall nothing at all. Then the halves change places.
"""

import argparse
import asyncio
import warnings
from pathlib import Path

from taskmem import ChromaDB, Embedder, SentenceTransformerEmbed, TaskMem, TaskMemWarning

EMBEDDERS = ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"]


def read_pairs(name: str) -> dict[str, list[list[str]]]:
    text = (Path(__file__).parent / "language_pairs" / f"{name}.txt").read_text(encoding="utf-8")
    sections = (section.splitlines() for section in text.split("\n[")[1:])
    return {title.rstrip("]"): [line.split(" | ") for line in lines] for title, *lines in sections}


async def measure(embedder: Embedder, pairs: list[list[str]]) -> tuple[list[bool], list[bool]]:
    """For each rewording, whether it was found; for each unrelated request, whether nothing was."""
    found, silent = [], []
    for stored, others in (pairs[::2], pairs[1::2]), (pairs[1::2], pairs[::2]):
        async with TaskMem(vectorstore=ChromaDB(embedding=embedder)) as shared:
            memory = shared.scoped("someone")  # A reply that was given only once is shown to nobody else.
            for number, (request, _) in enumerate(stored):
                turn = [{"role": "user", "content": request}, {"role": "assistant", "content": str(number)}]
                await memory.add_messages(turn, outcome=True)
            for number, (_, rewording) in enumerate(stored):
                found.append(
                    [step.action for step in (await memory.recall(rewording)).steps[:1]] == [str(number)]
                )
            silent += [not (await memory.recall(text)).steps for pair in others for text in pair]
    return found, silent


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", choices=["held_out", "development"], default="held_out")
    parser.add_argument("--embedders", nargs="+", metavar="NAME", default=EMBEDDERS)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The embedder .*cannot read", TaskMemWarning)  # That case is measured.
    for name in options.embedders:
        print(f"{name}\n{'':12}{'found':>9}{'silent':>9}")
        embedder = SentenceTransformerEmbed(name)
        for language, pairs in read_pairs(options.pairs).items():
            results = await measure(embedder, pairs)
            print(
                f"{language:12}" + "".join(f"{sum(each)}/{len(each)}".rjust(9) for each in results),
                flush=True,
            )


if __name__ == "__main__":
    asyncio.run(main())

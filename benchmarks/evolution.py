"""Does evolution find a better policy than the default? Replays of recorded runs, with no LLM.

python benchmarks/evolution.py DATA

DATA holds episodes/{tau_airline,tau_retail,agentdojo}.jsonl.gz. Sibling tasks share a customer, so where
there is one, the runs are split by customer.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from _data import CachedEmbed, read

from taskmem import SentenceTransformerEmbed, evolve

SETS = ("tau_airline", "tau_retail", "agentdojo")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of episodes")
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS, help="the sets to run")
    parser.add_argument("--budget", type=int, default=30, help="candidates for each set")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep embeddings here between runs")
    options = parser.parse_args()
    embed = await CachedEmbed(SentenceTransformerEmbed(), options.cache).load()
    for name in options.only:
        rows = [
            {
                "messages": row["messages"],
                "success": row["success"],
                "task_id": row["meta"].get("customer") or row["task_id"],
            }
            for row in read(options.data, name)
        ]
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "policy.json")
            found = await evolve(
                episodes=rows, out=out, budget=options.budget, seed=options.seed, embedding=embed
            )
        print(f"{name}\n{found}\n", flush=True)


if __name__ == "__main__":
    asyncio.run(main())

"""Fits the weights of the hooks' gate to the sentences in gate_examples/. It needs scikit-learn.

The sentences are model-written and model-labelled, and include those of the two `development` parts of
gate_turns/. To correct the gate, add sentences to ROLE_TOPIC.txt, run this, and then benchmarks/hooks.py.
"""

import asyncio
import random
from pathlib import Path

import numpy as np
from scipy.sparse import csr_matrix, hstack
from sklearn.linear_model import LogisticRegression

from taskmem._backends.sentence_embed import DEFAULT_MODEL, SentenceTransformerEmbed
from taskmem.integrations._hooks.gate import WEIGHTS, wording

TOPICS = ("noise", "preference", "convention", "decision", "cause")
"""Noise, and then the gate's `KINDS`, as the files name them."""
ORDERS = (
    "Add ",
    "Write ",
    "Use ",
    "Run ",
    "Make ",
    "Show ",
    "Update ",
    "Remove ",
    "Check ",
    "Move ",
    "Open ",
)
FRAMES = {
    ("user", "preference"): ("From now on, {}.", "Always {}.", "Never {}.", "Going forward, {}."),
    ("user", "decision"): ("We decided to {}.", "We agreed to {}."),
    ("user", "noise"): ("For now, {}.", "Just this once, {}.", "Could you {}?"),
}
"""What turns a one-off order into something else, so that the frame is learned and not the order."""


def examples() -> list[tuple[str, str, str]]:
    files = sorted((Path(__file__).parent / "gate_examples").glob("*.txt"))
    rows = [(*file.stem.split("_"), line) for file in files for line in file.read_text("utf-8").splitlines()]
    orders = [
        line[0].lower() + line[1:].rstrip(".")
        for *label, line in rows
        if label == ["user", "noise"] and line.startswith(ORDERS) and " now" not in line
    ]
    chance = random.Random(0)
    for label, frames in FRAMES.items():
        rows += [(*label, frame.format(order)) for frame in frames for order in chance.sample(orders, 5)]
    return rows


def fit(inputs: csr_matrix, labels: list[int]) -> np.ndarray:
    model = LogisticRegression(C=100, fit_intercept=False, max_iter=500).fit(inputs, labels)
    return model.coef_.T.astype(np.float16)


if __name__ == "__main__":
    rows = examples()
    labels = [TOPICS.index(topic) for _, topic, _ in rows]
    words = csr_matrix([wording(role, line) for role, _, line in rows])
    meanings = asyncio.run(SentenceTransformerEmbed(DEFAULT_MODEL).embed([line for *_, line in rows]))
    both = hstack([words, csr_matrix(np.divide(meanings, 2))]).tocsr()  # The gate halves them too.
    np.savez_compressed(WEIGHTS, wording=fit(words, labels), both=fit(both, labels))
    print(f"Fitted to {len(rows)} sentences: {WEIGHTS}")

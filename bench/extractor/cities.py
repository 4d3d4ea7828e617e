"""The lookup task in English, for a pretrained model. Each city is one token of SmolLM2."""

from __future__ import annotations

import random
from typing import Any

NAMES = [
    *("Alice", "Ben", "Carl", "David", "Emma", "Frank", "Grace", "Henry", "Ian", "Jack", "Kate"),
    *("Laura", "Mark", "Nancy", "Oliver", "Peter", "Rose", "Sarah", "Tom", "Victor", "Walter"),
    *("Anna", "Brian", "Helen", "James", "Lucy", "Maria", "Paul", "Simon", "Susan", "John", "Eric"),
]
VALUES = [
    *("Paris", "London", "Rome", "Berlin", "Madrid", "Tokyo", "Boston", "Chicago", "Sydney"),
    *("Moscow", "Vienna", "Dublin", "Athens", "Cairo", "Toronto", "Seattle"),
]
FILLER = [
    *("The weather was mild.", "Nothing else is known.", "The list is new.", "It rained all day."),
    *("The office opens early.", "Prices rose last year.", "The train was late.", "Work goes on."),
]
DOCUMENTS, FACTS = 3, 2


def row(rng: random.Random, dense: bool) -> dict[str, Any]:
    """One question. If `dense`, all the others follow it."""
    facts = [f"{n} lives in {rng.choice(VALUES)}." for n in rng.sample(NAMES, DOCUMENTS * FACTS)]
    texts = []
    for start in range(0, len(facts), FACTS):
        parts = [*facts[start : start + FACTS], *rng.sample(FILLER, rng.randint(1, 2))]
        rng.shuffle(parts)
        texts.append(f"Note: {' '.join(parts)}\n")
    first, *others = (fact[:-1].rpartition(" ") for fact in rng.sample(facts, len(facts)))
    return {
        "prefix": "Read the notes.\n",
        "documents": texts,
        "prompt": f"According to the notes, {first[0]}",
        "answer": f" {first[2]}",
        "follow_ups": [{"prompt": f"\n{o[0]}", "answer": f" {o[2]}"} for o in others if dense],
    }

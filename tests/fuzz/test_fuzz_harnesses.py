"""Runs each harness over its seeds, some mutants and all that it has found, without atheris."""

import importlib
import random
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NAMES = sorted(path.stem.removeprefix("fuzz_") for path in HERE.glob("fuzz_*.py"))


@pytest.mark.parametrize("name", NAMES)
def test_seeds_and_their_mutants_pass(name):
    harness, rng = importlib.import_module(f"fuzz_{name}"), random.Random(0)
    for seed in harness.seeds():
        harness.run(seed)
        for _ in range(3):
            with suppress(Exception):  # the format cannot hold that value
                seed = harness.mutate(seed, rng)
            harness.run(seed)


@pytest.mark.parametrize("path", sorted(HERE.glob("findings/*/*")), ids=lambda path: path.name)
def test_a_finding_stays_fixed(path):
    harness = importlib.import_module(f"fuzz_{path.parent.name}")
    tracemalloc.start()
    try:
        harness.run(path.read_bytes())
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()

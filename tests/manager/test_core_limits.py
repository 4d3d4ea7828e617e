"""Each limit of docs/limits.md that the core keeps: its edge works, and beyond it is a refusal."""

import numpy as np
import pytest

import kvcore

HUGE = np.broadcast_to(np.int64(1), 2**28 + 1)  # takes no memory unless somebody copies it


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda m: kvcore.BlockManager(2**28 + 1), 2**28),
        (lambda m: kvcore.BlockAllocator(2**28 + 1), 2**28),
        (lambda m: kvcore.BlockManager(8, tiers=[kvcore.Tier("host", 2**28 + 1)]), 2**28),
        (lambda m: m.resize(2**28 + 1), 2**28),
        (lambda m: kvcore.BlockManager(8, 2**20 + 1), 2**20),
        (lambda m: kvcore.PrefixIndex(2**20 + 1), 2**20),
        (lambda m: m.admit(HUGE), 2**28),
        (lambda m: m.admit(range(2**40)), 2**28),
        (lambda m: m.lookup(range(2**40)), 2**28),
        (lambda m: m.admit([1]).append(HUGE), 2**28),
        (lambda m: kvcore.Segment(range(2**40)), 2**28),
        (lambda m: kvcore.PrefixIndex().match(HUGE), 2**28),
        (lambda m: m.reserve(m.admit([1]), 2**28 + 1), 2**28),
        (lambda m: m.step().add(m.admit([1]), 2**28 + 1), 2**28),
        (lambda m: m.step().add([m.admit([1]), m.admit([2])], 2**27 + 1), 2**28),
        (lambda m: m.step().commit([[0] * 2**15, *[None] * 2**15]), 2**28),
        (lambda m: m.admit([1], salt=bytes(2**20 + 1)), 2**20),
        (lambda m: m.admit([1], media=[(0, 1, "x" * (2**20 + 1))]), 2**20),
    ],
)
def test_beyond_a_limit_comes_a_refusal_that_names_it(call, limit):
    manager = kvcore.BlockManager(1024, 2**20)
    with pytest.raises(kvcore.ArgumentError, match=str(limit)):
        call(manager)
    manager.check()
    assert manager.available == 1024


def test_the_limits_themselves_are_allowed():
    assert kvcore.BlockManager(2**28).available == 2**28
    manager = kvcore.BlockManager(1024, 2**20)
    assert manager.step().add(manager.admit([1], salt=bytes(2**20)), 2**28) == 0

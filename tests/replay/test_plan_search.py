"""The search for the cheapest tiers, against trying every size."""

import random
from itertools import pairwise, product

import pytest

import kvcore
from kvcore.replay.planning import cheapest, ladder


def test_a_ladder_has_small_steps_and_ends_at_the_limit():
    rungs = ladder(100, 70_001)
    assert (rungs[0], rungs[-1]) == (128, 70_001)
    assert all(a < b <= a * 1.125 for a, b in pairwise(rungs))
    assert ladder(100, 7) == [7]


@pytest.mark.parametrize("seed", range(60))
def test_no_sizes_are_much_cheaper_than_those_found(seed):
    draw, tried = random.Random(seed), []
    ladders = [ladder(8, 4096), ladder(8, 65_536)][: 1 + (seed > 9)]
    prices = [10 ** draw.uniform(-2, 0) for _ in ladders]
    weights, goal = [draw.uniform(0.2, 3) for _ in ladders], draw.uniform(-10, 300)

    def score(sizes):
        # Each tier that is present does some harm.
        return sum(w * size**0.5 - 15 for w, size in zip(weights, sizes, strict=True) if size)

    def cost(sizes):
        return sum(size * price for size, price in zip(sizes, prices, strict=True))

    found = cheapest(ladders, prices, lambda sizes: tried.append(sizes) or score(sizes) >= goal)
    good = [s for s in product(*([0, *rungs] for rungs in ladders)) if score(s) >= goal]
    assert len(set(tried)) == len(tried) <= (9 if len(ladders) == 1 else 70)
    if good:
        assert found in good and found in tried
        assert 0.95 * cost(found) <= min(map(cost, good))
    else:
        assert found is None and len(tried) <= 4


@pytest.mark.parametrize("prices", [[], [0.0], [float("nan")], [1, 1]])
def test_bad_prices_are_refused(prices):
    with pytest.raises(kvcore.ArgumentError, match="price"):
        cheapest([[1, 2]], prices, bool)

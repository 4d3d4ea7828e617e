import numpy as np
import pytest

from kvcore.replay import WORKLOADS, Request
from kvcore.replay.measure.reuse import Reuse


def request(arrival, tokens, answer=(), **scope):
    ids, output = np.array(tokens, np.int32), np.array(answer, np.int32)
    return Request(arrival, len(ids), len(output), ids, output_ids=output, **scope)


@pytest.mark.parametrize(("name", "size"), [("chat", 150), ("retrieval", 600), ("agent", 10)])
def test_the_curve_predicts_lru_within_a_point_at_three_sizes(name, size, replay_with):
    requests = WORKLOADS[name](size).requests
    reuse = Reuse(requests, 16)
    least = max(each.prompt_length for each in requests) // 16 + 1
    sizes = [least, 2 * least, 8 * least]
    real = [replay_with("lru", requests, blocks).hit_rate for blocks in sizes]
    assert real[0] < real[2]
    assert reuse.hit_rate(sizes) == pytest.approx(real, abs=0.01)
    assert reuse.ceiling == replay_with("lru", requests, reuse.distinct + 2).hit_rate


@pytest.mark.parametrize("seed", range(5))
def test_distances_are_the_places_in_a_plain_lru_stack(seed):
    random, stack, expected = np.random.default_rng(seed), [], []
    prompts = [tuple(random.integers(2, size=random.integers(1, 12))) for _ in range(80)]
    for prompt in prompts:
        blocks = [prompt[:end] for end in range(2, len(prompt) + 1, 2)]
        expected += [stack.index(b) + 1 for b in blocks if b in stack and b != prompt]
        stack = blocks + [block for block in stack if block not in blocks]
    reuse = Reuse([request(0, prompt) for prompt in prompts], 2)
    assert (reuse.distances.tolist(), reuse.distinct) == (sorted(expected), len(stack))


def test_times_answers_and_scopes():
    requests = [
        request(0, [1, 2], [3, 4]),
        request(2, [1, 2, 3, 9]),
        request(3, [1, 2], salt="other"),
        request(7, [1, 8]),
    ]
    prompts, both = Reuse(requests, 1), Reuse(requests, 1, answers=True)
    assert sorted(prompts.intervals) == [2, 2, 5]
    assert sorted(both.intervals) == [2, 2, 2, 5]
    assert sorted(both.lifetimes) == [2, 2, 7]


@pytest.mark.parametrize("requests", [[], [request(0, [1])]])
def test_no_whole_block_gives_no_hit(requests):
    reuse = Reuse(requests, 16)
    assert (reuse.ceiling, reuse.distinct, reuse.blocks_for(0.9)) == (0, 0, None)

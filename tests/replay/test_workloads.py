from collections import Counter

import numpy as np
import pytest

import kvcore
from kvcore.replay import WORKLOADS, replay


def contents(trace):
    return [(request.arrival, request.tokens().tobytes()) for request in trace.requests]


def hit_rate(requests, blocks):
    return replay(requests, kvcore.BlockManager(blocks)).hit_rate


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_seed_decides_a_workload_whose_requests_arrive_in_order_from_zero(name):
    first, again, other = (WORKLOADS[name](20, seed=seed) for seed in (1, 1, 2))
    assert contents(first) == contents(again) != contents(other)
    assert name in first.name
    arrivals = [request.arrival for request in first.requests]
    assert arrivals[0] == 0
    assert arrivals == sorted(arrivals)
    assert all(len(request.tokens()) == request.prompt_length for request in first.requests)


@pytest.mark.parametrize("name", WORKLOADS)
def test_an_empty_workload_is_refused(name):
    with pytest.raises(kvcore.ArgumentError, match="is 0 but must be at least"):
        WORKLOADS[name](0)


def test_every_turn_but_a_first_extends_an_earlier_prompt_and_its_answer():
    transcripts, first_turns = [], 0
    for request in WORKLOADS["chat"](30).requests:
        prompt = request.tokens()
        assert len(prompt) == request.prompt_length
        assert len(request.output_tokens) == request.output_length
        first_turns += not any(prompt.tobytes().startswith(earlier) for earlier in transcripts)
        transcripts.append(np.concatenate([prompt, request.output_tokens]).tobytes())
    assert first_turns == 30
    assert len(transcripts) > 90


def test_conversations_share_a_few_system_prompts():
    assert (
        len({request.tokens()[:200].tobytes() for request in WORKLOADS["chat"](200).requests}) == 6
    )


def test_agents_fork_and_their_contexts_stay_within_the_limit():
    requests = WORKLOADS["agent"]().requests
    assert 40_000 < max(r.prompt_length + r.output_length for r in requests) <= 48_000
    # Forks start together.
    assert set(Counter(request.arrival for request in requests).values()) == {1, 2, 3, 4}


def test_retrieval_repeats_documents_but_no_question():
    prompts = [request.tokens() for request in WORKLOADS["retrieval"](500).requests]
    assert len({prompt.tobytes() for prompt in prompts}) == 500
    [(_, most), *others] = Counter(prompt[:250].tobytes() for prompt in prompts).most_common()
    assert most > 25
    assert len(others) > 200


def test_the_loop_defeats_lru_until_all_its_documents_fit():
    requests = WORKLOADS["loop"](900).requests
    assert hit_rate(requests, 30_000) < 0.1 < 0.6 < hit_rate(requests, 40_000)


def test_bulk_requests_share_only_their_instruction():
    bulk = [request for request in WORKLOADS["scan"]().requests if request.type == "batch"]
    assert len({request.tokens()[:120].tobytes() for request in bulk}) == 1
    assert len({request.tokens()[:130].tobytes() for request in bulk}) == len(bulk) > 500


def test_the_halves_of_shift_share_nothing_and_have_no_type():
    requests = WORKLOADS["shift"](200).requests
    starts = [request.tokens()[:16].tobytes() for request in requests]
    assert set(starts[:100]).isdisjoint(starts[100:])
    assert {request.type for request in requests} == {None}

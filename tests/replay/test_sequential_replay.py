import json

import numpy as np
import pytest

import kvcore
from kvcore.errors import StateError
from kvcore.replay import WORKLOADS, Request, replay


def request(tokens, **scope):
    return Request(0.0, len(tokens), 1, np.array(tokens, dtype=np.int32), **scope)


def run(requests, blocks, block_size=4, **sizes):
    tiers = [kvcore.Tier(name, size, persistent=name == "disk") for name, size in sizes.items()]
    return replay(requests, kvcore.BlockManager(blocks, block_size, tiers=tiers))


def test_hits_are_whole_blocks_and_leave_a_token_to_compute():
    result = run([request(range(8)), request(range(8)), request(range(11))], blocks=10)
    assert (result.requests, result.prompt_tokens, result.hit_tokens) == (3, 27, 4 + 8)
    assert result.hit_rate == 12 / 27
    assert result.evicted_blocks == 0
    assert 0 < result.median_us <= result.p99_us


def test_a_full_pool_evicts_only_what_is_missing():
    # The second prompt takes the first one's last block; the third takes the second's two.
    result = run([request(range(12)), request(range(100, 108)), request(range(16))], blocks=4)
    assert (result.hit_tokens, result.evicted_blocks) == (8, 3)


def test_scopes_do_not_share():
    scopes = [{}, {"salt": "a"}, {"adapter": "a"}, {"salt": 1}, {"salt": "1"}, {"salt": -(2**63)}]
    requests = [request(range(5), **scope) for scope in scopes]
    assert run(requests, blocks=20).hit_tokens == 0
    assert run(requests * 2, blocks=20).hit_tokens == 4 * len(scopes)


def test_requests_too_big_are_counted_and_never_expanded():
    absurd = Request(0.0, 10**18, 1, np.zeros(1, np.int32), span=10**18)
    result = run([request(range(8)), request(range(9)), absurd], blocks=2)
    assert (result.requests, result.too_big, result.prompt_tokens) == (3, 2, 8)


def test_nothing_served_has_no_times():
    result = run([request(range(9))], blocks=1)
    assert (result.hit_rate, result.mean_us, result.p99_us) == (0, None, None)


def test_a_pool_that_others_hold_is_an_error():
    manager = kvcore.BlockManager(num_blocks=2, block_size=4)
    holder = manager.admit(list(range(100, 108)))
    assert manager.reserve(holder, 8) == 0
    with pytest.raises(StateError, match="release them"):
        replay([request(range(8))], manager)


@pytest.mark.parametrize(("block_size", "hit_tokens"), [(1, 512), (16, 512), (100, 500)])
def test_ids_hit_exactly_at_any_block_size(read, block_size, hit_tokens):
    rows = [
        {"timestamp": 0, "input_length": 1000, "output_length": 1, "hash_ids": ids}
        for ids in ([0, 1], [0, 2], [2**32, 1])
    ]
    assert run(read(json.dumps(rows)).requests, 4000, block_size).hit_tokens == hit_tokens


def test_a_hit_is_counted_in_the_tier_that_had_it():
    # The second prompt takes the last two of the first one's four blocks.
    result = run([request(range(16)), request(range(100, 112)), request(range(17))], 5, host=9)
    assert (result.hit_tokens, result.hit_tokens_by_tier) == (16, {"device": 8, "host": 8})


@pytest.mark.parametrize("tiers", [{"host": 9500}, {"host": 1000, "disk": 9500}])
def test_tiers_hit_nearly_what_one_pool_of_their_size_does(tiers):
    requests = WORKLOADS["chat"](300).requests
    small, large = (run(requests, blocks, 16).hit_tokens for blocks in (500, 10_000))
    result = run(requests, 500, 16, **tiers)
    assert small < 0.5 * large < 0.97 * large <= result.hit_tokens < 1.03 * large
    assert result.hit_tokens == sum(result.hit_tokens_by_tier.values())
    assert all(result.hit_tokens_by_tier.values())


@pytest.mark.parametrize(
    ("blocks", "vllm_hit_tokens"),
    [(50_000, 7_273_008), (200_000, 21_573_472), (1_000_000, 49_052_608)],
)
def test_mooncake_hits_at_least_what_vllm_does(mooncake, blocks, vllm_hit_tokens):
    result = run(mooncake.requests, blocks, block_size=16)
    assert (result.requests, result.too_big, result.prompt_tokens) == (12_031, 0, 144_793_823)
    # Both evict the least recently used, so far more hits would be false ones.
    assert vllm_hit_tokens <= result.hit_tokens < 1.01 * vllm_hit_tokens


def test_mooncake_with_a_host_tier_hits_nearly_what_one_pool_does(mooncake):
    one_pool = 49_052_624  # of 1,000,000 blocks
    result = run(mooncake.requests, 50_000, block_size=16, host=950_000)
    assert 0.97 * one_pool <= result.hit_tokens <= one_pool

"""Several managers behind a router."""

import numpy as np
import pytest

import kvcore
from kvcore.replay import WORKLOADS, Request, replay, replay_fleet
from kvcore.replay.fleet import ROUTINGS


def fleet(workers, blocks, events=2**30, **options):
    return [kvcore.BlockManager(blocks, 16, events=events, **options) for _ in range(workers)]


def request(token, length):
    return Request(0, length, 1, np.array([token], np.int32), span=length)


@pytest.fixture(scope="module")
def chat():
    return WORKLOADS["chat"]().requests[:1000]


@pytest.mark.parametrize("routing", ROUTINGS)
def test_one_worker_is_one_pool(chat, routing):
    tiers = [kvcore.Tier("host", 500)]
    alone = replay(chat, *fleet(1, 200, tiers=tiers))
    result = replay_fleet(chat, fleet(1, 200, tiers=tiers), routing)
    for name in ("requests", "too_big", "hit_tokens_by_tier", "hit_rate", "evicted_blocks"):
        assert getattr(result, name) == getattr(alone, name)
    assert alone.too_big > 0
    assert result.max_load_ratio == 1


@pytest.mark.parametrize(
    ("routing", "computed"),
    [("round-robin", [132, 164]), ("least-loaded", [100, 196]), ("cache-aware", [104, 96])],
)
def test_each_routing_deals_as_it_says(routing, computed):
    requests = [request(1, 100), request(2, 64), request(3, 32), request(1, 100)]
    requests.insert(3, request(4, 10**12))
    result = replay_fleet(requests, fleet(2, 50), routing)
    assert (result.computed_tokens_by_worker, result.too_big) == (computed, 1)
    assert result.max_load_ratio == pytest.approx(max(computed) / np.mean(computed))


def test_an_overflowing_queue_changes_no_choice(chat):
    small = fleet(3, 500, events=60)
    assert replay_fleet(chat, small) == replay_fleet(chat, fleet(3, 500))
    assert small[0].stats().event_overflows > 0


def test_cache_aware_routing_comes_near_one_pool(chat):
    aware, blind = (replay_fleet(chat, fleet(4, 2000), routing) for routing in ROUTINGS[:2])
    assert aware.hit_tokens > 1.2 * blind.hit_tokens
    assert aware.hit_tokens > 0.9 * replay(chat, *fleet(1, 8000)).hit_tokens
    assert aware.max_load_ratio <= 1.15


def test_eight_workers_on_mooncake(mooncake, replay_with):
    aware, blind = (replay_fleet(mooncake.requests, fleet(8, 25_000), r) for r in ROUTINGS[:2])
    assert aware.hit_tokens >= 2.3 * blind.hit_tokens
    assert aware.hit_tokens >= 0.95 * replay_with("lru", mooncake.requests, 200_000).hit_tokens
    assert aware.max_load_ratio <= 1.15


@pytest.mark.parametrize(
    ("managers", "options", "message"),
    [
        ([], {}, "one or more"),
        (fleet(1, 8) * 2, {}, "separate"),
        (fleet(1, 8) + fleet(1, 9), {}, "the same pool"),
        (fleet(2, 8, events=0), {}, "events=BLOCKS"),
        (fleet(2, 8), {"routing": "random"}, "must be one of"),
        (fleet(2, 8), {"routing": "round-robin", "load_weight": 1}, "for cache-aware"),
    ],
)
def test_a_fleet_that_cannot_be_replayed_is_refused(managers, options, message):
    with pytest.raises(kvcore.Error, match=message):
        replay_fleet([], managers, **options)

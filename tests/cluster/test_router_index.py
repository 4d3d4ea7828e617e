"""The router's index, case by case. test_router_machine.py has it under random use."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kvcore
from kvcore import CacheEvent
from kvcore.cluster import IndexStats, RouterIndex

STORED = CacheEvent("stored", hashes=[11, 12, 13], tokens=range(12))


def serve(manager, tokens, **scope):
    seq, step = manager.admit(tokens, **scope), manager.step()
    assert step.add(seq, seq.pending) == 0
    while transfers := manager.transfers():
        for transfer in transfers:
            transfer.finish()
    step.commit()
    manager.release(seq)


@pytest.fixture
def index():
    index = RouterIndex(4)
    index.apply("a", [STORED])
    yield index
    index.check()


def test_one_of_two_copies_goes_and_the_other_still_counts(index):
    index.apply("a", [replace(STORED, tier="host"), CacheEvent("removed", "device", [12, 13])])
    assert index.overlaps(range(14)) == {"a": {"device": 1, "host": 2}}


def test_twins_in_a_manager_leave_what_it_holds():
    manager, index = kvcore.BlockManager(8, 4, events=100), RouterIndex(4)
    twins, step = [manager.admit(range(9)) for _ in range(2)], manager.step()
    step.add(twins, 9)
    step.commit()
    manager.release(twins[0])
    serve(manager, [7] * 20)
    index.apply("a", manager.events())
    assert index.overlaps(range(9)) == {"a": {"device": 2}}


def test_an_event_that_arrives_twice_counts_once(index):
    removed = CacheEvent("removed", hashes=[13])
    assert index.apply("a", [STORED, removed, removed]) == 0
    assert index.overlaps(range(12)) == {"a": {"device": 2}}


def test_another_tenant_is_credited_with_nothing_in_any_tier():
    tiers = [kvcore.Tier("host", 8)]
    manager, index = kvcore.BlockManager(8, 4, tiers=tiers, events=100), RouterIndex(4)
    serve(manager, range(32), salt="1")
    serve(manager, [7] * 16, store=False)
    index.apply("a", manager.events())
    assert index.overlaps(range(32), salt="1") == {"a": {"device": 4, "host": 4}}
    for scope in ({}, {"salt": "B"}, {"salt": 1}, {"salt": b"1"}, {"adapter": "1"}):
        assert index.overlaps(range(32), **scope) == {}


def test_blocks_behind_a_hole_count_again_once_it_is_filled(index):
    index.apply("a", [CacheEvent("removed", hashes=[12])])
    assert index.overlaps(range(12)) == {"a": {"device": 1}}
    index.apply("a", [CacheEvent("stored", "disk", [12], parent=11, tokens=range(4, 8))])
    assert index.overlaps(range(12)) == {"a": {"device": 2, "disk": 1}}


def test_workers_need_not_agree_on_hashes(index):
    index.apply(("b", 0), [replace(STORED, hashes=[13, 2**64 - 1, 11])])
    index.apply(("b", 0), [CacheEvent("removed", hashes=[11])])
    assert index.overlaps(range(12)) == {"a": {"device": 3}, ("b", 0): {"device": 2}}
    assert index.stats() == IndexStats(2, 5, 3, 1)


def test_a_gap_in_the_events_is_reported(index):
    orphan = CacheEvent("stored", hashes=[15], parent=14, tokens=range(4))
    assert index.apply("a", [orphan, CacheEvent("overflow")]) == 2
    assert index.apply("b", [replace(orphan, parent=13)]) == 1
    assert index.stats().blocks == 3


def test_an_unlisted_tier_ranks_last(index):
    index.apply("b", [replace(STORED, tier="tape"), CacheEvent("stored", "disk", [11])])
    assert list(index.overlaps(range(12))["b"].items()) == [("disk", 1), ("tape", 2)]


@pytest.mark.parametrize("size", [1, 3, 4, 16, 19])
def test_every_token_of_a_long_prompt_counts(size):
    tokens, index = np.zeros(60 * size, np.int32), RouterIndex(size)
    index.apply(0, [CacheEvent("stored", hashes=np.arange(1, 61), tokens=tokens)])
    for at in range(size, len(tokens)):
        tokens[at] = 1 << at % 31
        assert index.overlaps(tokens) == {0: {"device": at // size}}
        tokens[at] = 0


def test_what_no_worker_has_is_freed():
    rng, index = np.random.default_rng(0), RouterIndex(2)
    managers = [kvcore.BlockManager(600, 2, events=10_000) for _ in range(3)]
    for turn in range(900):
        manager = managers[turn % 3]
        serve(manager, rng.integers(2, size=8).repeat(rng.integers(1, 60)))
        assert index.apply(turn % 3, manager.events()) == 0
        cached = sum(manager.stats().cached for manager in managers)
        assert index.stats().distinct_blocks <= index.stats().blocks == cached
    index.check()
    serve(managers[0], [7] * 1200, store=False)
    index.apply(0, managers[0].events())
    index.apply(1, [CacheEvent("cleared")])
    index.remove_worker(2)
    index.remove_worker("never seen")
    assert index.stats() == IndexStats(0, 0, 0, 0)


def test_threads_feed_and_ask_at_once(index):
    def churn(worker):
        for _ in range(500):
            index.apply(worker, [STORED])
            found = index.overlaps(range(12))
            assert found[worker] == found["a"] == {"device": 3}
            index.remove_worker(worker)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert index.stats() == IndexStats(1, 3, 3, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "moved"}, "kind is 'moved'"),
        ({"tier": 0}, "tier must be a name"),
        ({"tokens": range(24)}, r"events\[1\]: it has 24 tokens for 3 hashes.*block_size is 4"),
        ({"tokens": [*range(11), -1]}, r"tokens\[11\] is -1"),
        ({"hashes": [1, 0, 2]}, "is 0"),
        ({"hashes": [1, 2, 2**64]}, r"from 0 to 2\*\*64 - 1"),
        ({"hashes": np.ones(3)}, "hash must be an integer"),
        ({"hashes": np.ones((3, 1), np.uint64)}, "a flat list"),
        ({"hashes": b"abc"}, "a flat list"),
        ({"parent": None}, "parent must be an integer"),
        ({"salt": 1.5}, "salt must be"),
        ({"media": [(2, 2, "x")]}, "must not be empty"),
    ],
)
def test_a_malformed_event_is_refused_with_its_whole_batch(index, change, message):
    with pytest.raises(kvcore.Error, match=message):
        index.apply("a", [CacheEvent("cleared"), replace(STORED, **change)])
    assert index.overlaps(range(12)) == {"a": {"device": 3}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: RouterIndex(0), "block_size is 0"),
        (lambda index: RouterIndex(tiers="device"), "a list of names"),
        (lambda index: index.apply([], [STORED]), "must be hashable"),
        (lambda index: index.apply("a", STORED), "a list of kvcore.CacheEvent"),
        (lambda index: index.apply("a", [{"kind": "cleared"}]), "each event must be"),
        (lambda index: index.apply("a", [replace(STORED, tier=str(n)) for n in range(65)]), "64"),
        (lambda index: index.overlaps([1, -2]), r"tokens\[1\] is -2"),
        (lambda index: index.overlaps("text"), "tokens must be"),
    ],
)
def test_bad_arguments_are_refused(index, call, message):
    with pytest.raises(kvcore.Error, match=message):
        call(index)
    assert index.apply("b", [replace(STORED, tier="new")]) == 0
    assert index.overlaps(range(12)) == {"a": {"device": 3}, "b": {"new": 3}}

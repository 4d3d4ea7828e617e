"""The manager's events, case by case. mirror.py follows them under random use."""

import pickle

import numpy as np
import pytest

import kvcore


def serve(manager, tokens, **options):
    seq, step = manager.admit(tokens, **options), manager.step()
    step.add(seq, seq.pending)
    for transfer in manager.transfers():
        transfer.finish()
    step.commit()
    return seq


def summary(events):
    return [(event.kind, event.tier, event.start, len(event.hashes)) for event in events]


def test_a_second_copy_makes_no_event_and_neither_does_its_going():
    manager = kvcore.BlockManager(8, 4, events=100)
    twins, step = [manager.admit(range(9)) for _ in range(2)], manager.step()
    step.add(twins, 9)
    assert manager.events() == []
    step.commit()
    manager.release(twins[0])
    (event,) = manager.events()
    assert (event.kind, event.parent, event.tokens.tolist()) == ("stored", 0, list(range(8)))


def test_events_are_a_list_of_what_their_class_would_make():
    manager = kvcore.BlockManager(8, 4, events=100)
    serve(manager, range(9), salt="s", adapter=3, media=[(1, 3, b"d")])
    events = manager.events()
    (event,) = events
    assert (type(events), type(event)) == (list, kvcore.CacheEvent)
    tokens, media = np.arange(8, dtype=np.int32), ((1, 3, b"d"),)
    made = kvcore.CacheEvent(
        "stored", hashes=event.hashes, tokens=tokens, salt="s", adapter=3, media=media
    )
    assert repr(events) == repr(pickle.loads(pickle.dumps(events))) == repr([made])


def test_an_events_arrays_are_its_own_and_outlive_the_batch_and_the_manager():
    manager = kvcore.BlockManager(4, 4, tiers=[kvcore.Tier("host", 8)], events=100)
    manager.release(serve(manager, range(16)))
    hashes = manager.events()[0].hashes.tolist()
    serve(manager, [7] * 7, store=False)
    stored, removed = manager.events()
    stored.hashes[:] = 1
    serve(manager, [9] * 7)
    del manager
    assert (stored.tokens.tolist(), removed.hashes.tolist()) == ([*range(8, 16)], hashes[2:])


def test_a_run_in_the_middle_of_a_chain_names_its_parent():
    manager = kvcore.BlockManager(8, 4, events=100)
    serve(manager, range(13))
    serve(manager, [*range(8), 9, 9, 9, 9])
    first, second = manager.events()
    assert (second.start, second.parent) == (2, first.hashes[1])


def test_a_move_is_a_store_and_then_a_removal_of_the_same_hashes():
    manager = kvcore.BlockManager(4, 4, tiers=[kvcore.Tier("host", 8)], events=100)
    manager.release(serve(manager, range(16)))
    (stored,) = manager.events()
    serve(manager, [7] * 7, store=False)
    events = manager.events()
    assert summary(events) == [("stored", "host", 2, 2), ("removed", "device", 0, 2)]
    assert events[0].hashes.tolist() == events[1].hashes.tolist() == stored.hashes[2:].tolist()


@pytest.mark.parametrize("label", ["1", b"1", 1, -5, "", "é"])
def test_every_event_carries_the_scope_and_the_hashes_depend_on_it(label):
    manager = kvcore.BlockManager(32, 4, events=100)
    serve(manager, range(12))
    (plain,) = manager.events()
    serve(manager, range(12), salt=label, adapter="a", media=[(5, 10, b"x")])
    head, tail = manager.events()
    assert [(e.salt, e.adapter, e.media) for e in (head, tail)] == [
        (label, "a", ()),
        (label, "a", ((5, 10, b"x"),)),
    ]
    assert not {*plain.hashes} & {*head.hashes, *tail.hashes}


def test_a_full_queue_says_so_until_a_snapshot_is_taken():
    manager = kvcore.BlockManager(16, 4, events=3)
    serve(manager, range(8))
    serve(manager, [9] * 8)
    assert [event.kind for event in manager.events() + manager.events()] == ["overflow"] * 2
    assert summary(manager.snapshot()) == [
        ("cleared", "device", 0, 0),
        *[("stored", "device", 0, 2)] * 2,
    ]
    assert (manager.events(), manager.stats().event_overflows) == ([], 1)


def test_blocks_from_before_a_reset_do_not_take_their_successors_with_them():
    manager = kvcore.BlockManager(16, 4, events=100)
    old = serve(manager, range(8))
    manager.reset()
    serve(manager, range(8))
    manager.release(old)
    assert [event.kind for event in manager.events()] == ["cleared", "stored"]


def test_a_prefix_from_another_process_evicts_only_if_asked_and_spares_its_own_head():
    manager = kvcore.BlockManager(4, 4, tiers=[kvcore.Tier("store", 4)])
    _, marks = manager.prefix(range(16), salt="a")
    manager.restore("store", range(8), marks, 0)
    manager.restore("store", [9] * 8, {}, 0)
    assert manager.restore("store", range(16), marks, 0)[0].tolist() == [-1] * 4
    assert manager.restore("store", range(16), marks, 0, evict=True)[0].tolist() == [-1, -1, 2, 3]
    assert manager.lookup(range(17), salt="a").by_tier["store"] == 16
    manager.clear("store")
    assert manager.stats().runs == 0


def test_events_that_cannot_be_had_are_refused():
    with pytest.raises(kvcore.StateError, match="events=BLOCKS"):
        kvcore.BlockManager(8).events()
    with pytest.raises(kvcore.ArgumentError, match="full group"):
        kvcore.BlockManager(8, groups=[kvcore.Group("window", window=4)], events=10)


@pytest.mark.parametrize("size", [3, 16])
def test_a_blocks_hash_does_not_depend_on_how_many_blocks_its_event_has(size):
    def hashes(blocks_in_a_step):
        manager = kvcore.BlockManager(100, size, events=1000)
        step, seq = manager.step(), manager.admit(range(100 * size), salt="a")
        while seq.pending:
            step.add(seq, min(seq.pending, blocks_in_a_step * size))
            step.commit()
        events = manager.events()
        assert [event.parent for event in events] == [0, *[e.hashes[-1] for e in events[:-1]]]
        return [block for event in events for block in event.hashes.tolist()]

    assert hashes(1) == hashes(37) == hashes(100)

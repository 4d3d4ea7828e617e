"""Eviction inside a live sequence. Blocks have 4 tokens, and the pool 8 of them."""

import ctypes

import numpy as np
import pytest
from byte_engine import Engine, ids

import kvcore


def read(engine, seq):
    """The last token of the prefix that each computed slot is the KV of."""
    slots = (seq.block_table[:, None] * 4 + np.arange(4)).ravel()[: seq.computed]
    return [engine.memory[slot][-1][-1] for slot in slots]


def prune(engine, seq, *arguments, **options):
    pruned = engine.manager.prune(seq, *arguments, **options)
    engine.memory |= {target: engine.memory[source] for source, target in pruned.copies}
    engine.manager.check()
    return pruned


def test_survivors_are_compacted_and_keep_their_positions():
    engine = Engine()
    seq = engine.running(ids(14), sampled=50)
    pruned = prune(engine, seq, [0, 1, 6, 9, 12])
    assert (pruned.missing, pruned.positions.tolist()) == (0, [0, 1, 6, 9, 12])
    assert read(engine, seq) == [0, 1, 6, 9, 12]
    assert (len(seq), seq.computed, seq.pruned, len(seq.block_table)) == (6, 5, 9, 2)
    step = engine.manager.step()
    step.add(seq, 3)
    tables = step.tables()
    assert (tables.input_ids.tolist(), tables.seq_lens.tolist()) == ([50, -1, -1], [8])
    assert tables.positions.tolist() == [14, 15, 16]


def test_renumbered_survivors_count_from_zero():
    engine = Engine()
    seq = engine.running(ids(14), sampled=50)
    assert prune(engine, seq, [0, 12, 13], renumber=True).positions.tolist() == [0, 1, 2]
    assert seq.positions.tolist() == [0, 1, 2, 3]


def test_renumbering_closes_earlier_gaps_even_if_nothing_more_goes():
    engine = Engine()
    seq = engine.running(ids(14), sampled=50)
    prune(engine, seq, [0, 12, 13])
    prune(engine, seq, range(3), renumber=True)
    assert (seq.positions.tolist(), read(engine, seq)) == ([0, 1, 2, 3], [0, 12, 13])


def test_whole_private_blocks_move_without_a_copy():
    engine = Engine()
    seq = engine.admit(ids(18), store=False)
    engine.compute(seq)
    table = seq.block_table
    assert len(prune(engine, seq, blocks=[0, 3, 4]).copies) == 0
    assert seq.block_table.tolist() == table[[0, 3, 4]].tolist()
    assert engine.manager.available == 5


def test_a_fork_and_the_cache_keep_their_blocks_unchanged():
    engine = Engine()
    seq = engine.running(ids(14), sampled=50)
    child = engine.fork(seq)
    prune(engine, seq, [0, 1, 2, 3, 4, 7, 13])
    assert read(engine, seq) == [0, 1, 2, 3, 4, 7, 13]
    engine.verify(child)
    assert engine.admit(ids(14)).computed == 12


def test_pruned_kv_is_never_offered_as_a_prefix_and_gets_no_hit_beyond_the_gap():
    engine = Engine(16, tiers=[kvcore.Tier("host", 32)])
    survivors = [*ids(5), *ids(7, 7), 50]
    seq = engine.running(ids(14), sampled=50)
    prune(engine, seq, survivors[:-1])
    step = engine.manager.step()
    step.add(seq, 1)
    step.commit()
    assert engine.manager.lookup(survivors).by_tier == {"device": 4, "host": 0}
    engine.serve(survivors)
    engine.manager.reclaim(16, [seq])
    engine.manager.load(seq)
    assert seq.computed == 4
    step.add(seq, seq.pending)
    assert step.tables().positions.tolist() == [4, *ids(7, 7), 14]


def test_a_sequence_that_fills_the_pool_can_be_pruned():
    engine = Engine()
    seq = engine.running(ids(32))
    prune(engine, seq, range(1, 32))
    assert read(engine, seq) == ids(31, 1)


def test_pruning_shared_blocks_needs_room_and_says_so():
    engine = Engine()
    seq = engine.running(ids(24))
    child = engine.fork(seq)
    assert prune(engine, seq, range(1, 24)).missing == 4
    assert seq.computed == 24
    assert prune(engine, seq, range(17, 24)).missing == 0
    engine.verify(child)


def test_a_trimmed_sequence_keeps_its_gaps_when_it_is_pruned_again():
    engine = Engine()
    seq = engine.running(ids(14), sampled=50)
    prune(engine, seq, [0, 2, 4, 6, 8, 10])
    engine.manager.reclaim(1, [seq])
    prune(engine, seq, [0, 3])
    assert seq.positions.tolist() == [0, 6, 8, 10, 14]


def test_victims_that_share_a_block_at_different_positions_both_let_go_of_it():
    engine = Engine()
    seq = engine.admit(ids(16), store=False)
    engine.compute(seq)
    child = engine.fork(seq)
    prune(engine, child, blocks=[0, 2, 3])
    assert engine.manager.reclaim(1, [child, seq]) == 1
    assert (seq.computed, child.computed, engine.manager.available) == (12, 8, 5)


def test_after_a_truncation_the_next_token_follows_the_last_survivor():
    engine = Engine()
    seq = engine.running(ids(14), sampled=50)
    prune(engine, seq, [0, 5, 9, 13])
    child = engine.fork(seq)
    seq.truncate(2)
    seq.append([60])
    assert seq.positions.tolist() == [0, 5, 6]
    assert child.positions.tolist() == [0, 5, 9, 13, 14]


class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in [*"abcd", "mapped", *"ef", "in_use", *"gh"]]


def heap_bytes():
    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc")
    libc.mallinfo2.restype = Heap
    heap = libc.mallinfo2()
    return heap.in_use + heap.mapped


def test_a_million_tokens_with_sinks_and_a_window_take_constant_memory():
    manager = kvcore.BlockManager(18, 16)
    seq, step, sampled = manager.admit(ids(20)), manager.step(), np.zeros(1, np.int32)
    keep, heap = np.r_[:4, 20:272].astype(np.int32), []
    step.add(seq, 19)
    step.commit()
    for count in range(1_000_000):
        assert step.add(seq, 1) == 0
        step.commit(sampled)
        if seq.computed == 272:
            assert len(manager.prune(seq, keep).copies) <= 12 or seq.pruned == 16
        if count % 100_000 == 10_000:
            heap.append(heap_bytes())
    assert len(seq) + seq.pruned == 1_000_020
    assert seq.positions[[0, 3, -1]].tolist() == [0, 3, 1_000_019]
    assert max(heap) - heap[0] < 100_000  # the token ids alone would be 4 MB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": [3, 3]}, r"keep\[1\] is 3, but the indices must rise"),
        ({"keep": [-1]}, "must rise"),
        ({"keep": [10]}, "within the 10 computed tokens"),
        ({"keep": np.ones(10, bool)}, "must hold integers"),
        ({"keep": []}, "at least 1 token"),
        ({"blocks": [3]}, "blocks has 3"),
        ({"keep": [0], "blocks": [0]}, "either keep"),
        ({}, "either keep"),
    ],
)
def test_an_impossible_choice_is_refused_and_changes_nothing(options, message):
    engine = Engine()
    seq = engine.running(ids(10))
    with pytest.raises(kvcore.Error, match=message):
        engine.manager.prune(seq, **options)
    assert len(seq) == 10
    engine.verify(seq)


def test_a_sequence_in_an_open_step_cannot_be_pruned():
    engine = Engine()
    seq, step = engine.running(ids(10), sampled=7), engine.manager.step()
    step.add(seq, 1)
    with pytest.raises(kvcore.StateError, match="open step"):
        engine.manager.prune(seq, [0])


@pytest.mark.parametrize("is_pruned_before", [False, True])
def test_renumbering_rotates_no_block_that_a_fork_reads(is_pruned_before):
    manager = kvcore.BlockManager(16, 4)
    seq, step = manager.admit(range(16), store=False), manager.step()
    step.add(seq, 16)
    step.commit([0])
    keep = [*range(4), *range(8, 16)]
    if is_pruned_before:
        manager.prune(seq, keep)
        keep = range(12)
    fork = manager.fork(seq)
    assert len(manager.prune(seq, keep, renumber=True).copies) == 8
    assert set(seq.block_table) & set(fork.block_table) == {seq.block_table[0]}


@pytest.mark.parametrize("store", [True, False])
def test_a_victim_that_shares_the_pruned_blocks_makes_room_for_their_copies(store):
    manager = kvcore.BlockManager(4, 4)
    seq, step = manager.admit(range(16), store=store), manager.step()
    step.add(seq, 16)
    step.commit()
    fork, keep = manager.fork(seq), [*range(4), *range(9, 16)]
    assert manager.prune(seq, keep).missing == 2
    assert manager.prune(seq, keep, victims=[fork]).missing == 0
    assert (seq.computed, fork.computed) == (11, 8)
    manager.check()

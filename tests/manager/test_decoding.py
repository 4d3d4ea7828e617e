"""Steps in which every row has one slot, for which the manager has shorter ways."""

import random
from dataclasses import asdict

import numpy as np
import pytest

import kvcore
from kvcore import Group

FULL, WINDOW, STATE = Group(), Group("window", window=13), Group("recurrent")
MODELS = {
    "full": [FULL],
    "window": [FULL, WINDOW],
    "window first": [WINDOW, FULL],
    "two windows": [FULL, WINDOW, WINDOW],
    "sinks": [FULL, Group("window", window=13, sinks=2)],
    "chunked": [FULL, Group("chunked", chunk=12)],
    "only chunked": [Group("chunked", chunk=12)],
    "state": [FULL, STATE],
    "only a state": [STATE],
    "all": [FULL, WINDOW, STATE, STATE],
}


def start(manager, prompt):
    seq, step = manager.admit(prompt), manager.step()
    step.add(seq, seq.pending)
    step.commit([7])
    return seq


def decode(step, seqs, steps):
    for _ in range(steps):
        assert step.add(seqs, 1) == 0
        step.commit([len(seq) for seq in seqs])


def buffers(slot_type):
    shapes = dict.fromkeys(["input_ids", "query_start_loc", "seq_lens", "cu_seqlens_k"], 9)
    out = {name: np.full(shape, 99, np.int32) for name, shape in shapes.items()}
    return out | {
        "block_table": np.full((9, 40), 99, np.int32),
        "positions": np.full(9, 99, np.int64),
        "slot_mapping": np.full(9, 99, slot_type),
        "samples": np.ones(9, bool),
    }


def lists(tables):
    return {name: np.asarray(value).tolist() for name, value in asdict(tables).items()}


@pytest.mark.parametrize("model", MODELS)
def test_their_tables_are_those_of_any_step(model):
    """Slots of int32 take the general way."""
    rng, groups = random.Random(0), MODELS[model]
    manager = kvcore.BlockManager(4000, 4, groups=groups)
    step, patched, seqs = manager.step(), [buffers(np.int64) for _ in groups], []
    for number in range(100):
        if len(seqs) < 2 or (len(seqs) < 8 and rng.random() < 0.15):
            seq = start(manager, [number] * rng.randrange(1, 30))
            seqs.insert(rng.randint(0, len(seqs)), seq)
        step.add(seqs, 1)
        gone = rng.choice(seqs) if rng.random() < 0.12 else None
        if gone is not None:
            manager.release(gone)
        for group, out in enumerate(patched):
            expected = lists(step.tables(buffers(np.int32), group=group, pad_block=-1))
            assert lists(step.tables(out, group=group, pad_block=-1, patch=True)) == expected
            expected = lists(step.tables({"slot_mapping": np.empty(len(seqs), "i4")}, group=group))
            assert lists(step.tables(group=group)) == expected
            assert lists(step.tables(group=group, patch=True)) == expected
        gained = step.commit([rng.randrange(100) for _ in seqs])
        assert gained.tolist() == [int(seq is not gone) for seq in seqs]
        seqs = [seq for seq in seqs if seq is not gone]
    manager.check()


@pytest.mark.parametrize("model", ["full", "all"])
def test_a_refused_batch_leaves_its_decoding_sequences_as_they_were(model):
    manager = kvcore.BlockManager(60, 8, groups=MODELS[model])
    step, seq, long = manager.step(), start(manager, [1, 2]), manager.admit(range(60))
    others = []
    while manager.available > 7:
        others.append(start(manager, [manager.available]))
    with pytest.raises(kvcore.StateError, match="sequence 1 of this call would have two"):
        step.add([seq, seq], 1)
    assert step.add([seq, long], [1, 60]) > 0
    assert (len(step), seq.scheduled, seq.pending) == (0, 0, 1)
    manager.check()
    decode(step, [seq], 1)
    assert seq.computed == 3


def test_the_next_step_starts_from_the_state_that_an_open_row_writes_in_place():
    manager = kvcore.BlockManager(20, 8, groups=MODELS["state"])
    first, second, seq = manager.step(), manager.step(), start(manager, [1, 2])
    (state,) = seq.block_tables[1].tolist()
    first.add(seq, 1)
    second.add(seq, 1)
    assert first.tables(group=1).slot_mapping.tolist() == [state]
    assert second.tables(group=1).block_table.tolist() == [[state]]
    assert second.tables(group=1).slot_mapping.tolist() != [state]
    manager.release(seq)
    assert manager.available == 20 - 1 - 2
    first.abort()
    second.abort()
    assert manager.available == 20
    manager.check()


@pytest.mark.parametrize("options", [{}, {"eviction": "adaptive", "events": 1000}])
@pytest.mark.parametrize("model", ["window", "window first", "two windows", "sinks"])
def test_an_answer_with_a_window_makes_few_runs_and_can_be_hit_at_every_block(model, options):
    manager = kvcore.BlockManager(1000, 4, groups=MODELS[model], **options)
    seq = start(manager, range(1000, 1050))
    decode(manager.step(), [seq], 400)
    manager.check()
    assert manager.stats().runs < 15  # for 112 blocks
    for length in range(52, 450, 4):
        assert manager.lookup([*seq.tokens[:length], 0]).tokens == length


def test_a_sliding_window_does_not_bring_dropped_blocks_back():
    """What is dropped follows a run that stays, and that no other prompt goes on from."""
    manager = kvcore.BlockManager(1000, 4, groups=MODELS["window"])
    step, seq = manager.step(), start(manager, range(1000, 1040))
    decode(step, [seq], 20)
    twin = manager.fork(seq)
    twin.append([5000])
    step.add(twin, 2)
    step.commit([7])
    decode(step, [seq], 12)
    decode(step, [twin], 40)
    dropped = list(seq.tokens)
    manager.drop(dropped)
    manager.drop(twin.tokens)
    manager.release(twin)
    assert manager.lookup(dropped).tokens == 60
    decode(step, [seq], 30)
    assert manager.lookup(dropped).tokens == 60
    manager.check()


def test_an_array_that_the_caller_has_altered_is_not_given_out_again():
    manager = kvcore.BlockManager(8, 8)
    step = manager.step()
    step.add([start(manager, [1]), start(manager, [2, 3])], 1)
    tables = step.tables()
    expected = lists(tables)
    tables.seq_lens.flags.writeable = False
    tables.positions.flags.aligned = False
    again = step.tables()
    assert lists(again) == expected
    assert again.seq_lens.flags.writeable
    assert again.positions.flags.aligned

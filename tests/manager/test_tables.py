import gc
import pickle
import random
from dataclasses import asdict

import numpy as np
import pytest

import kvcore


@pytest.fixture
def step():
    """A prefill chunk, a decode with a draft and a copy, and an empty row."""
    manager = kvcore.BlockManager(8, 4)
    step, seq = manager.step(), manager.admit([10, 11, 12, 13, 14])
    step.add(seq, 5)
    step.commit([15])
    step.add([manager.admit(range(20, 27)), manager.fork(seq), seq], [3, 2, 0])
    return step


SLOTS = {
    "input_ids": [20, 21, 22, 15, -1],
    "positions": [0, 1, 2, 5, 6],
    "slot_mapping": [8, 9, 10, 13, 14],
    "query_start_loc": [0, 3, 5, 5],
    "seq_lens": [3, 7, 5],
    "samples": [False, True, False],
    "copies": [[1, 3]],
    "moves": [],
    "cu_seqlens_k": [0, 3, 10, 15],
}


def as_lists(tables):
    values = asdict(tables)
    assert (values.pop("max_query_len"), values.pop("max_seq_len")) == (3, 7)
    return {name: array.tolist() for name, array in values.items()}


def test_the_dense_form(step):
    tables = pickle.loads(pickle.dumps(step.tables(pad_block=-1)))
    assert as_lists(tables) == SLOTS | {"block_table": [[2, -1], [0, 3], [0, 1]]}
    assert (tables.block_table.dtype, tables.seq_lens.dtype) == (np.int32, np.int32)
    assert (tables.slot_mapping.dtype, tables.samples.dtype) == (np.int64, np.bool_)


def test_the_flashinfer_form(step):
    tables = step.tables(form="flashinfer")
    paged = {"indptr": [0, 1, 3, 5], "indices": [2, 0, 3, 0, 1], "last_page_len": [3, 3, 1]}
    assert as_lists(tables) == SLOTS | paged
    assert {getattr(tables, name).dtype for name in paged} == {np.dtype(np.int32)}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("stride", [1, 2, -1])
def test_the_callers_buffers_are_filled_and_padded(step, dtype, stride):
    out = {name: np.full(7 * abs(stride), 99, dtype)[::stride] for name in SLOTS}
    out |= {"copies": np.full((2, 2), 99, dtype), "block_table": np.full((3, 4), 99, dtype).T}
    out["moves"] = np.full((1, 3), 99, dtype)
    tables = step.tables(out, pad_block=7, pad_token=5)
    assert all(getattr(tables, name) is buffer for name, buffer in out.items())
    assert as_lists(tables) == {
        "input_ids": [20, 21, 22, 15, -1, 5, 5],
        "positions": [0, 1, 2, 5, 6, 0, 0],
        "slot_mapping": [8, 9, 10, 13, 14, -1, -1],
        "query_start_loc": [0, 3, 5, 5, 5, 5, 5],
        "seq_lens": [3, 7, 5, 0, 0, 0, 0],
        "samples": [0, 1, 0, 0, 0, 0, 0],
        "copies": [[1, 3], [-1, -1]],
        "moves": [[-1, -1, -1]],
        "cu_seqlens_k": [0, 3, 10, 15, 15, 15, 15],
        "block_table": [[2, 7, 7], [0, 3, 7], [0, 1, 7], [7, 7, 7]],
    }


def test_padded_flashinfer_rows_are_empty_and_have_a_last_page_of_0(step):
    out = {name: np.full(6, 99, np.int32) for name in ("indptr", "indices", "last_page_len")}
    step.tables(out, form="flashinfer")
    assert [buffer.tolist() for buffer in out.values()] == [
        [0, 1, 3, 5, 5, 5],
        [2, 0, 3, 0, 1, 0],
        [3, 3, 1, 0, 0, 0],
    ]


def test_a_callers_block_table_is_rewritten_whole_every_time(step):
    out = {"block_table": np.zeros((3, 3), np.int32)}
    expected = step.tables(out).block_table.tolist()
    out["block_table"][:] = 99
    assert step.tables(out).block_table.tolist() == expected


@pytest.mark.parametrize(
    ("name", "buffer", "message"),
    [
        ("positions", np.zeros(4, np.int64), "needs 5 entries of positions but the buffer has 4"),
        ("block_table", np.zeros((2, 2), np.int32), "needs 3 rows of block_table"),
        ("block_table", np.zeros((3, 1), np.int32), "needs 2 columns of block_table"),
        ("block_table", np.zeros((0, 2), np.int32), "needs 3 rows of block_table"),
        ("block_table", np.zeros(9, np.int32), "has 1 dimensions but needs 2"),
        ("positions", np.zeros(9, np.float32), "int32 or int64, not float32"),
        ("positions", np.zeros(9, np.int16), "int32 or int64, not int16"),
        ("positions", np.zeros(9, np.uint32), "int32 or int64, not uint32"),
        ("positions", np.zeros(9, np.dtype(np.int32).newbyteorder()), "int32 or int64"),
        ("positions", np.broadcast_to(np.int32(0), 9), "read-only"),
        ("positions", [0] * 9, "a NumPy array or a CPU tensor"),
        ("indptr", np.zeros(9, np.int32), "the tables of form='dense' are"),
        ("slots", np.zeros(9, np.int32), "out has 'slots'"),
    ],
)
def test_a_bad_buffer_is_explained_before_any_is_written(step, name, buffer, message):
    good = np.full(9, 99, np.int32)
    with pytest.raises(kvcore.Error, match=message):
        step.tables({"input_ids": good, name: buffer})
    assert (good == 99).all()


def test_slots_beyond_int32_are_exact_or_refused():
    manager, size = kvcore.BlockManager(4096, 2**20), 2**20
    step = manager.step()
    step.add([manager.admit([1]) for _ in range(4096)], 1)
    assert step.tables().slot_mapping.tolist() == list(range(0, 2**32, size))
    with pytest.raises(kvcore.ArgumentError, match="needs a buffer of int64"):
        step.tables({"slot_mapping": np.zeros(4096, np.int32)})


def test_a_patched_block_table_cannot_be_edited(step):
    with pytest.raises(ValueError, match="read-only"):
        step.tables(patch=True).block_table[0, 0] = 5


def test_a_row_without_a_page_has_a_last_page_of_0():
    manager = kvcore.BlockManager(8, 4)
    step, seqs = manager.step(), [manager.admit([i] * 5) for i in range(2)]
    step.add(seqs, [0, 5])
    tables = step.tables(form="flashinfer")
    assert (tables.indptr.tolist(), tables.last_page_len.tolist()) == ([0, 0, 2], [0, 1])


@pytest.mark.parametrize("seed", range(8))
def test_every_way_to_get_a_block_table_gives_the_right_one_whatever_came_before(seed):
    """Two steps take turns, and share the caller's buffers."""
    rng, manager = random.Random(seed), kvcore.BlockManager(400, 2)
    steps, seqs = [manager.step(), manager.step()], [manager.admit([i] * 3) for i in range(6)]
    buffers = [np.full((6, 60), 77, dtype) for dtype in (np.int32, np.int64)]
    for _ in range(100):
        step, rows = rng.choice(steps), seqs if rng.random() < 0.7 else rng.sample(seqs, 3)
        step.add(rows, [seq.pending for seq in rows])
        out, patch = rng.choice([None, *buffers, buffers[0][:, :58]]), rng.random() < 0.7
        table = step.tables(None if out is None else {"block_table": out}, patch=patch).block_table
        right = np.zeros(table.shape, int)
        for row, seq in zip(right, rows, strict=False):
            row[: len(seq.block_table)] = seq.block_table
        assert (table == right).all()
        if not patch:
            assert out is not None or table.flags.c_contiguous
            table *= 2
        step.commit([1] * len(rows))


def test_steps_that_share_a_table_write_only_what_is_new_in_it():
    manager, out = kvcore.BlockManager(8, 4), {"block_table": np.zeros((2, 4), np.int32)}
    seq, first, second = manager.admit([1] * 4), manager.step(), manager.step()
    first.add(seq, 4)
    first.tables(out, patch=True)
    out["block_table"][:] = 9  # against the promise, to show what is written
    second.add(seq, 1)
    assert second.tables(out, patch=True).block_table.tolist() == [[9, 1, 9, 9], [9] * 4]
    assert first.tables(out, patch=True).block_table.tolist() == [[9, 0, 9, 9], [9] * 4]


def test_managers_and_groups_that_share_a_table_each_get_their_own_blocks():
    out, views = {"block_table": np.zeros((1, 4), np.int32)}, []
    for null_block in (False, True):
        groups = [kvcore.Group()] * 2
        manager = kvcore.BlockManager(16, 4, null_block=null_block, groups=groups)
        step, seq = manager.step(), manager.admit([1] * 16)
        step.add(seq, 16)
        views += [(step, group, ids.tolist()) for group, ids in enumerate(seq.block_tables)]
    for step, group, ids in [*views, *views[::2], *views[::-1]]:
        assert step.tables(out, group=group, patch=True).block_table.tolist() == [ids]


def test_a_context_beyond_int32_is_exact_or_refused():
    manager = kvcore.BlockManager(4096, 2**20)
    seqs, (step, *earlier) = (
        [manager.admit([1]) for _ in range(9)],
        [manager.step() for _ in range(10)],
    )
    for seq, each in zip(seqs, earlier, strict=True):
        each.add(seq, 2**28 - 1)  # slots that run ahead of the tokens take no memory
    step.add(seqs, 1)
    assert step.tables().cu_seqlens_k[-1] == 9 * 2**28
    with pytest.raises(kvcore.ArgumentError, match="needs a buffer of int64"):
        step.tables({"cu_seqlens_k": np.zeros(10, np.int32)})


def test_the_common_prefix_is_of_blocks_that_all_rows_share_and_none_writes_to():
    groups = [kvcore.Group("window", window=64), kvcore.Group()]
    manager = kvcore.BlockManager(200, 4, groups=groups)
    step, first, twin = manager.step(), manager.admit(range(18)), manager.admit(range(18))
    assert step.common_prefix(1) == 0
    step.add([first, twin], 18)
    assert step.common_prefix(1) == 0
    step.commit([1, 1])
    step.add(first, 1)
    assert (step.common_prefix(0), step.common_prefix(1)) == (0, 4)
    step.abort()
    step.add([first, manager.fork(first)], 1)
    assert step.common_prefix(1) == 4
    step.add(manager.admit([*range(8), *[50] * 9]), 9)
    assert step.common_prefix(1) == 2
    step.add(twin, 1)  # which has the same tokens in other blocks
    assert step.common_prefix(1) == 0
    with pytest.raises(kvcore.ArgumentError, match="group"):
        step.common_prefix(2)


def test_tables_outlive_their_step_and_manager():
    manager = kvcore.BlockManager(8, 4)
    step = manager.step()
    step.add(manager.admit(range(6)), 6)
    tables = step.tables()
    del manager, step
    gc.collect()
    assert (tables.block_table.tolist(), tables.input_ids.tolist()) == ([[0, 1]], list(range(6)))


def test_commit_says_how_many_tokens_each_row_has_gained():
    manager = kvcore.BlockManager(16, 4)
    step, seqs = manager.step(), [manager.admit([i] * 3) for i in range(6)]
    step.add(seqs, [3, 2, 5, 3, 3, 3])
    manager.release(seqs[4])
    seqs[5].append(9)
    gained = step.commit([7, 7, [7, 8], None, 7, 7])
    assert (gained.tolist(), gained.dtype) == ([1, 0, 2, 0, 0, 0], np.int32)
    step.add(seqs[:2], 1)
    assert (step.commit().tolist(), step.commit().tolist()) == ([0, 0], [])

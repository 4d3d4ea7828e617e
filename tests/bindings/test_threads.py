"""Threads on shared objects. On free-threaded Python they are inside the bindings at once."""

import contextlib
import gc
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kvcore
from kvcore.cluster import RouterIndex

IS_FREE = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ROUNDS = 30_000 if IS_FREE else 1000


@pytest.fixture(autouse=True)
def _switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
    assert not (IS_FREE and sys._is_gil_enabled()), "some module has turned the GIL on"


def together(*jobs, allowed=()):
    """Calls each job with the number of each round, in a thread of its own."""
    start = threading.Barrier(len(jobs))

    def repeat(job):
        start.wait()
        for i in range(ROUNDS):
            with contextlib.suppress(*allowed):
                job(i)

    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(repeat, jobs))


def test_engines_on_one_manager_read_the_right_kv():
    class Cache(kvcore.BlockManager):
        pass

    class Policy:
        def score(self, runs):
            return -runs.age

    manager = Cache(32, 4, eviction=Policy())
    pool = np.zeros((32, 4), np.int64)

    def engine():
        step = manager.step()

        def serve(i):
            tokens = [0, 1, 2, 3] + [i % 53] * 5
            seq = manager.admit(tokens)
            assert step.add(seq, seq.pending) == 0
            tables = step.tables()
            pool.flat[tables.slot_mapping] = tables.input_ids
            assert pool[tables.block_table[0]].ravel()[:9].tolist() == tokens
            step.commit([7])  # and the collector releases the sequence
            if i % 500 == 0:
                gc.collect(0)

        return serve

    together(engine(), engine(), engine(), lambda i: manager.stats())
    manager.check()
    stats = manager.stats()
    assert (stats.admitted, stats.held) == (3 * ROUNDS, 0) and stats.evicted_blocks > 0


def test_one_step_in_several_threads_gives_only_errors():
    manager = kvcore.BlockManager(256, 4)
    step = manager.step()

    def fill(i):
        step.add([manager.admit([i] * (1 + i % 30)) for _ in range(2)], 1 + i % 30)
        step.tables(form="flashinfer" if i % 2 else "dense")

    def end(i):
        assert all(isinstance(seq, kvcore.Sequence) for seq in step.seqs)
        step.tables()
        step.commit([7] * len(step)) if i % 2 else step.abort()

    together(fill, fill, end, end, allowed=[kvcore.Error])
    manager.check()
    assert len(step) == len(step.tables().seq_lens)
    step.abort()
    assert manager.stats().held == 0


def test_arguments_may_change_while_they_are_read():
    manager = kvcore.BlockManager(4096, 4)
    step = manager.step()
    tokens, victims, row, counts = [1000], [], [1000], np.ones(8, np.int32)

    def change(i):
        tokens[:] = range(1000 + i, 1001 + i + i % 200)
        victims[:] = [manager.admit([i]) for _ in range(i % 20)]
        row[:] = [1000 + i] + [-1] * (i % 100)
        counts[:] = [1, 40, -5][i % 3]

    def read(i):
        known = manager.admit(tokens).tokens
        assert (np.diff(known) == 1).all()
        manager.reclaim(1, victims)
        step.add([manager.admit([1]) for _ in counts], counts, victims=victims)
        step.commit([row] * len(step))

    together(change, read, allowed=[kvcore.ArgumentError])
    manager.check()


def test_a_router_is_read_while_it_learns_of_workers_and_tiers():
    manager, tokens = kvcore.BlockManager(8, 4, events=8), list(range(9))
    step = manager.step()
    step.add(manager.admit(tokens), 9)
    step.commit()
    (stored,) = manager.events()
    routers = [RouterIndex(4)]

    def learn(i):
        if i % 8 == 0:
            routers[0] = RouterIndex(4, tiers=[])
        routers[0].apply(f"worker {i % 3}", [replace(stored, tier=f"tier {i % 8}")])
        routers[0].remove_worker(f"worker {(i + 1) % 3}")

    def look(i):
        for worker, tiers in routers[0].overlaps(tokens).items():
            assert worker.startswith("worker") and sum(tiers.values()) == 2

    together(learn, look, look)
    routers[0].check()


def test_an_allocator_never_gives_one_block_to_two_threads():
    allocator, owners = kvcore.BlockAllocator(4), {}

    def cycle(_):
        block, me = allocator.allocate_one(), threading.get_ident()
        assert owners.setdefault(block, me) == me
        del owners[block]
        allocator.free(block)

    together(*[cycle] * 4)
    assert allocator.available == 4
    allocator.check()

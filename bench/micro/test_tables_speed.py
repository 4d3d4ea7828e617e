"""A decode step of 256 rows that patches a fixed table, beside one with the step's own buffers.

The variants take turns in one process, on the thread's CPU time. Each test prints its ratio.
"""

import pickle
import statistics
import time

import numpy as np
import pytest

import kvcore

ROWS, COLUMNS, PROMPT = 256, 8192, 2000
ROUNDS, STEPS = 31, 64


class Decoding:
    """Every call is one step. With `turnover`, the oldest row goes last, so that all rows move."""

    def __init__(self, *, fixed, steps=1, turnover=False, **options):
        manager = kvcore.BlockManager(ROWS * 300, 16)
        self.steps, self.options = [manager.step() for _ in range(steps)], options
        self.out = {"block_table": np.zeros((ROWS, COLUMNS), np.int32)} if fixed else None
        self.seqs = [manager.admit(np.full(PROMPT + i, i, np.int32)) for i in range(ROWS)]
        self.sampled, self.turnover = np.ones(ROWS, np.int32), turnover
        self.steps[0].add(self.seqs, [len(seq) for seq in self.seqs])
        self.steps[0].commit(self.sampled)

    def __call__(self):
        self.steps.reverse()
        if self.turnover:
            self.seqs.append(self.seqs.pop(0))
        step = self.steps[0]
        assert step.add(self.seqs, 1) == 0
        tables = step.tables(self.out, **self.options)
        step.commit(self.sampled)
        return tables


def microseconds(*variants):
    """The median over the rounds of each one's mean step."""
    times = [[] for _ in variants]
    for _ in range(ROUNDS):
        for decode, own in zip(variants, times, strict=True):
            start = time.thread_time()
            for _ in range(STEPS):
                decode()
            own.append((time.thread_time() - start) * 1e6 / STEPS)
    return map(statistics.median, times)


@pytest.mark.parametrize(
    "case", [{}, {"steps": 2}, {"turnover": True}], ids=["one step", "two steps", "moving rows"]
)
def test_patching_a_fixed_table_costs_at_most_twice_the_steps_own(case, request, capsys):
    own, fixed = microseconds(*(Decoding(fixed=f, patch=True, **case) for f in (False, True)))
    with capsys.disabled():
        name = request.node.callspec.id
        print(f"\n{name}: own {own:.1f} µs, fixed {fixed:.1f} µs, ratio {fixed / own:.2f}")
    assert fixed <= 2 * own


@pytest.mark.parametrize("turnover", [False, True], ids=["still rows", "moving rows"])
def test_a_delta_pickles_to_a_small_share_of_its_table(turnover, request, capsys):
    decode = Decoding(fixed=True, form="delta", turnover=turnover)
    [spent] = microseconds(decode)
    size = len(pickle.dumps(decode()))
    with capsys.disabled():
        print(f"\n{request.node.callspec.id}: a step with a delta {spent:.1f} µs, {size:,} bytes")
    assert size < decode.out["block_table"].nbytes / 100

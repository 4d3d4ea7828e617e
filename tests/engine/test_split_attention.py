"""Attention over 16 domains, against plain attention over each sequence's own tokens."""

import numpy as np
import pytest

import kvcore
from kvcore import Stripes
from kvcore.engine.split_attention import Part, SplitAttention, merge

HEADS, SIZE = 32, 4


def project(tokens, kv_heads, gain):
    """Queries, keys and values that depend on each token and on all before it."""
    history = np.cumsum(np.sin(np.asarray(tokens) + 1.0))[:, None, None]
    phases = np.arange((HEADS + 2 * kv_heads) * SIZE).reshape(-1, SIZE)
    queries, keys, values = np.split(np.sin(history * phases + 1), [HEADS, HEADS + kv_heads], 1)
    return gain * queries, keys, values


def plain_attention(queries, keys, values):
    keys, values = (x.repeat(HEADS // x.shape[1], 1).swapaxes(0, 1) for x in (keys, values))
    scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) / SIZE**0.5
    scores = np.where(np.tri(len(queries), dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1)


@pytest.mark.parametrize(
    ("stripes", "kv_heads", "block_size", "gain"),
    [
        (Stripes(4, 4), 4, 16, 1),
        (Stripes(4, 4), 8, 8, 1000),  # scores whose exponentials overflow
        (Stripes(1, 16), 1, 16, 1),
        (Stripes(2, 8), 32, 16, 1),
        (Stripes(16, 1), 16, 3, 1),
    ],
)
def test_split_attention_equals_plain_attention(stripes, kv_heads, block_size, gain):
    manager = kvcore.BlockManager(80, block_size, stripes=stripes)
    attention = SplitAttention(80, block_size, stripes, kv_heads, SIZE)
    step, draw = manager.step(), np.random.default_rng(0)

    def run(seqs, counts):
        spans = [slice(s.computed, s.computed + n) for s, n in zip(seqs, counts, strict=True)]
        assert step.add(seqs, counts) == 0
        wholes = [project(seq.tokens, kv_heads, gain) for seq in seqs]
        rows = [
            [x[span] for x in (*whole, plain_attention(*whole))]
            for whole, span in zip(wholes, spans, strict=True)
        ]
        *inputs, wanted = map(np.concatenate, zip(*rows, strict=True))
        np.testing.assert_allclose(
            attention(step, *inputs), wanted, rtol=0, atol=1e-12 * gain, equal_nan=False
        )
        step.commit(draw.integers(0, 100, len(seqs)))

    first, short = manager.admit(range(37)), manager.admit([9])
    run([first, short], [1, 0])  # most domains are empty
    run([first, short], [21, 1])
    run([first, short], [15, 1])
    hit = manager.admit([*range(35), 70, 71, 72])
    assert hit.computed >= 32
    fork = manager.fork(first)
    fork.append([5])
    live = [first, short, hit, fork]
    for _ in range(14):
        run(live, [seq.pending for seq in live])
    assert manager.stats().copied_blocks == 1
    first.truncate(20)
    run([first], [1])
    manager.check()


@pytest.mark.parametrize("stripes", [Stripes(4, 4), Stripes(1, 16)])
def test_the_domains_stay_within_a_block_of_each_other(stripes):
    manager = kvcore.BlockManager(40, 32, stripes=stripes)
    seq, step, piece = manager.admit(range(77)), manager.step(), 32 // stripes.positions
    while len(seq) < 600:
        step.add(seq, min(seq.pending, 13))
        lengths = [int(step.tables(domain=domain).seq_lens[0]) for domain in range(16)]
        assert max(lengths) - min(lengths) <= piece
        assert sum(lengths) == stripes.heads * (seq.computed + seq.scheduled)
        step.commit([0])


def test_parts_merge_in_any_grouping_even_if_some_are_empty():
    draw = np.random.default_rng(0)
    a, b, c = (Part(draw.normal(size=(3, 2, 4)), draw.normal(size=(3, 2))) for _ in range(3))
    empty = Part(np.zeros((3, 2, 4)), np.full((3, 2), -np.inf))
    nested = merge([merge([empty, empty]), merge([c, a]), b])
    for got, wanted in zip(nested, merge([a, b, c]), strict=True):
        np.testing.assert_allclose(got, wanted, equal_nan=False)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(kvcore.ArgumentError, match="must divide the 6 KV heads"):
        SplitAttention(4, 16, Stripes(4, 4), 6, SIZE)
    manager = kvcore.BlockManager(4, stripes=Stripes(4, 4))
    step, seq = manager.step(), manager.admit([1, 2, 3])
    step.add(seq, 3)
    with pytest.raises(kvcore.ArgumentError, match=r"must be \(3, 4, 4\)"):
        SplitAttention(4, 16, Stripes(4, 4), 4, SIZE)(step, *project([1, 2], 4, 1))

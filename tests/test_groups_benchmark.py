"""What `python -m bench.groups` shows, by counts and on a smaller pool."""

from pathlib import Path
from statistics import fmean

import pytest

import kvcore
from kvcore.engine.simulated import load_model

CONTEXT, CHUNK = 32_768, 8192


@pytest.fixture(params=["gemma-3-12b", "gemma-3-27b"])
def manager(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    layout = load_model(request.param).layout(16)
    return kvcore.BlockManager(48 * 2**30 // layout.unit.nbytes, 16, groups=layout.groups)


def test_the_same_memory_holds_four_times_the_sequences(manager):
    from bench.groups.capacity import sequences_held

    blocks = manager.num_blocks // sum(group.size for group in manager.groups)
    kept = sequences_held(kvcore.BlockManager(blocks, 16), CONTEXT, CHUNK)
    assert kept == blocks * 16 // CONTEXT
    assert sequences_held(manager, CONTEXT, CHUNK) >= 4 * blocks * 16 / CONTEXT


def test_a_full_pool_loses_little_after_the_lengths_have_shifted(manager):
    from bench.groups.fragmentation import Traffic

    traffic = Traffic(manager, CONTEXT, CHUNK, tolerated=0.03)
    for name in ("long", "short", "long"):
        phase = traffic.run(name, 1400)
        assert fmean(phase.held[-300:]) > 0.8 * manager.num_blocks
        assert fmean(phase.lost[-300:]) < 0.05 * manager.num_blocks

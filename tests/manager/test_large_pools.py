"""A pool that is large enough to keep its tokens in chunks of its own."""

import gc
from pathlib import Path

import numpy as np
import pytest

import kvcore

MIB = 1 << 20


def chunk_bytes():
    """Of the mappings that have asked for huge pages, whether or not they got them."""
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("needs a kernel that knows huge pages")
    total = size = 0
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if line.startswith("Size:"):
            size = int(line.split()[1]) * 1024
        elif line.startswith("VmFlags:") and "hg" in line.split():
            total += size
    return total


def serve(manager, prompt):
    seq, step = manager.admit(prompt), manager.step()
    hit = seq.computed
    assert step.add(seq, seq.pending) == 0
    step.commit()
    manager.release(seq)
    return hit


def test_a_pool_takes_few_chunks_and_gives_them_back():
    manager = kvcore.BlockManager(40_000, 16)  # 2.6 MiB of tokens and ids
    gc.collect()
    before = chunk_bytes()
    prompts = [np.arange(first, first + 50_001, dtype=np.int32) for first in range(60)]
    live = [manager.admit(prompt) for prompt in prompts]
    assert chunk_bytes() - before == 6 * MIB  # and the rest is from malloc
    for seq in live:
        manager.release(seq)
    for prompt in prompts:
        assert [serve(manager, prompt), serve(manager, prompt)] == [0, 50_000]
    manager.check()
    manager.reset()
    assert chunk_bytes() - before == 2 * MIB
    kept = manager.admit(prompts[0])
    del manager, live, seq
    assert np.array_equal(kept.tokens, prompts[0])
    del kept
    gc.collect()
    assert chunk_bytes() == before


@pytest.mark.parametrize("length", [63, 64, 65, 200])
def test_every_token_of_a_prompt_is_copied_and_checked(length):
    manager = kvcore.BlockManager(100, 16)
    prompt = np.arange(length, dtype=np.int32)
    assert np.array_equal(manager.admit(prompt).tokens, prompt)
    for index in range(length):
        with pytest.raises(kvcore.ArgumentError, match="-7"):
            manager.admit(np.where(prompt == index, np.int32(-7), prompt))

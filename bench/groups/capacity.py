"""How many long sequences a pool holds."""

from __future__ import annotations

import numpy as np

import kvcore

ANSWER = 64


def sequences_held(manager: kvcore.BlockManager, context: int, chunk: int) -> int:
    """Prefills distinct prompts in chunks until one finds no room. Then all of them decode
    together to `context` tokens, and those that still find no room are not counted."""
    step = manager.step()
    live: list[kvcore.Sequence] = []
    while True:
        seq = manager.admit(np.full(context - ANSWER, len(live), np.int32))
        while seq.pending and not step.add(seq, min(seq.pending, chunk)):
            step.commit()
        if seq.pending:
            manager.release(seq)
            break
        seq.append([0])
        live.append(seq)
    for _ in range(ANSWER):
        while step.add(live, 1):
            manager.release(live.pop())
        step.commit(np.zeros(len(live), np.int32))
    assert all(seq.computed == context for seq in live)
    manager.check()
    return len(live)

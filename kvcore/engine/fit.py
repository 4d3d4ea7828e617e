"""How much of a pool a job takes."""

from __future__ import annotations

import kvcore
from kvcore.engine.job import Job


def blocks_needed(manager: kvcore.BlockManager, job: Job) -> int:
    """The smallest pool of this kind in which the job can finish."""
    return -(-job.most_kept // manager.block_size)


def usable_blocks(manager: kvcore.BlockManager) -> int:
    return manager.max_tokens // manager.block_size


def check_fit(manager: kvcore.BlockManager, job: Job, blocks: int) -> None:
    """Raises `CapacityError` if the job could outgrow a pool of this kind with so many blocks."""
    if (needed := blocks_needed(manager, job)) <= blocks:
        return
    if job.most_kept < job.longest:
        raise kvcore.CapacityError(
            f"a context budget of {job.most_kept} tokens needs {needed} blocks but the pool has "
            f"{blocks}; add blocks or lower the budget"
        )
    raise kvcore.CapacityError(
        f"a prompt of {len(job.prompt)} tokens and an answer of up to {job.max_tokens} need "
        f"{needed} blocks but the pool has {blocks}; add blocks or shorten the prompt or the answer"
    )

"""The totals agree with each other, and with what the requests really hit."""

import random
import sys
import threading

import pytest

import kvcore
from kvcore.engine import InstantMover, Job, Scheduler
from kvcore.policy import Eviction


@pytest.mark.parametrize("seed", range(12))
def test_the_hit_counters_are_the_jobs_first_hits(seed):
    rng = random.Random(seed)
    manager = kvcore.BlockManager(24, 4, tiers=[kvcore.Tier("host", 60)] * (seed % 2))
    scheduler = Scheduler(
        manager,
        token_budget=rng.choice([16, 200]),
        preemption=rng.choice(["partial", "whole"]),
        mover=InstantMover(manager) if manager.tiers else None,
    )
    jobs = [Job([rng.randrange(5)] * 17 + [9 + i] * 5, rng.randrange(1, 30)) for i in range(40)]
    for job in jobs:
        scheduler.submit(job)
    while batch := scheduler.plan():
        scheduler.commit(batch, [[1]] * len(batch.jobs))
    stats = manager.stats()
    assert (
        scheduler.counters.preemptions and stats.hit_tokens == sum(j.hit_tokens for j in jobs) > 0
    )
    for name, tier in stats.tiers.items():
        assert tier.first_hit_tokens == sum(job.hit_tokens_by_tier[name] for job in jobs)


def test_stats_are_of_one_moment():
    manager, over = kvcore.BlockManager(20_000, 1), threading.Event()

    def churn():
        while not over.is_set():
            seq = manager.admit(prompt, store=False)
            manager.reserve(seq, len(prompt))
            manager.release(seq)

    prompt, interval = (
        kvcore.BlockManager(20_000, 1).prefix(range(19_000))[0],
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=churn)).start()
    try:
        seen = [manager.stats() for _ in range(3000)]
    finally:
        over.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert all(each.held == each.tiers["device"].held == each.groups[0].held for each in seen)


class Newest(Eviction):
    """Evicts the run that was made last, which no built-in order does."""

    batch = 0

    def score(self, runs):
        return -runs.handle.astype(float)


@pytest.mark.parametrize("call", ["demote", "promote", "prefetch", "restore"])
def test_every_call_that_evicts_consults_the_policy(call):
    tiers = [kvcore.Tier("host", 2, spill=False, persistent=call == "restore")]
    manager = kvcore.BlockManager(8 if call == "demote" else 2, 4, tiers=tiers, eviction=Newest())
    step, mover = manager.step(), InstantMover(manager)
    old, new, third = ([number] * 5 for number in range(3))

    def cache(prompt, tier):
        if tier == "host":
            manager.restore("host", prompt[:4], {}, 0)
        else:
            step.add(seq := manager.admit(prompt[:4]), 4)
            step.commit()
            manager.release(seq)

    full = "host" if call in ("demote", "restore") else "device"
    cache(old, full)
    cache(new, full)
    if call == "restore":
        manager.restore("host", third[:4], {}, 0, evict=True)
    elif call == "demote":
        cache(third, "device")
        manager.demote(manager.runs("device").handle, "host")
    else:
        cache(third, "host")
        manager.prefetch(third) if call == "prefetch" else manager.promote(
            manager.runs("host").handle
        )
    mover.advance()
    assert [manager.lookup(each).by_tier[full] for each in (old, new)] == [4, 0]

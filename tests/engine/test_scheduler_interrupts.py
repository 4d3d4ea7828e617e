"""After an exception at any line, the scheduler gives right tokens or raises `StateError`."""

import pytest
from interrupts import at_each_line, tracing
from toy_engine import Toy, ToyMover, answer

import kvcore
from kvcore.engine import Job, Scheduler

PROMPTS = [[1, 2, 3] * 3, [1, 2, 3] * 3 + [4], [5] * 11, [6, 1] * 2]


def new_jobs():
    jobs = [Job(prompt, 7) for prompt in PROMPTS]
    jobs[1].draft, jobs[3].run_ahead = lambda job: [1, 2], False
    return jobs


@pytest.mark.parametrize(
    ("tiers", "depth", "preemption"), [(0, 1, "partial"), (0, 2, "whole"), (1, 2, "partial")]
)
def test_an_exception_at_each_line_of_the_scheduler(tiers, depth, preemption):
    def trial(hazard):
        manager = kvcore.BlockManager(8, 4, tiers=[kvcore.Tier("host", 16)] * tiers)
        mover = ToyMover(manager, delay=1) if tiers else None
        scheduler = Scheduler(manager, token_budget=12, mover=mover, preemption=preemption)
        toy, jobs, result = Toy(scheduler, depth), new_jobs(), "right"
        toy.branching[jobs[3]] = None
        for job in jobs:
            scheduler.submit(job)
        with hazard:
            for _ in range(3):
                toy.tick()
            scheduler.abort()
            toy.open.clear()
            toy.drain()
        scheduler.abort()
        toy.open.clear()
        try:
            toy.branching.clear()  # the toy's own fork and extend may have been cut in two
            for job in list(scheduler.paused):
                scheduler.extend(job, 0)
            toy.drain()
            assert [job.output for job in jobs[:3]] == [answer(p, 7) for p in PROMPTS[:3]]
            assert jobs[3].output == answer(PROMPTS[3], 7, first=jobs[3].output[0])
        except kvcore.StateError as error:
            assert "clear()" in str(error)
            result = "refused"
        scheduler.clear()
        assert all(job.done for job in jobs) and manager.stats().sequences == 0
        for job in (jobs := new_jobs()):
            scheduler.submit(job)
        toy.drain()
        assert [job.output for job in jobs] == [answer(prompt, 7) for prompt in PROMPTS]
        return result

    results = at_each_line(["engine", "policy"], trial)
    assert results["right"] > 10 and results["refused"] > 300


def test_a_refused_token_leaves_the_scheduler_usable():
    toy = Toy(scheduler := Scheduler(kvcore.BlockManager(8, 4)))
    scheduler.submit(job := Job([1, 2], 3, run_ahead=False))
    toy.forward(batch := scheduler.plan())
    with pytest.raises(kvcore.Error):
        scheduler.commit(batch, [[1], [2]])
    scheduler.commit(batch, [[]])
    with pytest.raises(kvcore.Error):
        scheduler.extend(job, -5)
    scheduler.extend(job, 1)
    toy.drain()
    assert job.output == answer([1, 2], 3, first=1)


def test_blocks_that_have_moved_without_their_kv_are_not_hit():
    def fail(copies):
        raise KeyboardInterrupt

    groups = [kvcore.Group(), kvcore.Group(size=2)]
    scheduler = Scheduler(manager := kvcore.BlockManager(60, 4, groups=groups), repack=fail)
    scheduler.submit(Job(range(9), 1))
    scheduler.commit(scheduler.plan(), [[1]])
    assert manager.lookup(range(9)).tokens == 8
    scheduler._roster.draining = True
    with pytest.raises(KeyboardInterrupt):
        scheduler.plan()
    assert manager.lookup(range(9)).tokens == 0


@pytest.mark.parametrize("groups", [[kvcore.Group()], [kvcore.Group()] * 2], ids=len)
@pytest.mark.parametrize("same_document", [True, False])
def test_the_lines_that_admission_runs_are_linear_in_the_jobs(groups, same_document):
    def lines(count):
        manager, seen = kvcore.BlockManager(40_000, 4, groups=groups), []
        scheduler = Scheduler(manager, token_budget=10**6)
        documents = [[0 if same_document else i] * 64 for i in range(count)]
        for document in documents:
            scheduler.submit(Job([*document, 1], 1))
        while batch := scheduler.plan():
            scheduler.commit(batch, [[1]] * len(batch.jobs))
        for i, document in enumerate(documents):
            scheduler.submit(Job(document + [999 + i * same_document] * 9, 1))
        with tracing(["engine"], seen.append):
            assert len(scheduler.plan().jobs) == count
        return len(seen)

    assert lines(200) < 4.2 * lines(50)

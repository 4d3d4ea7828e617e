"""Jobs with documents, on a toy model whose KV is a token and its position."""

import os
from collections import Counter

import numpy as np
import pytest
from toy_engine import Toy, ToyMover, next_token

import kvcore
from kvcore.engine import Job, Scheduler
from kvcore.engine.fit import blocks_needed
from kvcore.policy import SinkWindow

PLACE = 100  # a slot holds token + PLACE * position


def halved(tokens):
    return kvcore.Segment(tokens, positions=range(len(tokens) - 1, -1, -2)[::-1], extractor="half")


def slots_of(job):
    """What its prompt's slots must hold."""
    parts, start, slots = [job.prefix, *job.documents, job.prompt], 0, []
    for part in parts:
        if isinstance(part, kvcore.Segment):
            kept = sorted({*range(min(job.recompute, len(part))), *part.positions.tolist()})
            slots += [int(part.tokens[at]) + PLACE * (start + at) for at in kept]
        else:
            slots += [token + PLACE * (start + at) for at, token in enumerate(part)]
        start += len(part)
    return slots


def expected(job, first=None):
    slots, output = slots_of(job), [] if first is None else [first]
    while len(output) < job.max_tokens:
        after = [token + PLACE * (job.prompt_tokens + i) for i, token in enumerate(output)]
        output.append(next_token(slots + after))
    return output


class Composing(Toy):
    def __init__(self, manager, depth=1, **options):
        super().__init__(Scheduler(manager, extract=self.extract, **options), depth)
        self.seen = Counter()

    def extract(self, segment, first, slots):
        at = segment.positions[np.minimum(first + np.arange(len(slots)), segment.slots - 1)]
        self.kv.flat[slots] = segment.tokens[at] + PLACE * at
        self.seen.update({"extracted": 1, "extracted in part": first > 0})

    def forward(self, batch):
        tables = batch.step.tables()
        self.kv[tables.copies[:, 1]] = self.kv[tables.copies[:, 0]]
        sources, targets, shifts = tables.moves.T
        self.kv.flat[targets] = self.kv.flat[sources] + PLACE * shifts
        self.kv.flat[tables.slot_mapping] = tables.input_ids + PLACE * tables.positions
        assert len(tables.input_ids) == batch.computed
        self.seen.update(computed=batch.computed, copied=len(shifts))
        rows = zip(batch.jobs, tables.block_table, tables.seq_lens, strict=False)
        return [
            [] if job in self.branching and not job.output else [next_token(self.kv[row].flat[:n])]
            for job, row, n in rows
        ]

    def serve(self, *jobs):
        for job in jobs:
            self.scheduler.submit(job)
        self.drain()
        assert [job.output for job in jobs] == [expected(job) for job in jobs]
        self.check_empty()
        return [job.hit_tokens for job in jobs]

    def check_empty(self):
        stats = self.scheduler.manager.stats()
        assert stats.sequences == 0 and (stats.held == 0 or self.scheduler.mover is not None)


A, B, C = (kvcore.Segment([n, 1, 2, 3, 4, 5, 6] * 2) for n in range(3))


def test_cached_documents_hit_in_any_order_and_use_none_of_the_token_budget():
    toy = Composing(kvcore.BlockManager(64, 4), token_budget=8)
    assert toy.serve(Job([1], 1, prefix=[5] * 5, documents=[A, B, C], recompute=1)) == [0]
    toy.seen.clear()
    steps = toy.scheduler.counters.steps
    assert toy.serve(Job([1, 2], 1, prefix=[5] * 5, documents=[C, A, B], recompute=1)) == [4 + 42]
    assert toy.seen == {"computed": 1 + 3 + 2, "copied": 39}
    assert toy.scheduler.counters.steps == steps + 1


def test_tokens_that_hit_as_a_prefix_and_in_a_document_count_once():
    toy = Composing(kvcore.BlockManager(64, 4))
    hits = [toy.serve(Job([1], 1, prefix=[5] * 2, documents=[A], recompute=7)) for _ in range(2)]
    assert hits == [[0], [2 + 14]]


@pytest.mark.parametrize("compress", [False, True])
def test_jobs_that_arrive_together_compute_a_document_once(compress):
    a, b = (halved(each.tokens) if compress else each for each in (A, B))
    toy = Composing(kvcore.BlockManager(64, 4))
    jobs = [Job([1], 1, documents=order) for order in ([a, b, a], [b, a])]
    assert toy.serve(*jobs, Job([1], 1, documents=[a], salt="other")) == [14, 28, 0]
    assert (toy.seen["extracted"], toy.seen["computed"]) == ((3, 3) if compress else (0, 3 + 48))


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_job_needs_room_for_itself_and_its_longest_document(prefix_cache):
    job = Job([1], 2, documents=[A, B, C])
    with pytest.raises(kvcore.CapacityError, match="need 15 blocks, 4 of them for the longest"):
        Scheduler(kvcore.BlockManager(14, 4)).submit(job)
    toy = Composing(kvcore.BlockManager(15, 4), prefix_cache=prefix_cache)
    toy.scheduler.submit(other := Job([1], 2, documents=[A, B, C]))
    with pytest.raises(kvcore.CapacityError, match="may need 15 blocks"):
        toy.scheduler.resize(14)
    toy.serve(job)
    assert other.output == job.output


def test_documents_that_fit_together_only_because_they_begin_alike_are_served():
    documents = [kvcore.Segment([1] * 12 + [n] * 4) for n in (2, 3)]
    toy = Composing(kvcore.BlockManager(14, 4))
    assert toy.serve(*(Job([1], 1, documents=documents) for _ in range(2)))[1] == 32


def test_documents_that_fit_together_only_within_the_pin_budget_are_served():
    toy = Composing(kvcore.BlockManager(23, 4, pin_budget=8))
    toy.serve(Job([1], 1, documents=[A, B, C]))


def test_a_failed_extraction_leaves_nothing_held():
    def fail(*arguments):
        raise MemoryError

    scheduler = Scheduler(kvcore.BlockManager(16, 4), extract=fail)
    scheduler.submit(job := Job([1], 1, documents=[halved(A.tokens)]))
    with pytest.raises(MemoryError):
        scheduler.plan()
    scheduler.abort()
    scheduler.finish(job)
    assert scheduler.manager.stats().free == 16


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        ({"documents": [[1, 2]]}, {}, "list of kvcore.Segment"),
        ({"documents": A}, {}, "list of kvcore.Segment"),
        ({"documents": np.ones((2, 3), int)}, {}, "list of kvcore.Segment"),
        ({"documents": [A], "recompute": -1}, {}, "recompute is -1"),
        ({"documents": [A], "prefix": [-5]}, {}, "-5"),
        ({"prefix": [1]}, {}, "a prefix goes before documents"),
        ({"segment": A}, {}, "for the scheduler to set"),
        ({"documents": [halved(A.tokens)]}, {}, "needs extract="),
        ({"documents": [A], "context": SinkWindow(16)}, {}, "context policy cannot prune"),
        ({"documents": [A]}, {"groups": [kvcore.Group("window", window=4)]}, "one full group"),
        ({"documents": [A]}, {"stripes": kvcore.Stripes(1, 2)}, "no stripes"),
    ],
)
def test_what_cannot_be_composed_is_refused_at_submit(job, options, message):
    scheduler = Scheduler(kvcore.BlockManager(64, 4, **options))
    with pytest.raises(kvcore.Error, match=message):
        scheduler.submit(Job([1], 1, **job))
    assert len(scheduler) == 0


def random_run(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def tokens(least, most):
        return rng.integers(0, 3, rng.integers(least, most + 1)).tolist()

    size = pick(1, 2, 4)
    texts = [pick(tokens(1, 14), [1] * 10 + tokens(2, 2)) for _ in range(5)]
    library = [pick(kvcore.Segment, halved)(text) for text in texts]
    jobs = [Job(tokens(1, 20), pick(1, 6)) for _ in range(2)]
    for _ in range(8):
        documents = [pick(*library) for _ in range(pick(1, 2, 4))]
        options = {"prefix": pick([], [1] * 5), "recompute": pick(0, 0, 3), "salt": pick(None, 1)}
        jobs.append(
            Job(tokens(1, 4), pick(2, 9), documents=documents, priority=pick(0, 1), **options)
        )
    rng.shuffle(jobs)
    blocks = max(blocks_needed(kvcore.BlockManager(8, size), job) for job in jobs) + pick(
        0, 0, 3, 12
    )
    tiers = pick([], [kvcore.Tier("host", pick(6, 99))])
    pins = pick(0, 0, 4)
    manager = kvcore.BlockManager(blocks + pins, size, tiers=tiers, pin_budget=pins)
    toy = Composing(
        manager,
        depth=pick(1, 2),
        mover=ToyMover(manager, pick(0, 3), pick(0, 4)) if tiers else None,
        token_budget=pick(2, 7, 64),
        preemption=pick("partial", "whole"),
        victim_policy=pick("newest", "priority", "cheapest"),
        prefix_cache=pick(True, True, False),
    )
    scheduler, cancelled = toy.scheduler, []
    for job in jobs:
        if job.max_tokens > 1 and pick(True, False, False):
            job.run_ahead, toy.branching[job] = False, None
        scheduler.submit(job)
        for _ in range(pick(0, 0, 1, 4)):
            if scheduler or toy.open:
                toy.tick()
        if (event := rng.integers(12)) == 0:
            manager.reset()
        elif event == 1:
            scheduler.abort()
            toy.open.clear()
        elif event == 2 and not job.done:
            scheduler.finish(job)
            cancelled.append(job)
        elif event == 3:
            manager.drop(pick(*library))
    toy.drain()
    for job in jobs:
        if job not in cancelled:
            assert job.output == expected(job, 0 if job in toy.branching else None)
            assert 0 <= job.hit_tokens == sum(job.hit_tokens_by_tier.values()) < job.prompt_tokens
            assert not job.rebuilt
            if job in toy.branching:
                assert toy.branching[job].output == expected(job, 1)
    toy.check_empty()
    assert scheduler.counters.recomputed_tokens >= 0
    loaded = sum(job.hit_tokens_by_tier.get("host", 0) for job in jobs if job.documents)
    return toy.seen + Counter(preempted=scheduler.counters.preemptions, loaded=loaded)


def test_random_schedules_in_the_smallest_pools_give_the_right_tokens_and_end():
    seen = Counter()
    for seed in range(int(os.environ.get("KVCORE_TEST_SEEDS", 60))):
        seen += random_run(seed)
    assert {"preempted", "loaded", "extracted in part", "copied"} <= seen.keys()

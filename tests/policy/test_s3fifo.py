from pathlib import Path

import kvcore
from kvcore.policy import S3Fifo, s3fifo
from kvcore.replay import WORKLOADS, replay

PLAIN = (kvcore.Group(),)


class Cache:
    """Room for twenty prompts, each of which leaves one block cached."""

    def __init__(self, *prompts, groups=PLAIN):
        self.policy = S3Fifo()
        self.policy.batch = 0
        self.manager = kvcore.BlockManager(
            21 * sum(group.size for group in groups), 2, eviction=self.policy, groups=groups
        )
        self.use(*prompts)

    def use(self, *prompts):
        step = self.manager.step()
        for prompt in prompts:
            seq = self.manager.admit([prompt] * 3)
            step.add(seq, seq.pending)
            step.commit()
            self.manager.release(seq)
        assert self.manager.stats().policy_errors == 0

    def has(self, *prompts):
        return [prompt for prompt in prompts if self.manager.lookup([prompt] * 3).tokens]


def test_runs_without_hits_leave_in_order_of_insertion():
    assert Cache(*range(25)).has(*range(25)) == list(range(5, 25))


def test_a_run_that_was_hit_outlasts_a_scan():
    assert Cache(0, 1, 2, 1, *range(100, 200)).has(0, 1, 2) == [1]


def test_a_runs_layer_groups_stay_and_leave_together():
    groups = kvcore.Group(), kvcore.Group("window", window=8)
    assert Cache(*range(25), groups=groups).has(*range(25)) == list(range(5, 25))
    assert Cache(0, 1, 2, 1, *range(100, 200), groups=groups).has(0, 1, 2) == [1]


def test_a_run_that_returns_soon_after_eviction_enters_the_main_queue():
    cache = Cache(*range(60))
    assert cache.has(0, 35) == []
    cache.use(0, 35, *range(100, 200))
    assert cache.has(0, 35) == [35]


def test_hits_in_the_main_queue_earn_up_to_three_more_rounds():
    def rounds_survived(hits):
        cache = Cache(0, 0, *range(100, 130), *[0] * hits)
        count = 0
        while cache.has(0):
            count += 1
            cache.use(1000 + count, 1000 + count)
        return count

    none, one, three, many = map(rounds_survived, (0, 1, 3, 9))
    assert none < one < three == many


def test_its_memory_is_bounded():
    [queues] = Cache(*range(500)).policy.tiers.values()
    assert len(queues.main) + len(queues.ghosts) <= 20


def test_the_manual_shows_this_code():
    page = Path(__file__).parents[2] / "docs/policies.md"
    code = Path(s3fifo.__file__).read_text("utf-8")
    assert code.replace("kvcore.policy.eviction", "kvcore.policy") in page.read_text("utf-8")


def test_ancestors_at_the_head_of_the_main_queue_do_not_jam_it():
    requests, policy = WORKLOADS["chat"](300).requests, S3Fifo()
    policy.batch = 0
    ours, lru = (replay(requests, kvcore.BlockManager(12_000, eviction=e)) for e in (policy, "lru"))
    assert ours.hit_tokens > 0.95 * lru.hit_tokens

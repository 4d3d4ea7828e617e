"""Context policies on a model. Blocks have 4 tokens, and the budget is 16."""

import numpy as np
import pytest
import torch
from watched_engine import Watched, plain, poisoned, tiny

import kvcore
from kvcore.engine import InstantMover, Job, Scheduler
from kvcore.engine.torch import Decoding, Engine, ModelError, WorkerRunner
from kvcore.policy import (
    ContextPolicy,
    HeavyHitters,
    Merging,
    ObservationWindow,
    SinkWindow,
    Window,
)
from kvcore.storage import MemoryTier

POLICIES = [
    Window(16),
    SinkWindow(16, 2),
    SinkWindow(16, 5),
    HeavyHitters(16),
    ObservationWindow(16, 4, 1),
    Merging(16, 4, 1),
]
each_policy = pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
MODEL = tiny()


def text(length, seed=0):
    return np.random.default_rng(seed).integers(12, size=length).tolist()


def answer(engine, prompt, max_tokens, policy):
    [request] = engine.generate([prompt], Decoding(max_tokens=max_tokens, context=policy))
    return request


def kv(engine, seq):
    slots = (seq.block_table[:, None] * 4 + np.arange(4)).ravel()[: seq.computed]
    return engine.runner.pool.flatten(2, 3)[:, :, slots].clone()


class Recorded(ContextPolicy):
    """Notes what another policy is told, and what it chooses."""

    def __init__(self, policy):
        super().__init__(policy.budget)
        self.policy, self.queries, self.calls = policy, policy.queries, []

    def keep(self, scores, count):
        self.calls.append((scores.copy(), self.policy.keep(scores, count)))
        return self.calls[-1][1]


@each_policy
def test_a_budget_that_is_never_passed_changes_nothing(policy):
    request = answer(Engine(poisoned(MODEL, 4, 4)), text(9), 8, policy)
    assert request.answers == plain(MODEL, text(9), 8) and not request.approximate


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("prompt_tokens", [7, 30])
@pytest.mark.parametrize(
    "policy", [Window(16), SinkWindow(18, 2, renumber=False), *POLICIES[3:5]], ids=range(4)
)
def test_logits_and_scores_are_those_of_eager_attention_with_a_mask(kind, prompt_tokens, policy):
    model, policy, prompt = tiny(kind), Recorded(policy), text(prompt_tokens)
    engine = Watched(poisoned(model, 5, 4), token_budget=3)
    request = answer(engine, prompt, 41 - prompt_tokens, policy)
    assert request.approximate and request.pruned_tokens == 24

    mask, alive, moments = torch.full((40, 40), -torch.inf), [], []
    for place in range(40):
        if len(alive) == policy.budget:
            scores, keep = policy.calls[len(moments)]
            moments.append((place, alive, scores))
            alive = [alive[index] for index in keep]
        alive = [*alive, place]
        mask[place, alive] = 0
    model.set_attn_implementation("eager")
    with torch.inference_mode():
        ids = torch.tensor([prompt + request.answers[0][:-1]])
        expected = model(ids, attention_mask=mask[None, None], output_attentions=True)
    logits = torch.cat([row for _, row in engine.logits])
    torch.testing.assert_close(logits, expected.logits[0, prompt_tokens - 1 :], atol=1e-4, rtol=0)
    attention = torch.cat(expected.attentions).sum((0, 1))
    for place, alive, scores in moments:
        first = 0 if policy.queries is None else place - policy.queries
        np.testing.assert_allclose(scores, attention[first:place, alive].sum(0), atol=1e-3)


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("llama", {"rope_parameters": YARN}), ("qwen2", {}), ("qwen3", {})],
)
def test_rotated_keys_are_those_computed_at_the_new_positions(kind, options):
    model = tiny(kind, max_position_embeddings=16, **options)
    engine = Engine(poisoned(model, 4, 4))
    request = engine.submit(text(30), Decoding(max_tokens=20, context=SinkWindow(16, 2)))
    [job] = request.jobs
    while len(job.output) < 19:
        assert engine.step()
    tokens = job.seq.tokens[: job.seq.computed].tolist()
    assert tokens == text(2) + (text(30) + job.output)[-15:-1]
    with torch.inference_mode():
        first = model(torch.tensor([tokens])).past_key_values.layers[0]
    expected = torch.cat([first.keys, first.values]).transpose(1, 2)
    torch.testing.assert_close(kv(engine, job.seq)[0], expected, atol=1e-4, rtol=0)


def test_merged_values_are_weighted_means_and_the_shared_head_is_left_alone():
    class IntoAll(ContextPolicy):
        def keep(self, scores, count):
            return np.r_[:6, 10:16]

        def merge(self, scores, keep, evicted):
            return np.tile([0.5, 0, 0, 1.5], (len(keep), 1))

    engine = Engine(poisoned(MODEL, 8, 4))
    [job] = engine.submit(text(16), Decoding(max_tokens=3, context=IntoAll(16))).jobs
    engine.step()
    before = kv(engine, job.seq)
    engine.step()
    expected = before[:, :, np.r_[:6, 10:16]]
    expected[:, 1, 4:] += 0.5 * before[:, 1, 6:7] + 1.5 * before[:, 1, 9:10]
    expected[:, 1, 4:] /= 3
    torch.testing.assert_close(kv(engine, job.seq)[:, :, :12], expected)


@each_policy
@pytest.mark.parametrize(("blocks", "tiers"), [(12, []), (4, [MemoryTier(blocks=16)])])
def test_the_cache_stays_exact_and_does_not_change_the_answer(policy, blocks, tiers):
    with Watched(poisoned(MODEL, blocks, 4), tiers=tiers) as engine:
        first = answer(engine, text(22), 12, policy)
        pruned_logits, engine.logits = engine.logits, []
        assert answer(engine, text(15), 2, None).hit_tokens == 12
        if not tiers:
            assert answer(engine, text(22), 2, None).hit_tokens == 16
        engine.check_logits(MODEL, 1e-4)
        engine.logits = []
        again = answer(engine, text(22), 12, policy)
    assert again.answers == first.answers
    assert again.hit_tokens == (0 if policy.queries is None else 12)
    for (_, got), (_, expected) in zip(engine.logits, pruned_logits, strict=True):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@each_policy
def test_a_sequence_holds_no_more_than_its_budget_and_is_pruned_by_blocks(policy):
    engine = Engine(poisoned(MODEL, 64, 4))
    request = engine.submit(text(40), Decoding(max_tokens=21, context=policy))
    held, pruned = [], set()
    while engine.step():
        held.append(engine.manager.stats().held)
        pruned.add(request.pruned_tokens)
    assert max(held) == 4 and pruned == set(range(0, 45, 4))


@each_policy
@pytest.mark.parametrize(("blocks", "preemption"), [(5, "partial"), (8, "whole"), (9, "partial")])
def test_jobs_that_share_a_prefix_all_finish_in_a_small_pool(policy, blocks, preemption):
    prompts = [text(3), text(18), text(18), text(5, seed=1), text(13)]
    engine = Watched(poisoned(MODEL, blocks, 4), preemption=preemption, token_budget=12)
    requests = engine.generate(prompts, Decoding(max_tokens=16, context=policy))
    assert [len(request.answers[0]) for request in requests] == [16] * 5
    assert all(logits.isfinite().all() for _, logits in engine.logits)
    assert engine.manager.available == blocks
    if blocks == 9:
        for prompt, request in zip(prompts, requests, strict=True):
            alone = answer(Engine(poisoned(MODEL, 4, 4)), prompt, 16, policy)
            assert request.rebuilt or request.answers == alone.answers


@each_policy
def test_a_pruned_job_that_is_preempted_finishes_and_says_so(policy):
    engine = Engine(poisoned(MODEL, 9, 4))
    exact = engine.submit(text(8, seed=1), Decoding(max_tokens=28))
    pruned = engine.submit(text(20), Decoding(max_tokens=30, context=policy))
    while engine.step():
        pass
    assert exact.answers == plain(MODEL, text(8, seed=1), 28) and not exact.approximate
    assert len(pruned.answers[0]) == 30 and pruned.approximate and pruned.rebuilt
    counters = engine.scheduler.counters
    assert counters.preemptions == 1
    assert counters.recomputed_tokens == engine.manager.stats().trimmed_tokens > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "ask for one answer"),
        ({"beams": 2}, "without beams"),
        ({"draft_tokens": 2}, "drop the draft tokens"),
        ({"context": "sinks"}, "must be a ContextPolicy"),
        ({"context": SinkWindow(8)}, "raise the budget to 9"),
        ({"context": Window(36)}, "needs 9 blocks but the pool has 8"),
        ({"max_tokens": 300}, "256 positions.*use the sinks policy"),
        ({"max_tokens": 300, "context": SinkWindow(257)}, "budget of at most 256"),
    ],
)
def test_what_cannot_be_made_right_is_refused_before_any_work(options, message):
    engine = Engine(poisoned(MODEL, 8, 4))
    with pytest.raises(kvcore.Error, match=message):
        engine.submit(text(5), Decoding(**{"context": Window(16), **options}))
    assert len(engine.scheduler) == 0


def test_overlap_a_worker_and_fixed_positions_are_refused():
    decoding, runner = Decoding(context=SinkWindow(16)), poisoned(MODEL, 8, 4)
    with pytest.raises(kvcore.ArgumentError, match="overlap"):
        Engine(runner, overlap=True).submit([1], decoding)
    worker = object.__new__(WorkerRunner)  # starting its process would take seconds
    worker.num_blocks, worker.block_size, worker.spec = 8, 4, runner.spec
    worker.groups = runner.groups
    with pytest.raises(kvcore.ArgumentError, match="use a Runner"):
        Engine(worker).submit([1], decoding)
    with pytest.raises(ModelError, match="cannot be moved"):
        Engine(poisoned(tiny("gpt2"), 8, 4)).submit([1], decoding)


def test_the_scheduler_refuses_to_fork_draft_or_plan_ahead():
    manager = kvcore.BlockManager(8, 4)
    with pytest.raises(kvcore.ArgumentError, match="compact="):
        Scheduler(manager).submit(Job([1], 30, context=Window(16)))
    scheduler, job = Scheduler(manager, compact=print), Job([1], 30, context=Window(16))
    with pytest.raises(kvcore.ArgumentError, match="cannot draft"):
        scheduler.submit(Job([1], 30, context=Window(16), draft=list))
    scheduler.submit(job)
    batch = scheduler.plan()
    with pytest.raises(kvcore.StateError, match="commit before you plan"):
        scheduler.plan()
    scheduler.commit(batch, [[]])
    with pytest.raises(kvcore.StateError, match="cannot be forked"):
        scheduler.fork(job)


@pytest.mark.parametrize(
    ("keep", "weights", "message"),
    [
        (range(13), None, "from 1 to 12 indices"),
        ([0.5], None, "float64"),
        ([3, 2], None, "must rise"),
        (range(12), np.ones((4, 12)), r"shape \(12, 4\)"),
        (range(12), np.full((12, 4), np.nan), "finite weights"),
    ],
)
def test_a_policy_that_chooses_badly_is_told_so(keep, weights, message):
    policy, engine = Window(16), Engine(poisoned(MODEL, 8, 4))
    policy.keep, policy.merge = lambda *_: keep, lambda *_: weights
    with pytest.raises(kvcore.ArgumentError, match=message):
        answer(engine, text(20), 2, policy)
    assert engine.manager.available == 8


def test_blocks_on_their_way_to_a_tier_are_saved_before_the_copies_overwrite_them():
    manager, blocking = kvcore.BlockManager(4, 4, tiers=[kvcore.Tier("host", 8)]), []
    scheduler = Scheduler(
        manager,
        mover=InstantMover(manager),
        placement=[],
        compact=lambda work: blocking.append(manager.blocking),
    )
    scheduler.submit(Job(text(16), 2, context=Window(16)))
    while batch := scheduler.plan():
        scheduler.commit(batch, [[1]])
    assert blocking == [0] and manager.lookup(text(16)).by_tier["host"] == 12


def test_two_jobs_do_not_deadlock_on_shared_blocks_that_there_is_no_room_to_copy():
    engine = Engine(poisoned(MODEL, 5, 4))
    first, second = engine.generate([text(14)] * 2, Decoding(max_tokens=8, context=Window(16)))
    assert first.done and second.done and first.answers == second.answers

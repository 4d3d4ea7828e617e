"""The router's index against a model, and against the managers whose events it gets."""

import itertools
from collections import Counter
from dataclasses import astuple

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import kvcore
from kvcore import CacheEvent
from kvcore.cluster import RouterIndex

TIERS = ("device", "host", "disk")
WORKERS = st.integers(0, 2)
TOKENS = st.lists(st.sampled_from([0, 0, 0, 0, 1]), min_size=1, max_size=16)
SCOPES = st.sampled_from([(None, None)] * 8 + [("1", None), (None, "1"), (1, None)])
IMAGES = st.sampled_from([None] * 8 + [(0, "x"), (3, "x"), (3, "y")])
PROMPTS = st.tuples(TOKENS, SCOPES, IMAGES)
SHORTER = settings(max_examples=settings().max_examples * 2 // 5)


def scope_of(prompt):
    tokens, (salt, adapter), image = prompt
    media = [(image[0], image[0] + 1, image[1])] if image and image[0] < len(tokens) else []
    return {"salt": salt, "adapter": adapter, "media": media}


class ModelMachine(RuleBasedStateMachine):
    """The model gives, for each worker and hash, the block's whole prefix and its tiers."""

    @initialize(size=st.integers(1, 5), namings=st.sampled_from([1, 1, 2]))
    def start(self, size, namings):
        self.size, self.namings = size, namings
        self.index = RouterIndex(size, tiers=TIERS)
        self.held = [{}, {}, {}]
        self.hashes, self.chains, self.past = {}, [], []

    def prefixes(self, prompt):
        tokens, labels, _ = prompt
        media = scope_of(prompt)["media"]
        return [
            (labels, tuple(tokens[:end]), tuple(m for m in media if m[0] < end))
            for end in range(self.size, len(tokens) + 1, self.size)
        ]

    def send(self, worker, event, prefixes):
        held, hashes, unplaced = self.held[worker], list(map(int, event.hashes)), False
        for block, prefix in zip(hashes, prefixes, strict=True):
            if event.kind == "removed":
                if block in held:
                    held[block][1].discard(event.tier)
                    if not held[block][1]:
                        del held[block]
            elif block in held or (len(event.tokens) and event.parent in (0, *held)):
                held.setdefault(block, (prefix, set()))[1].add(event.tier)
            else:
                unplaced = True
        assert self.index.apply(worker, [event]) == unplaced
        self.past.append((worker, event, prefixes))

    @rule(worker=WORKERS, prompt=PROMPTS, naming=st.integers(0, 1), tier=st.sampled_from(TIERS))
    def store_a_prompt(self, worker, prompt, naming, tier):
        """With two namings, a worker has two hashes for one block, as if it hashed more."""
        prefixes = self.prefixes(prompt)
        names = [(naming % self.namings, prefix) for prefix in prefixes]
        hashes = [self.hashes.setdefault(name, len(self.hashes) + 1) for name in names]
        self.chains.append((worker, prompt, hashes))
        tokens = prompt[0][: len(hashes) * self.size]
        self.send(
            worker, CacheEvent("stored", tier, hashes, 0, 0, tokens, **scope_of(prompt)), prefixes
        )

    @precondition(lambda self: self.chains)
    @rule(
        pick=st.integers(0, 5),
        ends=st.tuples(st.integers(0, 6), st.integers(0, 16)),
        tiers=st.sampled_from([TIERS, TIERS, TIERS[:1], TIERS[1:2], TIERS[2:]]),
        how=st.sampled_from(["store", "tokenless", "forwards", "backwards", "alternate"]),
    )
    def change_a_part(self, pick, ends, tiers, how):
        worker, prompt, hashes = self.chains[-1 - pick % len(self.chains)]
        begin = min(*ends, len(hashes))
        part = np.array(hashes[begin : max(ends)], np.uint64)
        prefixes = self.prefixes(prompt)[begin : max(ends)]
        for tier in tiers:
            if how in ("store", "tokenless"):
                tokens = prompt[0][begin * self.size :][: len(part) * self.size * (how == "store")]
                parent = hashes[begin - 1] if begin else 0
                event = CacheEvent("stored", tier, part, parent, 0, tokens, **scope_of(prompt))
                self.send(worker, event, prefixes)
            else:
                stride = {"forwards": 1, "backwards": -1, "alternate": 2}[how]
                self.send(worker, CacheEvent("removed", tier, part[::stride]), prefixes[::stride])

    @precondition(lambda self: self.past)
    @rule(pick=st.integers(0, 9))
    def repeat_an_event(self, pick):
        self.send(*self.past[-1 - pick % len(self.past)])

    @precondition(lambda self: len(self.past) % 8 == 7)
    @rule(worker=WORKERS, leaves=st.booleans())
    def clear(self, worker, leaves):
        if leaves:
            self.index.remove_worker(worker)
        else:
            assert self.index.apply(worker, [CacheEvent("cleared")]) == 0
        self.held[worker].clear()

    @invariant()
    def agrees(self):
        self.index.check()
        fastest = [{} for _ in self.held]
        for held, ranks in zip(self.held, fastest, strict=True):
            for prefix, tiers in held.values():
                ranks[prefix] = min(ranks.get(prefix, 9), *map(TIERS.index, tiers))
        for _, prompt, _ in self.chains[-6:]:
            found = self.index.overlaps(prompt[0], **scope_of(prompt))
            for worker, ranks in enumerate(fastest):
                known = itertools.takewhile(ranks.__contains__, self.prefixes(prompt))
                expected = Counter(TIERS[ranks[prefix]] for prefix in known)
                assert sum(found.get(worker, {}).values()) == expected.total()
                assert self.namings > 1 or found.get(worker) == (expected or None)
        needed = {
            (labels, tokens[:end], tuple(m for m in media if m[0] < end))
            for labels, tokens, media in set().union(*fastest)
            for end in range(self.size, len(tokens) + 1, self.size)
        }
        workers, blocks = sum(map(bool, self.held)), sum(map(len, self.held))
        assert astuple(self.index.stats())[:3] == (workers, blocks, len(needed))


class FleetMachine(RuleBasedStateMachine):
    """Real managers, with tiers and a queue that overflows, must hit what the index says."""

    @initialize(size=st.integers(1, 3), host=st.integers(2, 12), queue=st.sampled_from([12, 999]))
    def start(self, size, host, queue):
        tiers = [kvcore.Tier("host", host), kvcore.Tier("disk", 10)]
        self.managers = [
            kvcore.BlockManager(18 // size, size, tiers=tiers[:count], events=queue)
            for count in range(3)
        ]
        self.size, self.index, self.prompts = size, RouterIndex(size), []

    def settle(self, worker):
        manager = self.managers[worker]
        while transfers := manager.transfers():
            for transfer in transfers:
                transfer.finish()
        events = manager.events()
        if self.index.apply(worker, events):
            assert [event.kind for event in events] == ["overflow"]
            assert self.index.apply(worker, manager.snapshot()) == 0

    @rule(worker=WORKERS, prompt=PROMPTS, loads=st.booleans())
    def serve(self, worker, prompt, loads):
        manager = self.managers[worker]
        seq, step = manager.admit(prompt[0], **scope_of(prompt)), manager.step()
        if loads and manager.tiers:
            manager.load(seq)
            self.settle(worker)
        assert step.add(seq, seq.pending) == 0
        self.settle(worker)
        step.commit()
        manager.release(seq)
        self.settle(worker)
        self.prompts.append(prompt)

    @precondition(lambda self: len(self.prompts) % 8 == 7)
    @rule(worker=WORKERS)
    def reset(self, worker):
        self.managers[worker].reset()
        self.settle(worker)

    @invariant()
    def agrees(self):
        self.index.check()
        for prompt in self.prompts[-8:]:
            found = self.index.overlaps(prompt[0], **scope_of(prompt))
            for worker, manager in enumerate(self.managers):
                # One token more, since a manager leaves the last to be computed.
                hits = manager.lookup([*prompt[0], 0], **scope_of(prompt)).by_tier
                blocks = {tier: tokens // self.size for tier, tokens in hits.items() if tokens}
                assert found.get(worker, {}) == blocks


TestModelMachine, TestFleetMachine = ModelMachine.TestCase, FleetMachine.TestCase
TestModelMachine.settings = TestFleetMachine.settings = SHORTER

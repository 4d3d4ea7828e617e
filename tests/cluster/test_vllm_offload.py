"""vLLM's offloading connectors announce a block's hash and tokens, but not its extra keys."""

import random

import pytest
from event_rig import batch, credited, removed, stored

from kvcore.cluster import RouterIndex
from kvcore.cluster.wire import Reader, parse, scopes

TOKENS = range(12)
KEYS = {
    "plain": ({"extra_keys": [None] * 3}, {}, 3),
    "salt": ({"extra_keys": [["s"], None, None]}, {"salt": "s"}, 3),
    "top-level salt": ({"cache_salt": "s"}, {"salt": "s"}, 3),
    "adapter": ({"lora_name": "a", "extra_keys": [["a"]] * 3}, {"adapter": "a"}, 3),
    "both": (
        {"lora_name": "a", "extra_keys": [["a", "s"], ["a"], ["a"]]},
        {"salt": "s", "adapter": "a"},
        3,
    ),
    "image first": ({"extra_keys": [[["image", 0]], None, None]}, {}, 0),
    "image later": ({"extra_keys": [None, [["image", 1]], None]}, {}, 1),
    "salt, embeddings": ({"extra_keys": [["s"], None, [b"digest"]]}, {"salt": "s"}, 2),
}
SCOPES = [{}, {"salt": "s"}, {"adapter": "a"}, {"salt": "s", "adapter": "a"}]


class Follower:
    def __init__(self, **options):
        self.index, self.reader = RouterIndex(4), Reader(**options)

    def hear(self, *events):
        for event in events:
            self.index.apply("w", self.reader.read(parse(batch(event), 4)))
        self.index.check()

    def has(self, tokens=TOKENS, **scope):
        return credited(self.index, "w", tokens, **scope)


def offloaded(medium="CPU", chunk=3):
    return [
        stored([*range(at + 1, at + chunk + 1)], at or None, TOKENS[4 * at :][: 4 * chunk])
        | {"medium": medium}
        for at in range(0, 3, chunk)
    ]


@pytest.mark.parametrize("count_copies", [True, False])
@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize("order", ["GCE", "GEC", "CGE", "GXC"])
@pytest.mark.parametrize("kind", KEYS)
def test_an_offloaded_block_is_credited_only_in_its_scope(kind, order, chunk, count_copies):
    fields, scope, blocks = KEYS[kind]
    steps = {
        "G": [stored([1, 2, 3], None, TOKENS, **fields)],
        "C": offloaded(chunk=chunk),
        "E": [removed([3, 2, 1])],
        "X": [{"type": "AllBlocksCleared"}],
    }
    follower = Follower(count_copies=count_copies)
    for step in order:
        follower.hear(*steps[step])
    for other in SCOPES:
        assert follower.has(**other) == ({"host": blocks} if other == scope and blocks else {})
    follower.hear(*offloaded("STORAGE"), removed([1, 2, 3], medium="CPU"))
    for other in SCOPES:
        assert follower.has(**other) == ({"disk": blocks} if other == scope and blocks else {})
    follower.hear(removed([1, 2, 3], medium="STORAGE"))
    assert follower.index.stats().blocks == 0


def test_a_salt_is_kept_while_its_block_is_cached_and_the_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(scopes, "_RECENT", 4)
    follower, rng = Follower(), random.Random(0)
    follower.hear(stored([1, 2, 3], None, TOKENS, cache_salt="s"))
    for block in rng.sample(range(10, 10**6), 200):
        follower.hear(stored([block], None, range(4), cache_salt=str(block)), removed([block]))
    follower.hear(*offloaded(), removed([1, 2, 3]))
    assert (follower.has(salt="s"), follower.has()) == ({"host": 3}, {})
    assert len(follower.reader._scopes._scopes) <= 10


@pytest.mark.parametrize(
    ("medium", "tier"),
    [("gpu", "device"), ("cpu", "host"), ("Cpu_Pinned", "host"), ("storage", "disk"), ("X", "x")],
)
def test_a_medium_is_read_in_any_case(medium, tier):
    follower = Follower()
    follower.hear(*offloaded(medium))
    assert follower.has() == {tier: 3}
    follower.hear(removed([3], medium=medium.upper()))
    assert follower.has() == {tier: 2}


@pytest.mark.parametrize("kind", ["sliding_window", "chunked_local_attention", "mamba", "unknown"])
def test_another_kind_of_group_counts_until_one_of_full_attention_appears(kind):
    follower = Follower()
    follower.hear(stored([1, 2, 3], None, TOKENS, group_idx=0, kv_cache_spec_kind=kind))
    follower.hear(*[event | {"group_idx": 0} for event in offloaded()], removed([3], group_idx=0))
    assert follower.has() == {"device": 2, "host": 1}
    follower.hear(stored([1], None, range(4), group_idx=1, kv_cache_spec_kind="full_attention"))
    follower.hear(removed([1], group_idx=0))
    assert follower.has() == {"device": 1}

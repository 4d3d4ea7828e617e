"""Payloads, without sockets."""

import pickle
import random

import msgspec
import numpy as np
import pytest
from event_rig import batch, new_manager, removed, serve, stored
from hypothesis import given
from hypothesis import strategies as st

import kvcore
from kvcore.cluster.wire import Reader, Writer, parse, spell
from kvcore.cluster.wire.labels import unspell

TEXTS = st.lists(st.integers(0, 0x10FFFF).map(chr)).map("".join)
LABELS = ["1", b"1", 1, -5, 2**63 - 1, "", b"", "é", "\ud800", "?", "kvcore:int:1", "ab" * 32]


def plain(events):
    return [
        (e.kind, e.tier, e.hashes.tolist(), e.parent, e.start, e.tokens.tolist())
        + ((e.salt, e.adapter, e.media) if e.kind == "stored" else ())
        for e in events
    ]


def read(*payloads, **options):
    reader = Reader(**options)
    return [event for payload in payloads for event in reader.read(parse(payload, 4))]


def maps(payloads):
    return [event for payload in payloads for event in msgspec.msgpack.decode(payload)[1]]


@pytest.mark.parametrize("blocks", [1, 15, 16, 2**16 - 1, 2**16])
def test_numbers_have_the_bytes_that_msgspec_gives_them(blocks):
    edges = [2**bits + off for bits in range(65) for off in (-1, 0)][:-1]
    hashes = np.resize(np.array(edges, np.uint64), blocks)
    tokens = np.resize(np.array(edges[:63], np.int32), blocks)
    event = kvcore.CacheEvent("stored", hashes=hashes, tokens=tokens)
    (payload,) = Writer(1, max_tokens=2**20).encode([event])
    assert msgspec.msgpack.encode(msgspec.msgpack.decode(payload)) == payload
    (fields,) = maps([payload])
    assert (fields["block_hashes"], fields["token_ids"]) == (hashes.tolist(), tokens.tolist())


def test_hashes_may_be_any_integers_that_fit():
    (fields,) = maps(Writer(4).encode([kvcore.CacheEvent("removed", hashes=np.arange(1, 3))]))
    assert fields["block_hashes"] == [1, 2]
    with pytest.raises(kvcore.ArgumentError, match="an event's hash"):
        list(Writer(4).encode([kvcore.CacheEvent("removed", hashes=np.array([-1]))]))


@pytest.mark.parametrize("label", LABELS, ids=ascii)
def test_events_come_back_as_they_were_with_their_typed_labels(label):
    manager = new_manager(4, tiers=[kvcore.Tier("nvme 0", 8)])
    serve(manager, range(16), salt=label, adapter=label, media=[(5, 10, label or "x")])
    serve(manager, [7] * 12)
    events = manager.events() + manager.snapshot()
    assert {event.kind for event in events} == {"stored", "removed", "cleared"}
    assert plain(read(*Writer(4, manager.stats().tiers).encode(events))) == plain(events)


@given(TEXTS | TEXTS.map("kvcore:".__add__) | st.binary() | st.integers())
def test_a_spelling_is_text_that_stands_for_one_label(label):
    assert spell(label).encode()
    assert unspell(spell(label)) == label


def test_other_routers_find_the_scope_where_vllm_and_dynamo_put_it():
    manager = new_manager()
    serve(manager, range(16), salt="tenant", adapter="sql", media=[(9, 14, "ab" * 32)])
    head, tail = maps(Writer(4).encode(manager.events()))
    assert [(e["lora_name"], e["cache_salt"]) for e in (head, tail)] == [("sql", "tenant")] * 2
    assert head["extra_keys"] == [["sql", "tenant"], ["sql"]]
    assert tail["extra_keys"] == [["sql", ["ab" * 32, 1]], ["sql"]]
    assert tail["block_mm_infos"][0]["mm_objects"][0]["mm_hash"] == int("ab" * 8, 16)
    assert (head["parent_block_hash"], tail["parent_block_hash"]) == (None, head["block_hashes"][1])


def test_a_long_run_is_cut_into_a_chain_of_small_payloads():
    manager = new_manager()
    serve(manager, range(200), media=[(0, 3, "x")])
    (whole,) = manager.events()
    payloads = [*Writer(4, max_tokens=60).encode([whole])]
    pieces = read(*payloads)
    assert len(payloads) == 5
    assert [p.parent for p in pieces] == [0, *(p.hashes[-1] for p in pieces[:-1])]
    assert [(p.start, bool(p.media)) for p in pieces] == [(n, n == 0) for n in range(0, 50, 10)]
    assert [token for p in pieces for token in p.tokens] == [*range(200)]


def test_a_medium_of_two_tiers_loses_a_block_when_both_have():
    manager = new_manager()
    serve(manager, range(4))
    (e,) = manager.events()
    steps = [("stored", "disk"), ("stored", "store"), ("removed", "disk"), ("removed", "store")]
    events = [kvcore.CacheEvent(kind, tier, e.hashes, tokens=e.tokens) for kind, tier in steps]
    payloads = [*Writer(4, ["device", "disk", "store"]).encode(events)]
    seen = [(event["medium"], len(event["block_hashes"])) for event in maps(payloads)]
    assert seen == [("STORAGE", 1), ("STORAGE", 1), ("STORAGE", 0), ("STORAGE", 1)]
    assert [(e.kind, e.tier) for e in read(*payloads) if len(e.hashes)] == steps


def test_tiers_have_mediums_by_name_unless_told():
    tiers = ["device", "host", "disk", "hbm2"]
    events = [kvcore.CacheEvent("removed", tier) for tier in tiers]
    payloads = Writer(4, tiers, mediums={"hbm2": "CPU_PINNED"}).encode(events)
    assert [event["medium"] for event in maps(payloads)] == ["GPU", "CPU", "STORAGE", "CPU_PINNED"]


@pytest.mark.parametrize("trailing", [[], ["GPU"], ["GPU", None, None, 0, None, None, "news"]])
def test_the_array_form_of_older_releases_reads_as_the_map_form(trailing):
    old = batch(
        ["BlockStored", [5, 6], None, [*range(8)], 4, None, *trailing],
        ["BlockRemoved", [6], *trailing[:1]],
        ["AllBlocksCleared"],
    )
    new = batch(stored([5, 6], None, range(8), news=1), removed([6]), {"type": "AllBlocksCleared"})
    assert len(read(new)) == 3
    assert plain(read(old)) == plain(read(new))


def test_hashes_may_be_bytes_or_signed():
    (event,) = read(batch(stored([b"\1" * 24 + b"\0" * 7 + b"\5", -1], b"\7", range(8))))
    assert (event.hashes.tolist(), event.parent) == ([5, 2**64 - 1], 7)


@pytest.mark.parametrize(
    ("fields", "scope", "blocks"),
    [
        ({"extra_keys": [["s"], None]}, ("s", None), 2),
        ({"cache_salt": "s"}, ("s", None), 2),
        ({"lora_id": 3}, (None, 3), 2),
        ({"lora_name": "a", "extra_keys": [["a"], ["a"]]}, (None, "a"), 2),
        ({"lora_name": "a", "extra_keys": [["a", "a"], ["a"]]}, ("a", "a"), 2),
        ({"extra_keys": [["kvcore:int:1"], None]}, ("kvcore:int:1", None), 2),
        ({"extra_keys": [["s"], [["image", 1]]]}, ("s", None), 1),
        ({"extra_keys": [None, ["image"]]}, (None, None), 1),
        ({"extra_keys": [None, [b"embeddings"]]}, (None, None), 1),
    ],
)
def test_vllms_keys_give_the_scope_and_blocks_from_media_on_are_left_out(fields, scope, blocks):
    (event,) = read(batch(stored([5, 6], None, range(8), **fields)))
    assert (event.salt, event.adapter) == scope
    assert (len(event.hashes), len(event.tokens)) == (blocks, 4 * blocks)


def test_stores_that_no_lookup_could_match_are_counted():
    reader = Reader()
    image = stored([5], None, range(4), extra_keys=[[["image", 0], "salt"]])
    assert reader.read(parse(batch(image, stored([6], None, range(2), block_size=2)), 4)) == []
    assert reader.skipped == 2


@pytest.mark.parametrize(("count_copies", "removals"), [(True, [[6], [5]]), (False, [[5, 6], [5]])])
def test_a_block_of_vllms_goes_with_its_last_copy(count_copies, removals):
    twins = stored([5, 6], None, range(8)), stored([5], None, range(4))
    events = read(batch(*twins, removed([5, 6])), batch(removed([5])), count_copies=count_copies)
    assert [event.hashes.tolist() for event in events[2:]] == removals


def test_of_vllms_layer_groups_one_of_full_attention_counts():
    kinds = ["sliding_window", "full_attention", "full_attention"]
    stores = [
        stored([5], None, range(4), group_idx=group, kv_cache_spec_kind=kind)
        for group, kind in enumerate(kinds)
    ]
    others = batch(*stores, removed([5], group_idx=0), removed([5], group_idx=2))
    assert [event.kind for event in read(others) if len(event.hashes)] == ["stored"]
    assert read(others, batch(removed([5], group_idx=1)))[-1].hashes.tolist() == [5]


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\xc1",
        pickle.dumps([1.0, []]),
        b"\xdd\xff\xff\xff\xff",
        b"\x92\x01\x91" + b"\x91" * 100_000,
        batch(7),
        batch([]),
        batch({"type": "BlockMoved"}),
        batch(removed(["5"])),
        batch(stored([5], None, [0, 1, 2, -1])),
        batch(stored([5], None, [0, 1, 2, 2**31])),
        batch(stored([5], None, range(4), extra_keys=[None, None])),
        batch(stored([5], None, range(3), kvcore={"tier": "device"})),
        batch(stored([5], None, range(4), kvcore={"tier": "device"}, cache_salt="kvcore:what")),
    ],
    ids=lambda payload: str(len(payload)),
)
def test_a_malformed_payload_is_refused(payload):
    with pytest.raises(kvcore.ArgumentError, match="not a batch of KV events"):
        parse(payload, 4)


def test_a_damaged_payload_is_read_or_refused_and_nothing_else():
    manager, rng, outcomes = new_manager(), random.Random(0), set()
    serve(manager, range(12), salt=b"s", adapter="a", media=[(5, 6, 7)])
    sound = [*Writer(4).encode(manager.events()), batch(["BlockStored", [5], 4, [1] * 4, 4, 1])]
    for _ in range(3000):
        payload = bytearray(rng.choice(sound))
        for _ in range(rng.randint(1, 3)):
            payload[rng.randrange(len(payload))] = rng.randrange(256)
        try:
            outcomes.add(type(read(bytes(payload))))
        except kvcore.ArgumentError as error:
            outcomes.add(type(error))
    assert outcomes == {list, kvcore.ArgumentError}

"""A worker's stream, from its frames through a feed into a router's index.

An input is messages with `BREAK` between them. Each is a byte, which says how it comes and how far
its number is from the one expected, and then the payload.
"""

import logging

import msgspec
from event_rig import batch, new_manager, prompts, removed, serve, stored
from value_mutations import mutated

import kvcore
from kvcore.cluster import Router, RouterIndex
from kvcore.cluster.feed import Feed
from kvcore.cluster.sockets import END, to_frame
from kvcore.cluster.wire import Reader, Writer, parse

PARSER = ("kvcore.cluster.wire", "kvcore.cluster.feed", "kvcore.cluster.router")
BREAK = b"\xc1\xc1\xc1"  # no msgpack type has this marker
WORDS = [
    *(BREAK, b"\xdd\xff\xff\xff\xff", b"\xdd\x7f\xff\xff\xff", b"\xdf\x10\0\0\0", b"\x91" * 40),
    *(b"\xdb\xff\xff\xff\xf0", b"\xc6\x7f\xff\xff\xff", b"\xc9\xff\xff\xff\xff\0", b"\xc4\1x"),
    *(b"\xd6\xff\0\0\0\0", b"kvcore:int:-1", b"kvcore:int:x", b"kvcore:bytes:", b"kvcore:text:ff"),
    *(b"kvcore:text:eda080", b"kvcore:?", b"BlockStored", b"BlockRemoved", b"AllBlocksCleared"),
    *(b"CPU", b"STORAGE", b"host", b"lora_id", b"group_idx", b"kv_cache_spec_kind", b"mamba"),
]
LIVE, REPLAYED, ENDED, DISCONNECTED, TIMED_OUT, CHECKED, BAD_FRAMES = range(0, 112, 16)
JUMPS = [0, 1, -1, 5, -(2**40), 2**64]
SCOPES = [{}, {"salt": b"x", "adapter": 7}, {"salt": "s", "media": [(1, 3, "m")]}]
PROMPTS = prompts(0, 6)


def own_stream(scope):
    manager = new_manager(6, tiers=[kvcore.Tier("host", 4), kvcore.Tier("pool", 4)])
    writer = Writer(4, ["device", "host", "pool"])
    yield from writer.encode(manager.snapshot())
    for tokens in PROMPTS[:4]:
        serve(manager, tokens, **scope)
        yield from writer.encode(manager.events())


def foreign_stream():
    keys = [["lora", "salt"], ["lora"], ["lora", ["image", 0]]]
    yield batch(stored([1, 2, 3], None, range(12), lora_name="lora", extra_keys=keys))
    yield batch(stored([b"\7" * 32], 2, range(4), group_idx=1), stored([1], None, [], medium="CPU"))
    yield batch(["BlockStored", [4], None, [0] * 4, 4, 3], stored([4], None, [0] * 4, lora_id=3))
    yield batch(["BlockRemoved", [4, 2]], removed([4], group_idx=0), ["AllBlocksCleared"], time=2.0)


def seeds():
    for stream in [*map(own_stream, SCOPES), foreign_stream()]:
        payloads = list(stream)
        for ways in ([LIVE], [REPLAYED], [REPLAYED, ENDED, LIVE, CHECKED, LIVE + 1]):
            parts = zip(ways * len(payloads), payloads, strict=False)
            yield BREAK.join(bytes([way]) + payload for way, payload in parts)


def mutate(data, rng):
    parts = data.split(BREAK)
    at = rng.randrange(len(parts))
    way, payload = parts[at][:1], parts[at][1:]
    if rng.random() < 0.2:
        parts.insert(rng.randint(0, len(parts)), rng.randbytes(1) + payload)
    else:
        value = mutated(msgspec.msgpack.decode(payload), rng, WORDS)
        parts[at] = way + msgspec.msgpack.encode(value)
    return BREAK.join(parts)


class WatchedIndex(RouterIndex):
    refused = False

    def apply(self, worker, events):
        before = self.stats()
        try:
            return super().apply(worker, events)
        except kvcore.Error:
            assert self.stats() == before
            self.refused = True
            raise


def run(data):
    logging.disable()
    try:
        follow([part for part in data.split(BREAK)[:12] if part])
    finally:
        logging.disable(logging.NOTSET)


def follow(parts):
    index = WatchedIndex(4)
    index.apply("bystander", Reader().read(parse(batch(stored([1], None, [0] * 4)), 4)))
    alone = index.stats()
    ask = (lambda number: None) if parts and parts[0][0] & 0x70 else None
    feed = Feed(index, "worker", ask, max_bytes=2048, count_copies=not parts or parts[0][0] < 128)
    for part in parts:
        way, jump, payload = part[0] & 0x70, JUMPS[(part[0] & 15) % len(JUMPS)], part[1:]
        number = to_frame(min(max(feed.stats.position + jump, 0), 2**64 - 1))
        before, index.refused = index.stats(), False
        if way == REPLAYED:
            feed.replayed([b"", b"", number, payload])
        elif way == ENDED:
            feed.replayed([b"", END, b""])
        elif way == BAD_FRAMES:
            (feed.replayed if jump else feed.live)(payload.split(b"\0"))
        elif way == LIVE:
            feed.live([b"", number, payload])
            assert survives_a_round_trip(payload) or index.stats() == before
            assert not (index.refused and feed.stats.in_step)
        else:
            {DISCONNECTED: feed.disconnected, TIMED_OUT: feed.timed_out}.get(way, feed.check)()
        index.check()
    router = Router(index, ["worker", "bystander"])
    for tokens, scope in zip(PROMPTS, SCOPES, strict=False):
        assert sum(index.overlaps(tokens, **scope).get("worker", {}).values()) <= len(tokens) // 4
        router.route(tokens, **scope)
    assert index.overlaps([0] * 4)["bystander"] == {"device": 1}
    index.remove_worker("worker")
    assert index.stats() == alone


def survives_a_round_trip(payload):
    """False if it is refused."""
    try:
        events = Reader().read(parse(payload, 4))
    except kvcore.ArgumentError as error:
        assert len(str(error)) < 300
        return False
    # vLLM announces offloaded blocks without their tokens, and a manager never does.
    events = [e for e in events if e.kind != "stored" or len(e.tokens)]
    writer, reader = Writer(4, {event.tier for event in events}), Reader()
    again = [event for sent in writer.encode(events) for event in reader.read(parse(sent, 4))]
    assert [*map(plain, again)] == [*map(plain, events)]
    return True


def plain(e):
    where = e.kind, e.tier, e.hashes.tolist(), e.parent, e.start
    return *where, e.tokens.tolist(), e.salt, e.adapter, e.media

"""Our stream against vLLM's own event classes and publisher."""

import hashlib
import time

import msgspec
import peers
import pytest
import zmq
from event_rig import catch_up, credited, new_manager, prompts, serve, wait_until

import kvcore
from kvcore.cluster import RouterIndex
from kvcore.cluster.publisher import Publisher
from kvcore.cluster.subscriber import Subscriber


@pytest.fixture(scope="module")
def vllm():
    return peers.load_vllm_events()


def test_vllms_classes_decode_our_stream(vllm):
    manager, twin = (new_manager(8, tiers=[kvcore.Tier("host", 8)]) for _ in range(2))
    scopes = [{}, {"salt": b"\xff"}, {"adapter": "sql", "media": [(1, 3, "image")]}]
    publisher = Publisher(manager, topic="kv@pod@model", rank=3, interval=3600)
    with publisher, zmq.Context() as context, context.socket(zmq.SUB) as listener:
        listener.rcvtimeo = 60_000
        listener.subscribe(b"kv@")
        listener.connect(publisher.endpoint)
        wait_until(lambda: manager.reset() or not publisher.flush() or listener.poll(10))
        manager.reset()
        first = publisher.flush() - 1
        twin.reset()
        for n, tokens in enumerate(prompts(0, 40)):
            for each in (manager, twin):
                serve(each, tokens, **scopes[n % 3])
            end = publisher.flush()
        decoder, theirs, numbers = msgspec.msgpack.Decoder(vllm.KVEventBatch), [], []
        while end - 1 not in numbers:
            topic, number, payload = listener.recv_multipart()
            if (number := int.from_bytes(number, "big")) >= first:
                batch = decoder.decode(payload)
                assert (topic, batch.data_parallel_rank) == (b"kv@pod@model", 3)
                numbers.append(number)
                theirs += batch.events
    assert numbers == [*range(first, end)]
    classes = {"stored": "BlockStored", "removed": "BlockRemoved", "cleared": "AllBlocksCleared"}
    for our, their in zip(twin.events(), theirs, strict=True):
        assert type(their).__name__ == classes[our.kind]
        if our.kind != "cleared":
            assert their.block_hashes == our.hashes.tolist()
            assert their.medium == {"device": vllm.MEDIUM_GPU, "host": vllm.MEDIUM_CPU}[our.tier]
        if our.kind == "stored":
            assert (their.token_ids, their.block_size) == (our.tokens.tolist(), 4)
            assert (their.parent_block_hash, their.lora_name) == (our.parent or None, our.adapter)
    keys = {repr(e.extra_keys[0]) for e in theirs if getattr(e, "extra_keys", None)}
    assert keys == {"('kvcore:bytes:ff',)", "('sql',)", "('sql', ['image', 1])"}
    assert len({(type(e), getattr(e, "medium", None)) for e in theirs}) == 5


@pytest.mark.parametrize("as_bytes", [False, True])
def test_our_router_follows_vllms_publisher(vllm, as_bytes, monkeypatch):
    def name(block):
        digest = hashlib.sha256(block.encode()).digest()
        return digest if as_bytes else int.from_bytes(digest[-8:], "big")

    def stored(blocks, parent, tokens, medium="GPU", lora=None, keys=None):
        hashes, parent = [*map(name, blocks)], parent and name(parent)
        lora_id = lora and 1
        return vllm.BlockStored(hashes, parent, [*tokens], 4, lora_id, medium, lora, keys, 0)

    def publish(*events):
        worker.publish(vllm.KVEventBatch(time.time(), [*events]))

    # vLLM binds only to wildcard addresses unless told otherwise.
    monkeypatch.setattr(vllm.ZmqEventPublisher, "_is_bind_endpoint", lambda *_: True)
    worker = vllm.ZmqEventPublisher(0, "tcp://127.0.0.1:*", "tcp://127.0.0.1:*", topic="kv")
    index = RouterIndex(4)
    try:
        publish(stored("ab", None, range(8)), stored("c", "b", range(8, 12)))
        publish(stored("s", None, range(4), keys=[("tenant",)]), stored("t", "s", range(4, 8)))
        publish(stored("l", None, range(4), lora="sql", keys=[("sql",)]))
        publish(stored("mn", None, [9] * 8, keys=[None, (("image", 0),)]))
        with Subscriber(index, check_interval=0.05, timeout=60) as subscriber:
            endpoints = [s.last_endpoint.decode() for s in (worker._pub, worker._replay)]
            subscriber.add("vllm", *endpoints)
            catch_up(subscriber, "vllm", 4)
            scopes = [{}, {"salt": "tenant"}, {"adapter": "sql"}, {"salt": "sql"}]
            found = [credited(index, "vllm", range(16), **scope) for scope in scopes]
            assert found == [{"device": 3}, {"device": 2}, {"device": 1}, {}]
            assert credited(index, "vllm", [9] * 8) == {"device": 1}

            # A second copy of "b" comes and goes, and "c" is offloaded without its tokens.
            publish(stored("b", "a", range(4, 8)), stored("c", None, [], "CPU"))
            publish(vllm.BlockRemoved([name("c"), name("b")], "GPU", 0))
            catch_up(subscriber, "vllm", 6)
            assert credited(index, "vllm", range(16)) == {"device": 2, "host": 1}

            publish(vllm.AllBlocksCleared())
            catch_up(subscriber, "vllm", 7)
            assert index.overlaps(range(16)) == {}
            assert subscriber.stats("vllm").refused == subscriber.stats("vllm").unplaced == 0
    finally:
        worker.shutdown()

"""Traffic for a manager, and the ends of an event stream, on loopback."""

import random
import time

import msgspec
import zmq

import kvcore

ANY_PORT = "tcp://127.0.0.1:*"
PATIENCE = 60


def serve(manager, tokens, **scope):
    """Computes a prompt and leaves its whole blocks cached."""
    seq, step = manager.admit(tokens, **scope), manager.step()
    assert step.add(seq, seq.pending) == 0
    for transfer in manager.transfers():
        transfer.finish()
    step.commit()
    manager.release(seq)


def prompts(seed, count):
    """Of 1 to 6 blocks of 4, with many shared prefixes."""
    rng = random.Random(seed)
    return [
        [token for _ in range(rng.randint(1, 6)) for token in [rng.randrange(3)] * 4]
        for _ in range(count)
    ]


def new_manager(blocks=64, **options):
    return kvcore.BlockManager(blocks, 4, **{"events": 10_000, **options})


def cached(manager, tokens, **scope):
    """The leading blocks that a manager has, by tier."""
    by_tier = manager.lookup([*tokens, 0], **scope).by_tier
    return {tier: count // 4 for tier, count in by_tier.items() if count}


def credited(index, worker, tokens, **scope):
    return index.overlaps(tokens, **scope).get(worker, {})


def wait_until(condition, subscriber=None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        if subscriber is None:
            time.sleep(0.002)
        else:
            subscriber.poll(0.005)


def catch_up(subscriber, worker, position):
    def done():
        stats = subscriber.stats(worker)
        return stats.in_step and stats.position >= position

    wait_until(done, subscriber)


def stored(hashes, parent, tokens, **more):
    """One of vLLM's events, as a map."""
    return {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": 4,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        **more,
    }


def removed(hashes, **more):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **more}


def batch(*events, time=1.0):
    return msgspec.msgpack.encode([time, events, 0])


def ask_for_replay(endpoint, start):
    """The `(topic, number, payload)`s that a replay socket answers with."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, PATIENCE * 1000
        socket.connect(endpoint)
        socket.send_multipart([b"", start.to_bytes(8, "big")])
        answers = []
        while (frames := socket.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
            _, topic, number, payload = frames
            answers.append((topic, int.from_bytes(number, "big"), payload))
        return answers


class ScriptedWorker:
    """Speaks as vLLM does, but a test decides which messages get through, and when it answers."""

    def __init__(self, endpoint=ANY_PORT, replay_endpoint=ANY_PORT):
        self.context = zmq.Context()
        self.live, self.replay = self.context.socket(zmq.XPUB), self.context.socket(zmq.ROUTER)
        self.live.xpub_verbose = True
        self.live.bind(endpoint)
        self.replay.bind(replay_endpoint)
        self.endpoints = self.live.last_endpoint.decode(), self.replay.last_endpoint.decode()
        self.payloads, self.oldest, self.joined = [], 0, 0
        self.lost_in_replay = set()  # numbers, or -1 for the end; each is lost once

    def emit(self, *events, lost=False):
        self.payloads.append(batch(*events, time=time.time()))
        if not lost:
            self.send(len(self.payloads) - 1)

    def send(self, number, payload=None):
        payload = self.payloads[number] if payload is None else payload
        self.live.send_multipart([b"", number.to_bytes(8, "big"), payload])

    def answer(self):
        while self.live.poll(0):
            self.joined += self.live.recv() == b"\1"
        while self.replay.poll(0):
            client, _, start = self.replay.recv_multipart()
            first = max(self.oldest, int.from_bytes(start, "big"))
            for number, payload in [*[*enumerate(self.payloads)][first:], (-1, b"")]:
                if number in self.lost_in_replay:
                    self.lost_in_replay.remove(number)
                    continue
                frame = number.to_bytes(8, "big", signed=True)
                self.replay.send_multipart([client, b"", b"", frame, payload])

    def run_until(self, condition, subscriber):
        wait_until(lambda: self.answer() or condition(), subscriber)

    def close(self):
        self.context.destroy(linger=0)

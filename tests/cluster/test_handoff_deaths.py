"""Either side of a hand-off is killed at a seeded line. The other misses, and nothing leaks."""

import random
import signal
import sys
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from handoff_rig import LEASE, Side, pull
from kill_points import PATIENCE, PROCESSES, count_lines, start, traced, was_killed
from kv_rig import ids

from kvcore.cluster import Offer, Relay
from kvcore.storage import SharedMemory, ValkeyTier

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the pool needs Linux")
FILES = ("handoff.py", "handoff_relay.py", "handoff_rig.py", "shm.py", "valkey")
TOKENS, KILLS = ids(19), 30


@pytest.fixture(params=["pool", "store"])
def way(request, tmp_path):
    """How to connect, and what the backend would still hold once every lease had ended."""
    if request.param == "pool":
        connect = partial(SharedMemory, tmp_path / "pool", 2**16, 4096 + 128)

        def left():
            with connect(clock=lambda: time.time() + LEASE) as later:
                keys, used = [b"%d" % page for page in range(later.pages)], later.used_pages()
                later.write([(key, [key]) for key in keys])
                locked = later.has(keys).count(False)
                later.delete(keys)
                return used + locked

        return connect, left
    server = request.getfixturevalue("valkey_server")

    def left():
        lives = [server.call("PTTL", key) for key in server.call("KEYS", "*")]
        server.call("FLUSHALL")
        return sum(not 0 < life <= 1000 * LEASE for life in lives)

    return ValkeyTier(server.url, identity="model", timeout=PATIENCE).connect, left


def relay(connect, side):
    made = Relay(connect(), side.kv)
    made._stride = 2  # as with blocks of several megabytes
    return closing(made)


def send(run, connect, mail):
    with Side() as side, relay(connect, side) as sender:
        offer = side.offer(TOKENS)
        mail.write_text(offer.to_json())
        return run(sender.send, side.exporter, offer)


def receive(run, connect, mail):
    with Side() as side, relay(connect, side) as receiver:
        offer = Offer.from_json(mail.read_text())
        return run(lambda: side.finish(receiver.receive(side.importer.accept(offer))))


def plainly(work, *args):
    return work(*args)


def dying_at(line):
    return partial(traced, FILES, line, signal.SIGKILL)


def seeded(lines):
    return random.Random(0).sample(range(lines), min(lines, KILLS))


def test_a_sender_killed_in_mid_transfer(way, tmp_path):
    (connect, left), mail, arrivals = way, tmp_path / "offer", set()
    for line in seeded(send(partial(count_lines, FILES), connect, mail)):
        assert left() == 0
        assert was_killed(start(send, dying_at(line), connect, mail))
        if line % 4:  # or else nobody comes for it
            arrivals.add(receive(plainly, connect, mail))
    assert left() == 0 and 0 in arrivals and arrivals & {4, 8, 12, 16}


def test_a_receiver_killed_in_mid_transfer(way, tmp_path):
    (connect, left), mail, arrivals = way, tmp_path / "offer", set()
    assert send(plainly, connect, mail)
    for line in seeded(receive(partial(count_lines, FILES), connect, mail)):
        assert left() == 0 and send(plainly, connect, mail)
        assert was_killed(start(receive, dying_at(line), connect, mail))
        if line % 4:  # another engine takes over
            arrivals.add(receive(plainly, connect, mail))
    assert left() == 0 and {0, 16} <= arrivals


def in_file(path, empty):
    kv = np.lib.format.open_memmap(path, "w+", empty.dtype, empty.shape)
    kv[:] = empty
    return kv, kv


def export(side, link):
    link.send_bytes(side.offer(TOKENS).to_json().encode())
    assert link.poll(PATIENCE)
    link.send_bytes(bytes([side.exporter.acknowledge(link.recv_bytes().decode())]))


def take(side, link, path):
    assert link.poll(PATIENCE)
    incoming = side.importer.accept(Offer.from_json(link.recv_bytes()))
    pull(np.load(path, "r"), side, incoming)
    link.send_bytes(incoming.offer.id.encode())
    assert link.poll(PATIENCE)
    return side.finish(incoming.commit(acknowledged=link.recv_bytes() == b"\1"))


def play(role, run, link, path):
    """One side over a transport of its own. Returns its result, or None if the other has died."""
    with Side(lay_out=partial(in_file, path) if role == "export" else None) as side, link:
        try:
            return run(export, side, link) if role == "export" else run(take, side, link, path)
        except (EOFError, ConnectionError):
            side.now += LEASE
            side.exporter.expire()
            side.importer.expire()
            assert role == "export" or side.manager.lookup(TOKENS).tokens == 0
            return None


@pytest.mark.parametrize(("victim", "survivor"), [("export", "take"), ("take", "export")])
def test_a_lease_frees_the_survivor_of_a_direct_transfer(victim, survivor, tmp_path):
    def meet(role, run, other, other_run):
        ours, theirs = PROCESSES.Pipe()
        with theirs:
            process = start(play, other, other_run, theirs, tmp_path / "kv.npy")
        return play(role, run, ours, tmp_path / "kv.npy"), was_killed(process)

    assert meet("take", plainly, "export", plainly) == (16, False)
    lines, _ = meet(victim, partial(count_lines, FILES), survivor, plainly)
    for line in seeded(lines):
        assert meet(survivor, plainly, victim, dying_at(line)) == (None, True)

"""A `drop` or a `reset` on either side ends the offers that are on their way."""

import random
import time

import numpy as np
import pytest
from event_rig import wait_until
from handoff_rig import LEASE, Side, pull
from kv_rig import ids

from kvcore.cluster import Importer, Relay, drops, handoff_messages

SCOPE = {"salt": "acme", "adapter": "sql", "media": [(1, 3, "picture")]}
COVERING = {
    "salt": lambda manager: manager.drop(salt="acme"),
    "adapter": lambda manager: manager.drop(adapter="sql"),
    "both": lambda manager: manager.drop(salt="acme", adapter="sql"),
    "head": lambda manager: manager.drop(ids(4), **SCOPE),
    "prompt": lambda manager: manager.drop(ids(14), **SCOPE),
    "reset": lambda manager: manager.reset(),
}


def drop_others(manager):
    manager.drop(salt="sql")
    manager.drop(salt="acme", adapter="chat")
    manager.drop(ids(8), salt="acme")
    manager.drop(ids(8, 100), **SCOPE)


class Store:
    """A user's backend."""

    def __init__(self):
        self.values, self.before_write, self.refuses = {}, lambda: None, False

    def has(self, keys):
        return [key in self.values for key in keys]

    def read(self, keys, take):
        for index, key in enumerate(keys):
            take(index, memoryview(self.values[key]) if key in self.values else None)

    def write(self, items, ttl=None):
        self.before_write()
        self.values |= {key: b"".join(parts) for key, parts in items}

    def delete(self, keys):
        if self.refuses:
            raise OSError("busy")
        for key in keys:
            self.values.pop(key, None)

    def close(self):
        pass


@pytest.fixture
def sides():
    with Side() as prefill, Side() as decode:
        store = Store()
        prefill.relay, decode.relay = Relay(store, prefill.kv), Relay(store, decode.kv)
        yield prefill, decode, store
        prefill.relay.close()


def cached(side):
    return side.manager.lookup(ids(14), **SCOPE).tokens


@pytest.mark.parametrize("drop", COVERING.values(), ids=COVERING)
@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_the_senders_drop_leaves_nothing_for_a_relay_to_deliver(sides, drop, moment):
    prefill, decode, store = sides
    offer = prefill.offer(ids(14), **SCOPE)
    if moment == "before":
        drop(prefill.manager)
    elif moment == "during":
        store.before_write = lambda: drop(prefill.manager)
    assert prefill.relay.send(prefill.exporter, offer) == (moment == "after")
    if moment == "after":
        prefill.empty_device()
        drop(prefill.manager)
    assert not store.values
    seq = decode.relay.receive(decode.importer.accept(offer))
    assert cached(decode) == decode.finish(seq, **SCOPE) == 0


@pytest.mark.parametrize("drop", COVERING.values(), ids=COVERING)
def test_the_senders_drop_refuses_the_acknowledgement_and_frees_the_blocks(sides, drop):
    prefill, decode, _ = sides
    offer, unread = (prefill.offer(ids(14), **SCOPE) for _ in range(2))
    incoming = decode.importer.accept(offer)
    pull(prefill.kv, decode, incoming)
    drop(prefill.manager)
    assert prefill.exporter.remaining(incoming.plan) == prefill.exporter.remaining(unread) == 0
    seq = incoming.commit(acknowledged=prefill.exporter.acknowledge(offer.id))
    assert cached(decode) == decode.finish(seq, **SCOPE) == 0
    assert prefill.exporter.expire() == 1


@pytest.mark.parametrize("name", COVERING)
@pytest.mark.parametrize("moment", ["offered", "accepted", "written"])
def test_the_receivers_drop_keeps_an_older_offer_out_of_its_cache(sides, name, moment):
    prefill, decode, _ = sides

    def reach(now):
        # After a reset an importer accepts nothing at all.
        if now == ("accepted" if (name, moment) == ("reset", "offered") else moment):
            COVERING[name](decode.manager)

    offer = prefill.offer(ids(14), **SCOPE)
    reach("offered")
    incoming = decode.importer.accept(offer)
    reach("accepted")
    pull(prefill.kv, decode, incoming)
    reach("written")
    assert incoming.dropped
    seq = incoming.commit(acknowledged=prefill.exporter.acknowledge(offer.id))
    assert cached(decode) == decode.finish(seq, **SCOPE) == 0


@pytest.mark.parametrize("drop", COVERING.values(), ids=COVERING)
def test_a_new_importer_knows_of_the_drops_before_it(sides, drop):
    prefill, decode, _ = sides
    offer = prefill.offer(ids(14), **SCOPE)
    assert prefill.relay.send(prefill.exporter, offer)
    drop(decode.manager)
    importer = Importer(decode.manager, offer.identity, offer.shape)
    assert decode.finish(decode.relay.receive(importer.accept(offer)), **SCOPE) == 0


def test_earlier_drops_and_those_of_others_leave_an_offer_alone(sides):
    prefill, decode, _ = sides
    for side in (prefill, decode):
        side.manager.drop(adapter="sql")
    offer = prefill.offer(ids(14), **SCOPE)
    drop_others(prefill.manager)
    assert prefill.relay.send(prefill.exporter, offer)
    for side in (prefill, decode):
        drop_others(side.manager)
    assert decode.finish(decode.relay.receive(decode.importer.accept(offer)), **SCOPE) == 12


def test_a_drop_that_the_importer_has_forgotten_still_counts(sides, monkeypatch):
    prefill, decode, _ = sides
    monkeypatch.setattr(drops, "_KEPT", 2)
    offer = prefill.offer(ids(14), **SCOPE)
    assert prefill.relay.send(prefill.exporter, offer)
    decode.manager.drop(salt="acme")
    drop_others(decode.manager)
    assert decode.finish(decode.relay.receive(decode.importer.accept(offer)), **SCOPE) == 0


def test_an_accepted_offer_is_dropped_even_if_the_senders_clock_is_ahead(sides, monkeypatch):
    prefill, decode, _ = sides
    with monkeypatch.context() as patch:
        patch.setattr(handoff_messages, "microseconds", lambda: int(1e6 * (time.time() + 3600)))
        offer = prefill.offer(ids(14), **SCOPE)
    assert prefill.relay.send(prefill.exporter, offer)
    incoming = decode.importer.accept(offer)
    decode.manager.drop(ids(20), **SCOPE)
    assert decode.finish(decode.relay.receive(incoming), **SCOPE) == 0


def test_a_deletion_that_fails_is_tried_again(sides):
    prefill, _, store = sides
    assert prefill.relay.send(prefill.exporter, prefill.offer(ids(14), **SCOPE))
    store.refuses = True
    prefill.manager.drop(salt="acme")
    assert store.values
    store.refuses = False
    wait_until(lambda: not store.values)


def test_a_relay_forgets_offers_whose_lease_has_ended(sides):
    prefill, _, _ = sides
    for number in range(5):
        assert prefill.relay.send(prefill.exporter, prefill.offer(ids(9, number)))
        prefill.now += LEASE
    assert len(prefill.relay._sent[prefill.manager]._sent) == 1


@pytest.mark.parametrize("seed", range(20))
def test_no_transport_can_reach_a_slot_that_the_sequence_has_not_written(sides, seed):
    prefill, decode, store = sides
    rng = random.Random(seed)
    prefill.kv[:] = stale = np.float32(666)
    seq = prefill.admit(ids(rng.randint(2, 22)))
    prefill.compute(seq)
    if rng.random() < 0.5:
        seq.truncate(rng.randint(1, len(seq)))
    seq.append([7] * rng.randint(0, 3))
    offer = prefill.exporter.export(seq)
    assert 4 * len(offer.blocks) <= seq.computed < offer.computed + 4 + (not seq.pending)
    prefill.manager.release(seq)
    assert not (prefill.kv[:, :, list(offer.blocks)] == stale).any()
    assert prefill.relay.send(prefill.exporter, offer)
    assert not any(stale.tobytes() * 2 in value for value in store.values.values())
    assert decode.finish(decode.relay.receive(decode.importer.accept(offer))) == offer.computed

"""A router's index follows its workers through lost, repeated and malformed messages."""

import contextlib
import time

import pytest
from event_rig import (
    ScriptedWorker,
    batch,
    cached,
    catch_up,
    credited,
    new_manager,
    prompts,
    removed,
    serve,
    stored,
    wait_until,
)

import kvcore
from kvcore.cluster import RouterIndex
from kvcore.cluster.publisher import Publisher
from kvcore.cluster.subscriber import Subscriber

NEVER = 3600


class Scene:
    """A subscriber, and a scripted worker whose blocks are prompts of one repeated token."""

    def __init__(self, stack, replay=True, **options):
        self.stack, self.index = stack, RouterIndex(4)
        options = {"check_interval": NEVER, "timeout": NEVER, **options}
        self.subscriber = stack.enter_context(Subscriber(self.index, **options))
        self.worker = stack.enter_context(contextlib.closing(ScriptedWorker()))
        self.subscriber.add("w", *self.worker.endpoints[: 1 + replay])
        self.until(lambda: self.worker.joined and (self.stats.in_step or not replay))

    @property
    def stats(self):
        return self.subscriber.stats("w")

    @property
    def blocks(self):
        return [token for token in range(1, 20) if credited(self.index, "w", [token] * 4)]

    def store(self, *tokens, lost=False):
        for token in tokens:
            self.worker.emit(stored([token], None, [token] * 4), lost=lost)

    def until(self, condition):
        self.worker.run_until(condition, self.subscriber)

    def expect(self, *tokens):
        self.until(lambda: self.blocks == [*tokens])

    def restart(self):
        self.worker.close()
        self.worker = ScriptedWorker(*self.worker.endpoints)
        self.stack.callback(self.worker.close)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def test_a_gap_is_repaired_by_replay(stack):
    scene = Scene(stack)
    scene.store(1, 2)
    scene.worker.emit(removed([1]), lost=True)
    scene.store(3, lost=True)
    scene.store(4)
    scene.expect(2, 3, 4)
    assert (scene.stats.gaps, scene.stats.messages, scene.stats.restarts) == (1, 5, 0)


def test_a_lost_last_message_is_found_when_the_worker_is_quiet(stack):
    scene = Scene(stack, check_interval=0.02)
    scene.store(1)
    scene.expect(1)
    scene.worker.emit(removed([1]), lost=True)
    scene.expect()
    assert scene.stats.messages == 2


@pytest.mark.parametrize("replay", [True, False])
def test_a_message_that_arrives_twice_counts_once(stack, replay):
    scene = Scene(stack, replay)
    scene.store(1)
    scene.worker.send(0)
    scene.worker.emit(removed([1]))
    scene.worker.send(0)
    scene.store(2)
    scene.expect(2)
    assert (scene.stats.duplicates, scene.stats.restarts) == (2, 0)


@pytest.mark.parametrize("lost", range(6))
def test_a_restart_is_noticed_whichever_number_is_heard_first(stack, lost):
    scene = Scene(stack)
    scene.store(1, 2, 3)
    scene.expect(1, 2, 3)
    scene.restart()
    scene.store(*range(10, 10 + lost), lost=True)
    scene.until(lambda: scene.worker.joined)
    scene.store(10 + lost)
    scene.expect(*range(10, 11 + lost))
    assert scene.stats.restarts == 1


@pytest.mark.parametrize("replay", [True, False])
def test_numbering_from_0_again_is_a_restart_even_on_the_same_connection(stack, replay):
    scene = Scene(stack, replay)
    scene.store(1, 2, 3)
    scene.expect(1, 2, 3)
    scene.worker.payloads.clear()
    scene.store(10)
    scene.expect(10)
    assert (scene.stats.restarts, scene.stats.duplicates) == (1, 0)


def test_a_broken_connection_to_the_same_worker_costs_no_blocks(stack):
    scene = Scene(stack)
    scene.store(1, 2)
    scene.expect(1, 2)
    history = scene.worker.payloads
    scene.restart()
    scene.worker.payloads = history
    scene.store(3, lost=True)
    scene.expect(1, 2, 3)
    assert (scene.stats.restarts, scene.stats.messages) == (0, 3)


@pytest.mark.parametrize("replay", [True, False])
def test_after_a_gap_that_cannot_be_repaired_nothing_from_before_is_credited(stack, replay):
    scene = Scene(stack, replay)
    scene.store(1)
    scene.expect(1)
    scene.worker.emit(removed([1]), lost=True)
    scene.worker.oldest = 2
    scene.store(2)
    scene.expect(2)
    assert (scene.stats.losses, scene.stats.in_step) == (1, False)
    scene.worker.emit({"type": "AllBlocksCleared"})
    scene.until(lambda: scene.stats.in_step)


@pytest.mark.parametrize("number", [2, -1])
def test_a_replay_that_loses_a_message_is_taken_up_again(stack, number):
    scene = Scene(stack, timeout=0.3)
    scene.worker.lost_in_replay = {number}
    scene.store(1, 2, 3, lost=True)
    scene.store(4)
    scene.until(lambda: scene.blocks == [1, 2, 3, 4] and scene.stats.in_step)
    assert (scene.worker.lost_in_replay, scene.stats.losses) == (set(), 0)


def test_a_worker_that_does_not_answer_has_no_blocks_until_it_does(stack):
    scene = Scene(stack, check_interval=0.02, timeout=0.2)
    scene.store(1)
    scene.expect(1)
    wait_until(lambda: not scene.blocks, scene.subscriber)
    assert scene.stats.timeouts and not scene.stats.in_step
    scene.expect(1)


def test_malformed_and_huge_messages_are_counted_and_change_nothing(stack):
    scene = Scene(stack, max_bytes=1000)
    scene.store(1)
    for frames in ([b""], [b"", b"1", batch()], [b"", b"\xff" * 8, batch()], [b""] * 9):
        scene.worker.live.send_multipart(frames)
    scene.worker.send(2**60, b"\xc1")
    scene.worker.send(1, batch(removed([1]), 7))
    scene.worker.send(1, batch(removed([1] * 1000)))
    scene.store(2)
    scene.expect(1, 2)
    assert (scene.stats.refused, scene.stats.gaps) == (7, 0)


def test_a_malformed_message_in_the_workers_own_history_is_passed_over(stack):
    scene = Scene(stack)
    scene.store(1)
    scene.worker.emit({"type": "BlockMoved"})
    scene.store(2)
    scene.expect(1, 2)
    assert (scene.stats.position, scene.stats.losses) == (3, 0)
    scene.store(3)
    scene.expect(1, 2, 3)
    assert not scene.stats.in_step
    scene.worker.emit({"type": "AllBlocksCleared"})
    scene.until(lambda: scene.stats.in_step)


def test_a_message_too_large_to_read_costs_only_the_connection(stack, monkeypatch):
    monkeypatch.setattr("kvcore.cluster.subscriber._SLACK_BYTES", 0)
    scene = Scene(stack, max_bytes=1000, check_interval=0.02)
    scene.store(1)
    scene.worker.send(1, bytes(100_000))
    scene.until(lambda: scene.stats.disconnects)
    scene.store(2)
    scene.expect(1, 2)
    assert scene.stats.restarts == 0


def test_the_index_has_what_the_managers_have_under_churn_and_overflow(stack):
    index = RouterIndex(4)
    subscriber = stack.enter_context(Subscriber(index, check_interval=0.02))
    managers = [new_manager(16, tiers=[kvcore.Tier("host", 24)], events=n) for n in (1000, 8)]
    publishers = [stack.enter_context(Publisher(m, interval=0.001)) for m in managers]
    for worker, publisher in enumerate(publishers):
        subscriber.add(worker, publisher.endpoint, publisher.replay_endpoint)
    salts, tiers = [None, "1", b"1", 1], set()
    for turn in range(6):
        traffic = prompts(turn, 40)
        for n, tokens in enumerate(traffic):
            serve(managers[n % 2], tokens, salt=salts[n // 2 % 4])
            subscriber.poll()
        for worker, manager in enumerate(managers):
            catch_up(subscriber, worker, publishers[worker].flush())
            for tokens, salt in ((tokens, salt) for tokens in traffic for salt in salts):
                expected = cached(manager, tokens, salt=salt)
                assert credited(index, worker, tokens, salt=salt) == expected
                tiers |= {*expected}
    assert tiers == {"device", "host"} and managers[1].stats().event_overflows
    assert [subscriber.stats(worker).unplaced for worker in (0, 1)] == [0, 0]


def test_a_latecomer_gets_a_snapshot_and_follows_the_publisher_into_its_next_life(stack):
    index, manager = RouterIndex(4), new_manager()
    subscriber = stack.enter_context(Subscriber(index, check_interval=0.02, timeout=NEVER))
    with Publisher(manager, replay_messages=1) as first:
        for length in range(4, 40, 4):
            serve(manager, range(length))
            first.flush()
        subscriber.add("w", first.endpoint, first.replay_endpoint)
        catch_up(subscriber, "w", first.flush())
        assert credited(index, "w", range(40)) == {"device": 9}
        assert subscriber.stats("w").snapshots == 1
    manager = new_manager()
    serve(manager, range(8))
    stack.enter_context(Publisher(manager, first.endpoint, first.replay_endpoint))
    wait_until(lambda: credited(index, "w", range(40)) == {"device": 2}, subscriber)
    subscriber.remove("w")
    assert index.overlaps(range(40)) == {}


def test_a_worker_with_swapped_endpoints_is_retried_at_leisure_and_harms_no_other(stack):
    scene, began = Scene(stack), time.monotonic()
    scene.subscriber.add("swapped", *reversed(scene.worker.endpoints))
    scene.until(lambda: scene.subscriber.stats("swapped").disconnects == 3)
    assert time.monotonic() - began >= 0.2
    scene.store(1)
    scene.expect(1)


def test_misuse_is_refused_and_changes_nothing(stack):
    scene = Scene(stack)
    subscriber, endpoint = scene.subscriber, scene.worker.endpoints[0]
    for call, message in [
        (lambda: subscriber.add("w", endpoint), "already followed"),
        (lambda: subscriber.add("x", "5557"), "cannot connect to '5557'"),
        (lambda: subscriber.add("x", endpoint, 5558), "must be a str"),
        (lambda: subscriber.add([], endpoint), "hashable"),
        (lambda: subscriber.stats((1, [])), "hashable"),
        (lambda: subscriber.add("x", endpoint, topic="\ud800"), "UTF-8"),
        (lambda: subscriber.remove("x"), "not followed"),
        (lambda: subscriber.poll(-1), "timeout is -1"),
        (lambda: Subscriber(scene.index, max_bytes=0), "max_bytes is 0"),
    ]:
        with pytest.raises(kvcore.Error, match=message):
            call()
    scene.store(1)
    scene.expect(1)
    subscriber.close()
    with pytest.raises(kvcore.StateError, match="closed"):
        subscriber.poll()

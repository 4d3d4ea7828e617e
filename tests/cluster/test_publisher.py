"""The publisher, as a consumer with plain sockets sees it."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import zmq
from event_rig import ANY_PORT, PATIENCE, ask_for_replay, new_manager, serve, wait_until

import kvcore
from kvcore.cluster.publisher import Publisher
from kvcore.cluster.wire import Reader, parse

NEVER = 3600  # an interval that leaves publishing to `flush`


def summary(answers):
    reader = Reader()
    return [
        (number, [(event.kind, len(event.hashes)) for event in reader.read(parse(payload, 4))])
        for _, number, payload in answers
    ]


def publish_blocks(manager, publisher, tokens):
    for token in tokens:
        serve(manager, [token] * 4)
        publisher.flush()


@pytest.fixture
def open_socket():
    context, opened = zmq.Context(), []
    yield lambda kind: opened.append(context.socket(kind)) or opened[-1]
    context.destroy(linger=0)


def test_a_stream_starts_with_a_snapshot_and_goes_on_by_itself():
    manager = new_manager()
    serve(manager, range(8))
    with Publisher(manager, topic="kv@pod@model") as publisher:
        serve(manager, [9] * 4)
        wait_until(lambda: publisher.stats().messages == 2)
        answers = ask_for_replay(publisher.replay_endpoint, 0)
        assert summary(answers) == [(0, [("cleared", 0), ("stored", 2)]), (1, [("stored", 1)])]
        assert answers[0][0] == b"kv@pod@model"
        assert ask_for_replay(publisher.replay_endpoint, 1) == answers[1:]
        assert ask_for_replay(publisher.replay_endpoint, 2**64 - 1) == []


def test_an_overflow_becomes_a_snapshot():
    manager = new_manager(events=2)
    with Publisher(manager, interval=NEVER) as publisher:
        serve(manager, range(16))
        publish_blocks(manager, publisher, [8, 9])
        assert summary(ask_for_replay(publisher.replay_endpoint, 1)) == [
            (1, [("cleared", 0), ("stored", 4), ("stored", 1)]),
            (2, [("stored", 1)]),
        ]


def test_snapshots_after_overflows_take_a_tenth_of_the_time(monkeypatch):
    now, spent = [0.0], iter(range(10**6))  # each snapshot takes a second
    clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=lambda: next(spent))
    monkeypatch.setattr("kvcore.cluster.publisher.time", clock)
    manager = new_manager(events=2)

    def overflow(token, at):
        serve(manager, [token] * 16)
        now[0] = at
        for _ in range(2):  # the thread takes the events, if they are due, before it answers
            ask_for_replay(publisher.replay_endpoint, 0)
        return publisher.stats().snapshots

    with Publisher(manager) as publisher:
        assert [overflow(1, at=1), overflow(2, at=2), overflow(3, at=9)] == [2, 2, 2]
        now[0] = 10
        wait_until(lambda: publisher.stats().snapshots == 3)
        assert overflow(4, at=11) == 3
        publisher.flush()
        assert summary(ask_for_replay(publisher.replay_endpoint, 3)) == [
            (3, [("cleared", 0)] + [("stored", 4)] * 4)
        ]


@pytest.mark.parametrize("limit", [{"replay_messages": 2}, {"replay_bytes": 400}])
def test_consumers_that_are_too_far_behind_share_one_snapshot(limit):
    manager = new_manager()
    with Publisher(manager, interval=NEVER, **limit) as publisher:
        publish_blocks(manager, publisher, range(20))
        snapshot = (21, [("cleared", 0)] + [("stored", 1)] * 20)
        assert summary(ask_for_replay(publisher.replay_endpoint, 3)) == [snapshot]
        publish_blocks(manager, publisher, [50])
        later = summary(ask_for_replay(publisher.replay_endpoint, 0))
        assert later == [snapshot, (22, [("stored", 1)])]
        assert publisher.stats().snapshots == 2


def test_a_consumer_that_never_reads_holds_nothing_up(open_socket):
    manager = kvcore.BlockManager(256, 16, events=10_000)
    with Publisher(manager, interval=NEVER, replay_messages=10) as publisher:
        stalled = open_socket(zmq.SUB)
        stalled.rcvhwm, stalled.rcvbuf = 1, 1024
        stalled.subscribe(b"")
        stalled.connect(publisher.endpoint)
        wait_until(lambda: manager.reset() or not publisher.flush() or stalled.poll(0))
        first = publisher.flush()
        for turn in range(2500):  # 25 MB, and more messages than any queue on the way has room for
            serve(manager, [100_000 + turn] * 2048)
            publisher.flush()
        assert publisher.flush() == first + 2500
        assert publisher.stats().errors == 0


def test_malformed_requests_are_counted_and_the_next_is_answered(open_socket):
    with Publisher(new_manager()) as publisher:
        client = open_socket(zmq.DEALER)
        client.connect(publisher.replay_endpoint)
        for request in ([b""], [b"", b"short"], [b"x", bytes(8)], [b"", bytes(8), b""]):
            client.send_multipart(request)
        client.send_multipart([b"", bytes(8)])
        assert client.poll(PATIENCE * 1000)
        assert (publisher.stats().refused, publisher.stats().replays) == (4, 1)


def test_events_that_are_lost_as_they_are_taken_are_made_up_for_by_a_snapshot(monkeypatch):
    def lose():
        manager.events()
        raise MemoryError

    manager = new_manager()
    with Publisher(manager, interval=NEVER) as publisher:
        publisher.flush()
        serve(manager, range(8))
        with monkeypatch.context() as patch:
            patch.setattr(publisher, "_manager", SimpleNamespace(events=lose))
            with pytest.raises(MemoryError):
                publisher.flush()
        publisher.flush()
        answers = ask_for_replay(publisher.replay_endpoint, 1)
        assert summary(answers) == [(1, [("cleared", 0), ("stored", 2)])]


def test_a_failure_to_publish_is_made_up_for_by_a_snapshot(monkeypatch):
    manager = new_manager()
    with Publisher(manager) as publisher:
        with monkeypatch.context() as patch:
            patch.setattr("kvcore.cluster.wire.Writer._payload", lambda *_: 1 / 0)
            serve(manager, range(8))
            wait_until(lambda: publisher.stats().errors)
        publisher.flush()
        answers = ask_for_replay(publisher.replay_endpoint, 1)
        assert summary(answers) == [(1, [("cleared", 0), ("stored", 2)])]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endpoint": "5557"}, "cannot bind '5557'"),
        ({"replay_endpoint": 5558}, "must be a str"),
        ({"topic": b"kv"}, "must be a str"),
        ({"topic": "\ud800"}, "UTF-8"),
        ({"endpoint": "\ud800"}, "UTF-8"),
        ({"mediums": ["CPU"]}, "must be a dict"),
        ({"interval": 10**400}, "finite"),
        ({"rank": -1}, "rank is -1"),
        ({"interval": 0}, "interval is 0"),
        ({"replay_bytes": "1MB"}, "must be a number"),
        ({"mediums": {"host": "CPU"}}, "the tiers are"),
        ({"mediums": {"device": None}}, "such as 'CPU'"),
    ],
)
def test_bad_options_are_refused_and_take_no_events(options, message):
    manager = new_manager()
    serve(manager, range(4))
    with pytest.raises(kvcore.Error, match=message):
        Publisher(manager, **options)
    assert len(manager.events()) == 1


def test_a_manager_without_events_is_refused():
    with pytest.raises(kvcore.Error, match="events"):
        Publisher(kvcore.BlockManager(8, 4))


@pytest.mark.parametrize("endpoint", [None, ANY_PORT])
def test_an_endpoint_is_taken_until_the_publisher_closes(endpoint):
    first = Publisher(new_manager(), endpoint, endpoint)
    with first, pytest.raises(kvcore.ArgumentError, match="in use"):
        Publisher(new_manager(), first.endpoint)
    first.close()
    with pytest.raises(kvcore.StateError, match="closed"):
        first.flush()
    with Publisher(new_manager(), first.endpoint, first.replay_endpoint) as second:
        assert second.endpoint == first.endpoint


@pytest.mark.parametrize(
    ("module", "needs", "extra"),
    [("publisher", "zmq", "events"), ("metrics", "prometheus_client", "metrics")],
)
def test_a_missing_extra_is_named(module, needs, extra):
    code = f"import sys; sys.modules[{needs!r}] = None; import kvcore.cluster.{module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f'pip install ".[{extra}]"' in result.stderr.splitlines()[-1]

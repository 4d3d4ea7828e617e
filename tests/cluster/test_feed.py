"""A feed without sockets."""

import pytest
from event_rig import batch, stored

from kvcore.cluster import RouterIndex
from kvcore.cluster.feed import Feed
from kvcore.cluster.sockets import to_frame


@pytest.mark.parametrize(
    "payload",
    [
        batch(stored([1], None, range(4), kvcore={"tier": "device", "media": [[3, 2, "x"]]})),
        batch(*(stored([1], None, range(4), medium=f"medium{n}") for n in range(70))),
    ],
    ids=["media", "tiers"],
)
def test_a_batch_that_only_the_index_refuses_leaves_it_out_of_step(payload):
    feed = Feed(index := RouterIndex(4), "w", None, max_bytes=2**20, count_copies=True)
    feed.live([b"", to_frame(0), payload])
    assert (feed.stats.refused, feed.stats.in_step, index.stats().blocks) == (1, False, 0)
    feed.live([b"", to_frame(1), batch({"type": "AllBlocksCleared"}, time=2.0)])
    assert feed.stats.in_step


def test_a_time_that_nothing_could_follow_is_refused():
    feed = Feed(RouterIndex(4), "w", None, max_bytes=2**20, count_copies=True)
    feed.live([b"", to_frame(0), batch(time=float("inf"))])
    assert (feed.stats.refused, feed.stats.messages) == (1, 0)

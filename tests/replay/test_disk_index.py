import stat

import numpy as np
import pytest

import kvcore
from kvcore.replay import Request, Trace, replay
from kvcore.replay.disk_index import DiskIndex


def prompt(token, blocks=2, **fields):
    length = 4 * blocks + 1
    return Request(0.0, length, 1, np.array([token], np.int32), span=length, **fields)


@pytest.fixture
def run(tmp_path):
    """Replays from the folder's index and saves it. Returns the blocks that the disk served."""

    def run(*requests, blocks=20, disk=20, codec="none", model="m", form="kvcore"):
        tier = kvcore.Tier("disk", disk, {codec: 1}, persistent=True)
        manager = kvcore.BlockManager(blocks, 4, tiers=[tier])
        run.index = DiskIndex(tmp_path / "new", Trace("t", form, requests), model, manager)
        run.index.restore(manager)
        manager.check()
        hits = replay(requests, manager).hit_tokens_by_tier
        run.index.save(manager, requests)
        return hits["disk"] // 4

    return run


def test_what_only_the_device_had_is_there_after_two_restarts(run):
    assert [run(prompt(1)), run(prompt(2)), run(prompt(1), prompt(2))] == [0, 0, 4]
    assert list(run.index.path.parent.iterdir()) == [run.index.path]
    assert stat.S_IMODE(run.index.path.stat().st_mode) == 0o600


@pytest.mark.parametrize("scope", [{"salt": "a"}, {"salt": 1}, {"adapter": "a"}])
def test_a_prefix_keeps_its_scope(run, scope):
    run(prompt(1, **scope))
    assert run(prompt(1), prompt(1, salt="1")) == 0
    assert run(prompt(1, **scope)) == 2


@pytest.mark.parametrize(("first", "second"), [(5, 20), (20, 5)])
@pytest.mark.parametrize(("token", "hits"), [(1, 0), (2, 1), (3, 2), (4, 2)])
def test_a_small_disk_keeps_the_latest(run, first, second, token, hits):
    run(*map(prompt, (1, 2, 3, 4)), disk=first)
    assert run(prompt(token), disk=second) == hits


def test_the_oldest_are_first_to_go_after_a_restart(run):
    run(prompt(1), prompt(2), disk=4)
    # The second new prompt pushes the first down, where it takes the room of one old prompt.
    assert run(prompt(3), prompt(4), prompt(2), blocks=3, disk=4) == 2


def test_a_prefix_longer_than_a_later_pool_is_kept(run):
    run(prompt(1, blocks=10))
    run(prompt(2), prompt(3, blocks=2**50), blocks=3)
    assert run(prompt(1, blocks=10)) == 10


def test_repeating_a_trace_does_not_grow_the_index(run):
    run(prompt(1), prompt(1), prompt(2))
    size = run.index.path.stat().st_size
    run(prompt(1), prompt(1), prompt(2))
    assert run.index.path.stat().st_size == size


@pytest.mark.parametrize("other", [{"model": "n"}, {"codec": "int8"}])
def test_another_model_or_codec_starts_cold(run, other):
    assert [run(prompt(1)), run(prompt(1), **other), run(prompt(1), **other)] == [0, 0, 2]


def test_made_up_ids_hit_only_in_the_same_trace(run):
    run(prompt(0), prompt(1), form="Azure")
    assert run(prompt(0), prompt(1, blocks=3), form="Azure") == 0
    assert run(prompt(0), prompt(1), form="Azure") == 4


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:14] + data[15:]]
)
def test_a_damaged_index_is_a_miss_and_is_replaced(run, damage):
    run(prompt(1))
    assert not run.index.damaged
    run.index.path.write_bytes(damage(run.index.path.read_bytes()))
    assert (run(prompt(1)), run.index.damaged) == (0, True)
    assert (run(prompt(1)), run.index.damaged) == (2, False)

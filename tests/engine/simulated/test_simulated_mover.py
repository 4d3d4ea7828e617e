from dataclasses import replace

import pytest
from pytest import approx

import kvcore
from kvcore.engine.simulated import Device, Roofline, SimulatedMover, load_model
from kvcore.storage import get_codec

MODEL = load_model("llama-3.1-8b")
BLOCK = 16 * 131_072
INT4 = get_codec("int4").nbytes(MODEL.layout(16).unit)
# A block takes 1 s to or from the host, 4 s from the disk and 8 s to it.
DEVICE = Device(
    name="slow links",
    memory_gib=80,
    bandwidth_gb_per_s=1000,
    tflops=100,
    link_gb_per_s=100,
    bandwidth_efficiency=0.5,
    host_gb_per_s=2 * BLOCK / 1e9,
    host_latency_us=250_000,
    disk_read_gb_per_s=BLOCK / 4e9,
    disk_write_gb_per_s=BLOCK / 8e9,
    disk_latency_us=500_000,
)
HOST, DISK = kvcore.Tier("host", 100), kvcore.Tier("disk", 100, persistent=True)


def mover_over(*tiers, blocks=8, model=MODEL, devices=1):
    manager = kvcore.BlockManager(blocks, tiers=tiers)
    return SimulatedMover(manager, Roofline(model, replace(DEVICE, devices=devices)))


def compute(mover, token, blocks):
    seq, step = mover.manager.admit([token] * 16 * blocks), mover.manager.step()
    assert step.add(seq, seq.pending) == 0
    mover.advance()
    step.commit()
    mover.manager.release(seq)


def demote(mover, target, source="device"):
    mover.manager.demote(mover.manager.runs(source), target)
    mover.advance()


def drain(mover):
    """The seconds until each transfer has ended."""
    start, ends = mover.clock.now, []
    while mover.wait():
        ends.append(mover.clock.now - start)
    return ends


def carried(mover):
    return {name: link.carried for name, link in mover.links.by_name.items() if link.carried}


def test_a_blocking_write_delays_the_step():
    mover = mover_over(HOST)
    compute(mover, 1, blocks=8)
    compute(mover, 2, blocks=3)
    assert (mover.clock.now, mover.waited_s, mover.blocked_s) == approx((3.25, 3.25, 3.25))
    assert carried(mover) == {"device_to_host": 3 * BLOCK}


def test_a_background_write_runs_while_the_clock_moves():
    mover = mover_over(HOST)
    compute(mover, 1, blocks=2)
    demote(mover, "host")
    for now, in_flight in (2.2, 1), (2.3, 0):
        mover.clock.now = now
        mover.advance()
        assert mover.manager.stats().transfers == in_flight
    assert (mover.waited_s, mover.wait()) == (0, False)


def test_a_link_is_a_queue():
    mover = mover_over(HOST)
    compute(mover, 1, blocks=2)
    compute(mover, 2, blocks=1)
    demote(mover, "host")
    assert drain(mover) == approx([2.25, 3.5])
    assert (mover.waited_s, mover.blocked_s) == approx((3.5, 0))


def test_a_load_does_not_queue_behind_a_write():
    mover = mover_over(HOST)
    compute(mover, 1, blocks=1)
    compute(mover, 2, blocks=8)
    demote(mover, "host")
    drain(mover)
    compute(mover, 3, blocks=4)
    demote(mover, "host")
    seq = mover.manager.admit([1] * 17)
    mover.manager.load(seq)
    assert (seq.loading, drain(mover), seq.computed) == (16, approx([1.25, 4.25]), 16)


def test_the_disk_is_reached_through_the_host_at_the_pace_of_the_slower_link():
    mover = mover_over(DISK, blocks=2)
    compute(mover, 1, blocks=1)
    demote(mover, "disk")
    assert drain(mover) == approx([8.5])
    compute(mover, 2, blocks=2)
    demote(mover, "disk")
    drain(mover)
    seq = mover.manager.admit([1] * 17)
    mover.manager.load(seq)
    assert drain(mover) == approx([4.5])
    down, up = 3 * BLOCK, BLOCK
    assert carried(mover) == {
        "device_to_host": down,
        "host_to_disk": down,
        "disk_to_host": up,
        "host_to_device": up,
    }


def test_bytes_are_counted_in_the_codec_that_crosses():
    mover = mover_over(HOST, replace(DISK, codecs={"int4": 1}))
    compute(mover, 1, blocks=1)
    compute(mover, 2, blocks=8)
    demote(mover, "disk", source="host")
    assert drain(mover) == approx([0.5 + 8 * INT4 / BLOCK])
    assert carried(mover) == {"device_to_host": BLOCK, "host_to_disk": INT4}


@pytest.mark.parametrize(("model", "lanes"), [("llama-3.1-8b", 8), ("deepseek-v3", 1)])
def test_devices_load_side_by_side_unless_they_hold_copies(model, lanes):
    model = replace(load_model(model), expert_parameters=0)
    load = mover_over(HOST, model=model, devices=8).links.costs().load["host"]
    assert load == approx(model.kv_bytes_per_token / BLOCK / lanes)


def test_costs_use_the_codec_that_blocks_arrive_in():
    host = replace(HOST, codecs={"int4": INT4}, size=10 * BLOCK)
    disk = replace(DISK, codecs={"none": BLOCK, "int4": INT4}, size=100 * BLOCK)
    costs = mover_over(host, disk).links.costs()
    assert costs.load == approx({"host": INT4 / BLOCK / 16, "disk": 4 * INT4 / BLOCK / 16})
    assert costs.latency == {"host": 0.25, "disk": 0.5}
    assert costs.compute == approx(2 * MODEL.shared_parameters / 60e12)


def test_a_block_takes_as_long_as_its_groups_bytes():
    model = load_model("gemma-3-12b")
    layout = model.layout(16)
    manager = kvcore.BlockManager(60, tiers=[HOST], groups=layout.groups)
    mover = SimulatedMover(manager, Roofline(model, DEVICE))
    compute(mover, 1, 2)
    manager.demote(manager.runs(), "host")
    while mover.wait():
        pass
    assert mover.links.by_name["device_to_host"].carried == 32 * model.kv_bytes_per_token
    # Only the full layers' share grows with a prefix.
    assert mover.links.costs().load["host"] == approx(model.kv_bytes_per_token / 6 / BLOCK)
    with pytest.raises(kvcore.ArgumentError, match="not those of gemma-3-12b; give it groups="):
        mover_over(HOST, model=model)

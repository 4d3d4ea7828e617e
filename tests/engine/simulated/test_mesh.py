"""AMMA's mesh, its cubes' loads, and what `python -m bench.amma` shows."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest

import kvcore
from kvcore.engine import ProfileError, Scheduler
from kvcore.engine.simulated import load_device, load_hardware, load_model
from kvcore.engine.simulated.mesh import Line, Mesh
from kvcore.replay import WORKLOADS, simulate

ROOT = Path(__file__).parents[3]
LLAMA = load_model("llama-3.1-8b")


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("bench.amma")


def test_collectives_count_hops_and_shared_links():
    mesh = Mesh(4, bytes_per_s=1, hop_s=1000)
    group, across = mesh.tile(4)
    assert (group, across) == ((Line(2), Line(2)), (Line(2, 2), Line(2, 2)))
    assert mesh.reduce_scatter(group, 16) == 2000 + 8 + 4
    assert mesh.all_reduce(across, 16) == 2 * (4000 + 16 + 8)
    assert mesh.all_gather(mesh.whole, 16) == 6000 + 12 + 3
    assert mesh.reduce(16) == 6000 + 16
    assert mesh.all_reduce(mesh.tile(1)[0], 16) == 0


def test_the_fullest_cube_sets_the_time(bench):
    amma = bench.amma()
    assert bench.loads(amma, 21, batch=3) == [24, 15, 12, 12]
    assert amma.layer(3, [24, 15, 12, 12]).attention == pytest.approx(24 * 256 / 2750e9)


def test_a_long_context_gains_the_ratio_of_the_bandwidths(bench):
    amma, h100 = (bench.seconds(machine, 2**20) for machine in (bench.amma(), bench.h100()))
    assert h100 == pytest.approx((2**20 * 1024 + 4096 * 136 * 128) / 3350e9)
    assert h100 / amma == pytest.approx(16 * 2750 / 3350, rel=0.01)
    assert bench.joules(bench.amma(), 1) == 1440


def test_compute_saturates_at_the_intensity_of_attention(bench):
    slow, enough, more = (bench.seconds(bench.amma(cube_tflops=n), 8192) for n in (80, 88, 256))
    assert slow > enough == pytest.approx(more)


def test_reordering_saves_hops(bench):
    machines = (bench.amma(reordered=order, mesh_gb_per_s=1e7) for order in (False, True))
    hops = [machine.layer(1, [0]).collectives / 15e-9 for machine in machines]
    assert hops == pytest.approx([2 + 4 + 8 + 2, 2 + 2 + 6], rel=1e-3)


def test_a_simulation_attends_to_every_decoded_context_in_the_cubes():
    roofline, request = load_hardware(LLAMA, "amma"), WORKLOADS["chat"](1).requests[0]
    manager = kvcore.BlockManager(1000, **roofline.manager_options(1000, 16))
    result = simulate([request], Scheduler(manager), roofline)
    contexts = range(request.prompt_length + 1, request.prompt_length + request.output_length)
    assert result.attended_bytes["cubes"] == sum(contexts) * LLAMA.kv_bytes_per_token
    busy = result.energy_j["GPUs"] / 700 + result.energy_j["cubes"] / 1440
    assert busy == pytest.approx(result.duration_s - request.arrival)
    with pytest.raises(kvcore.ArgumentError, match="stripes are not those"):
        simulate([request], Scheduler(kvcore.BlockManager(1000)), roofline)


def test_what_cannot_be_striped_is_refused():
    with pytest.raises(ProfileError, match="only full attention"):
        load_hardware(load_model("gemma-3-12b"), "amma")
    with pytest.raises(ProfileError, match="multiple of 2, not 3"):
        load_hardware(LLAMA, "amma").pool_blocks(3)


@pytest.mark.parametrize(("key", "value"), [("mesh_side", 0), ("hop_ns", -1), ("reordered", 1)])
def test_a_bad_figure_is_refused(key, value):
    with pytest.raises(ProfileError, match=f"{key} is {value} but"):
        replace(load_device("amma"), **{key: value})

"""AMMA against an H100, for one layer's decode attention: `python -m bench.amma`.

Every time is modelled, at peak rates. The cubes' loads are read from a real striped manager.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

import kvcore
from kvcore.engine.simulated import MeshDevice, load_device
from kvcore.engine.simulated.mesh_attention import MeshAttention
from kvcore.engine.simulated.model_config import model_from_config

CONTEXTS = {"8K": 2**13, "64K": 2**16, "256K": 2**18, "1M": 2**20}
BLOCK_SIZE = 16
# The attention of Qwen3-235B, in FP8. Nothing else of the model counts.
ENTRIES = {
    "num_hidden_layers": 1,
    "hidden_size": 4096,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 1,
    "vocab_size": 1,
}
MODEL = replace(model_from_config(ENTRIES), value_bytes=1, layer_weight_bytes=1)
# The paper's gains in communication time over tensor parallelism: plain order, then reordered.
# They are second-hand, from public notes on it.
PAPER = {"8K": (1.3, 2.7), "256K": (10.0, 17.7), "1M": (36.8, 65.4)}


def amma(**changes: object) -> MeshAttention:
    device = replace(load_device("amma"), compute_efficiency=1, bandwidth_efficiency=1, **changes)
    assert isinstance(device, MeshDevice)
    return MeshAttention(MODEL, device)


def h100() -> MeshAttention:
    """The same formula for a mesh of one. Its 8-bit rate is twice its 16-bit rate."""
    gpu = amma().device
    return amma(
        mesh_side=1,
        cube_gb_per_s=gpu.bandwidth_gb_per_s,
        cube_tflops=2 * gpu.tflops,
        cube_watts=gpu.gpu_watts,
    )


def loads(machine: MeshAttention, context: int, batch: int) -> list[int]:
    """Of a step in which `batch` forks of one prompt decode their token number `context`."""
    manager = kvcore.BlockManager(
        context // BLOCK_SIZE + batch + 1, BLOCK_SIZE, stripes=machine.stripes
    )
    seq, step = manager.admit(np.zeros(context - 1, np.int32)), manager.step()
    step.add(seq, seq.pending)
    step.commit([0])
    step.add([seq, *(manager.fork(seq) for _ in range(batch - 1))], 1)
    return machine.loads(step)


def seconds(machine: MeshAttention, context: int, batch: int = 1) -> float:
    return sum(machine.layer(batch, loads(machine, context, batch)))


def joules(machine: MeshAttention, time: float) -> float:
    return time * machine.device.cubes * machine.device.cube_watts


def tensor_parallel_collectives(machine: MeshAttention, context: int) -> float:
    """If every cube had a slice of every head, the scores would need an all-reduce too."""
    mesh, sizes = machine.mesh, (MODEL.heads * context, MODEL.hidden_size)
    return sum(mesh.all_reduce(mesh.whole, size * MODEL.value_bytes) for size in sizes)


def against_h100() -> Iterable[Sequence[str]]:
    yield (
        "context",
        "batch",
        "H100, µs",
        "AMMA, µs",
        "faster",
        "H100, mJ",
        "AMMA, mJ",
        "less energy",
    )
    for batch in (1, 32):
        for name, context in CONTEXTS.items():
            gpu, ours = seconds(h100(), context, batch), seconds(amma(), context, batch)
            spent, saved = joules(h100(), gpu), joules(amma(), ours)
            times = f"{gpu * 1e6:,.1f}", f"{ours * 1e6:,.2f}", f"{gpu / ours:.1f}x"
            energies = f"{spent * 1e3:,.1f}", f"{saved * 1e3:,.2f}", f"{spent / saved:.1f}x"
            yield name, str(batch), *times, *energies


def saturation() -> Iterable[Sequence[str]]:
    rates = 8, 32, 64, 80, 88, 96, 128, 192, 256
    yield "TFLOPS a cube", *map(str, rates)
    for name, batch in (("8K", 1), ("1M", 1), ("8K", 32), ("1M", 32)):
        times = (seconds(amma(cube_tflops=rate), CONTEXTS[name], batch) for rate in rates)
        yield f"{name}, batch {batch}, µs", *(f"{time * 1e6:,.1f}" for time in times)


def orders() -> Iterable[Sequence[str]]:
    yield (
        *("context", "tensor parallel, µs", "plain, µs", "reordered, µs"),
        *("plain / reordered", "paper", "tensor parallel / reordered", "paper"),
    )
    for name, (their_plain, their_reordered) in PAPER.items():
        naive = tensor_parallel_collectives(amma(), CONTEXTS[name])
        plain, reordered = (
            machine.layer(1, loads(machine, CONTEXTS[name], 1)).collectives
            for machine in (amma(reordered=False), amma())
        )
        yield (
            *(name, *(f"{time * 1e6:.2f}" for time in (naive, plain, reordered))),
            *(f"{plain / reordered:.1f}x", f"{their_reordered / their_plain:.1f}x"),
            *(f"{naive / reordered:.1f}x", f"{their_reordered}x"),
        )


def main() -> None:
    print("One layer of Qwen3-235B's decode attention in FP8. All figures of ours are modelled.")
    for title, (head, *rows) in (
        ("Against an H100. The paper has 15.5x and 6.9x.", against_h100()),
        ("Where compute saturates. The paper has 96 TFLOPS.", saturation()),
        ("Communication alone, at batch 1.", orders()),
    ):
        print(f"\n{title}\n")
        for row in (head, ["---"] * len(head), *rows):
            print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()

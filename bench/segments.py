"""Cached documents in a new order: the time to first token, and the speed of the rotation."""

from __future__ import annotations

import ctypes
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import numpy as np
import torch

from bench.codecs import best_seconds
from bench.compare.machine import describe
from kvcore.engine.torch import Composition, Decoding, Engine, Runner
from kvcore.engine.torch.extractor import Extractor
from kvcore.engine.torch.loading import load_model
from kvcore.engine.torch.rotation import move_with_torch
from kvcore.storage import Pool, Rope, move_slots
from kvcore.storage.layout import DTYPES
from kvcore.storage.moves import paths

BLOCK_SIZE, PREFIX, QUESTION, BOUNDARY = 16, 32, 20, 16
SPEEDUP_TARGET = 5.0
LAYERS, KV_HEADS, HEAD_DIM = 32, 8, 128  # those of Llama 3.1 8B
ROPES = {
    "half-split": Rope.from_parameters(HEAD_DIM, {"rope_theta": 5e5}),
    "interleaved": Rope.from_parameters(HEAD_DIM, {"rope_theta": 5e5}, interleaved=True),
}

Row = dict[str, Any]


def first_tokens(
    model: Any, count: int, length: int, repeats: int, clock: Callable[[], float]
) -> Iterator[Row]:
    """Every request has the same prefix, the documents in a new order, and a new question."""
    generator = np.random.default_rng(0)

    def tokens(*shape: int) -> list[Any]:
        return generator.integers(model.config.vocab_size, size=shape).tolist()

    prefix, documents = tokens(PREFIX), tokens(count, length)
    blocks = 3 * (count * (length // BLOCK_SIZE + 1) + 4)
    full, ordinary, compressed = (
        Engine(Runner(model, blocks, BLOCK_SIZE, extractor=extractor))
        for extractor in (None, None, Extractor(model, 4))
    )
    methods = {
        "full recompute": (full, "all"),
        "naive": (ordinary, 0),
        f"boundary of {BOUNDARY}": (ordinary, BOUNDARY),
        "4x, untrained": (compressed, 0),
    }

    def ask(engine: Engine, recompute: Any, turn: int) -> Row:
        # Each turn begins with another document, so full recompute can hit only the prefix.
        order = documents[turn:] + documents[:turn][::-1]
        parts = Composition(prefix=prefix, documents=order, prompt=tokens(QUESTION))
        start = clock()
        [request] = engine.generate([parts], Decoding(max_tokens=1, recompute=recompute))
        return {
            "seconds": clock() - start,
            "hit_tokens": request.hit_tokens,
            "sequence_blocks": -(-request.jobs[0].longest // BLOCK_SIZE),
        }

    full.generate([[*prefix, 0]], Decoding(max_tokens=1))
    cold = {engine: ask(engine, 0, 0)["seconds"] for engine in (ordinary, compressed)}
    stored = {engine: engine.manager.stats().cached - PREFIX // BLOCK_SIZE for engine in cold}
    turns = [
        {name: ask(*method, turn) for name, method in methods.items()}
        for turn in range(1, repeats + 1)
    ]
    medians = {name: statistics.median(t[name]["seconds"] for t in turns) for name in methods}
    for name, (engine, _) in methods.items():
        yield turns[-1][name] | {
            "method": name,
            "seconds": medians[name],
            "speedup": medians["full recompute"] / medians[name],
            "cold_seconds": cold.get(engine),
            "segment_blocks": stored.get(engine, 0),
        }


def rotations(dtype: str, mib: int, repeats: int) -> Iterator[Row]:
    """Half of a pool moves to the other half, as 8 documents whose blocks lie anywhere."""
    block_bytes = LAYERS * 2 * BLOCK_SIZE * KV_HEADS * HEAD_DIM * DTYPES[dtype]
    half = max(1, (mib << 20) // block_bytes // 2)
    memory = np.empty(2 * half * block_bytes, np.uint8)
    kv = torch.from_numpy(memory).view(getattr(torch, dtype))
    kv = kv.view(LAYERS, 2, 2 * half, BLOCK_SIZE, KV_HEADS, HEAD_DIM)
    kv[:] = torch.randn(kv.shape[3:], generator=torch.Generator().manual_seed(0))
    blocks = np.random.default_rng(0).permutation(2 * half)
    sources, targets = (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).reshape(2, -1)
    shifts = 100 + np.arange(len(sources)) * 8 // len(sources) * 512
    # Documents seldom begin at the start of a block.
    moves = np.stack([sources, np.roll(targets, 5), shifts], axis=1)
    pool, size, address = Pool(kv), memory.size // 2, memory.ctypes.data
    for name, rope in ROPES.items():
        contenders = [
            lambda: ctypes.memmove(address + size, address, size),
            lambda rope=rope: move_slots(pool, moves, rope),
            lambda rope=rope: move_with_torch(kv, moves, rope),
        ]
        floor, ours, theirs = best_seconds(contenders, repeats)
        yield {
            "dtype": dtype,
            "rope": name,
            "gb_per_s": size / ours / 1e9,
            "over_memcpy": floor / ours,
            "over_torch": theirs / ours,
        }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--documents", type=click.IntRange(2), default=8)
@click.option("--length", type=click.IntRange(BOUNDARY + 1), default=256, help="Of a document.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Orders; the median counts.")
@click.option("--mib", type=click.IntRange(1), default=512, help="The pool for the rotation.")
@click.option("--only", type=click.Choice(["model", "kernel"]), help="By default, both.")
@click.option("--cpu-time", is_flag=True, help="Time the model in CPU seconds, on a busy machine.")
@click.option("--json", "as_json", is_flag=True)
@click.option("--check", is_flag=True, help="Exit with status 1 if the target is missed.")
def main(
    name: str,
    documents: int,
    length: int,
    repeats: int,
    mib: int,
    only: str | None,
    cpu_time: bool,
    as_json: bool,
    check: bool,
) -> None:
    if repeats >= documents:
        raise click.BadParameter(
            "each order needs a first document of its own", None, None, "--repeats"
        )
    # Once glibc has freed a block this large it keeps smaller ones, so PyTorch's temporaries do not
    # fault their pages in each time.
    np.empty(31 << 20, np.uint8)
    clock = time.process_time if cpu_time else time.perf_counter
    setup = {"model": name, "threads": torch.get_num_threads(), "path": paths()[0], **describe()}
    methods = (
        []
        if only == "kernel"
        else list(first_tokens(load_model(name), documents, length, repeats, clock))
    )
    torch.set_num_threads(1)
    kernels = [] if only == "model" else [row for d in DTYPES for row in rotations(d, mib, 5)]
    if as_json:
        click.echo(json.dumps({**setup, "first_token": methods, "rotation": kernels}))
    else:
        click.echo("{model}, float32, on {cpu} with {path}; threads: {threads}".format_map(setup))
        for row in methods:
            cold = f"; {row['cold_seconds']:.1f} s when cold" if row["cold_seconds"] else ""
            click.echo(
                "{method:15} {seconds:6.3f} s {speedup:5.1f}x  {hit_tokens:,} tokens hit; blocks: "
                "{segment_blocks} in segments, {sequence_blocks} in the sequence".format_map(row)
                + cold
            )
        for row in kernels:
            click.echo(
                "{dtype:9} {rope:12} {gb_per_s:5.1f} GB/s  {over_memcpy:.2f}x memcpy  "
                "{over_torch:.1f}x PyTorch".format_map(row)
            )
    missed = [row["method"] for row in methods[1:] if row["speedup"] < SPEEDUP_TARGET]
    if check and missed:
        raise click.ClickException(f"under {SPEEDUP_TARGET:.0f}x full recompute: {missed}")


if __name__ == "__main__":
    main()

"""Sequences held, fragmentation and speed with Gemma 3's layer groups. No KV is allocated."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import click

import kvcore
from bench.compare.machine import cpu_model
from bench.groups import capacity, fragmentation, speed
from kvcore.engine import LayerGroups
from kvcore.engine.simulated import load_model

MODELS = ("gemma-3-12b", "gemma-3-27b")
BLOCK_SIZE, CONTEXT = 16, 32_768
HELD_TARGET, LOST_TARGET = 4.0, 0.05
TOLERATED = {"never": 1.0, "over 3%": 0.03, "always": 0.0}
"""When an engine that is short of room compacts, by the share of the pool that is stranded."""


def capacity_lines(layout: LayerGroups, units: int, chunk: int) -> Iterator[str]:
    whole = units // sum(group.size for group in layout.groups)
    kept = capacity.sequences_held(kvcore.BlockManager(whole, BLOCK_SIZE), CONTEXT, chunk)
    manager = kvcore.BlockManager(units, BLOCK_SIZE, groups=layout.groups)
    held = capacity.sequences_held(manager, CONTEXT, chunk)
    yield (
        f"sequences of {CONTEXT:,} tokens: {held} with groups, {kept} keeping everything, "
        f"{held / kept:.2f}x ({_verdict(held >= HELD_TARGET * kept)} {HELD_TARGET:g}x)"
    )


def fragmentation_lines(
    layout: LayerGroups, units: int, chunk: int, steps: int, seed: int
) -> Iterator[str]:
    yield (
        f"{'compact':9}{'phase':7}{'running':>8}{'held':>7}{'lost: mean':>12}{'peak':>7}{'end':>7}"
        f"{'unfilled':>10}{'tokens':>12}{'calls':>7}{'copied blocks':>15}{'GiB':>8}"
    )
    for when, tolerated in TOLERATED.items():
        manager = kvcore.BlockManager(units, BLOCK_SIZE, groups=layout.groups)
        traffic, ends = fragmentation.Traffic(manager, CONTEXT, chunk, tolerated, seed), []
        for name in fragmentation.PHASES:
            phase = traffic.run(name, steps)
            ends.append(statistics.fmean(phase.lost[-(steps // 4) :]) / units)
            yield (
                f"{when:9}{name:7}{statistics.fmean(phase.running):8.0f}"
                f"{statistics.fmean(phase.held) / units:7.1%}"
                f"{statistics.fmean(phase.lost) / units:12.2%}{max(phase.lost) / units:7.2%}"
                f"{ends[-1]:7.2%}{phase.unfilled / units:10.2%}"
                f"{phase.tokens:12,}{phase.compactions:7,}{phase.copied_blocks:15,}"
                f"{phase.copied_units * layout.unit.nbytes / 2**30:8,.1f}"
            )
        yield (
            f"most lost in a phase's last quarter (end): {max(ends):.2%} "
            f"({_verdict(max(ends) < LOST_TARGET)} under {LOST_TARGET:.0%})"
        )


def speed_lines(layout: LayerGroups) -> Iterator[str]:
    for what, measure in (
        (f"decode step of {speed.BATCH} sequences", speed.decode_seconds),
        (f"request of {speed.PROMPT:,} new tokens", speed.request_seconds),
    ):
        one, two = (measure(groups, BLOCK_SIZE) for groups in ([kvcore.Group()], layout.groups))
        yield f"{what}: {two * 1e6:.1f} µs with two groups, {one * 1e6:.1f} µs with one"


def _verdict(met: bool) -> str:
    return "meets the target of" if met else "MISSES the target of"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "models", type=click.Choice(MODELS), multiple=True, default=MODELS)
@click.option("--gib", type=click.IntRange(16, 4096), default=96, help="Memory for KV.")
@click.option("--chunk", type=click.IntRange(16), default=8192, help="Prefilled tokens a step.")
@click.option("--steps", type=click.IntRange(4), default=4000, help="In each phase of traffic.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the lengths.")
@click.option("--only", type=click.Choice(["capacity", "fragmentation", "speed"]))
def main(
    models: tuple[str, ...], gib: int, chunk: int, steps: int, seed: int, only: str | None
) -> None:
    click.echo(f"{cpu_model()}; {gib} GiB of KV, blocks of {BLOCK_SIZE}, chunks of {chunk:,}")
    for name in models:
        layout = load_model(name).layout(BLOCK_SIZE)
        units = gib * 2**30 // layout.unit.nbytes
        groups = " + ".join(f"{len(g.layers)} {g.kind} (size {g.size})" for g in layout.groups)
        click.echo(f"\n{name}: {groups} layers, {units:,} units in slabs of {layout.slab_size}")
        parts = {
            "capacity": capacity_lines(layout, units, chunk),
            "fragmentation": fragmentation_lines(layout, units, chunk, steps, seed),
            "speed": speed_lines(layout),
        }
        for part in [only] if only else parts:
            for line in parts[part]:
                click.echo(line)


if __name__ == "__main__":
    main()

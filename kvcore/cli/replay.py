"""`kvcore replay`."""

from __future__ import annotations

import math
from dataclasses import fields, replace
from typing import Any

import click
from click.core import ParameterSource

from kvcore.cli.caches import Caches
from kvcore.cli.eviction import EvictionOption, eviction_option
from kvcore.cli.exits import Refusal
from kvcore.cli.fleets import Fleets, fleet_options, sweep_fleets
from kvcore.cli.reports import Report, report_options
from kvcore.cli.stacks import chosen_eviction, stack_options
from kvcore.cli.sweeps import Simulation, sweep_replay, sweep_simulation
from kvcore.cli.tiers import TierOption, check_tiers, tier_options
from kvcore.engine import VICTIM_POLICIES
from kvcore.engine.simulated import (
    MODEL_PRESETS,
    ModelShape,
    device_names,
    load_hardware,
    load_model,
)
from kvcore.replay import WORKLOADS, Slo, Trace, read_trace
from kvcore.replay.curves import CurvePlot
from kvcore.replay.traces.columns import RECORDED

_MAX_SIZE = 2**31 - 1
_DEFAULT_MODEL = "llama-3.1-8b"


def _pool_sizes(context: click.Context, parameter: click.Parameter, value: str | None) -> list[int]:
    if value is None:
        return []
    sizes = []
    for item in (item.strip() for item in value.split(",")):
        try:
            size = int(item)
        except ValueError:
            size = 0
        # A leading zero is the rest of a number like 50,000.
        if not 1 <= size <= _MAX_SIZE or item.startswith("0"):
            raise click.BadParameter(
                f"{item!r} is not a number of blocks from 1 to {_MAX_SIZE}; commas separate "
                "pool sizes, as in 50000,200000"
            )
        sizes.append(size)
    return sizes


def _seconds(context: click.Context, parameter: click.Parameter, value: str) -> float:
    number, per_second = (
        (value[:-2], 1000) if value.endswith("ms") else (value.removesuffix("s"), 1)
    )
    try:
        seconds = float(number) / per_second
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise click.BadParameter(f"{value!r} is not a time above 0, such as 2s or 50ms")
    return seconds


@click.command("replay")
@click.argument("path", metavar="[TRACE]", required=False)
@click.option(
    "--workload",
    type=click.Choice(list(WORKLOADS)),
    metavar="NAME",
    help=f"A generated workload in place of TRACE: {', '.join(WORKLOADS)}.",
)
@click.option(
    "--blocks",
    "pool_sizes",
    metavar="N[,N...]",
    callback=_pool_sizes,
    help="Blocks in the pool. A list replays the trace once for each size. With --model and "
    "--hardware, the default is what fits beside the weights.",
)
@click.option(
    "--block-size",
    type=click.IntRange(1, _MAX_SIZE),
    metavar="N",
    default=16,
    show_default=True,
    help="Tokens in a block.",
)
@click.option(
    "--limit", type=click.IntRange(1), metavar="N", help="Replay only the first N requests."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each result.")
@eviction_option(sweep=True)
@click.option(
    "--plot",
    "plot_path",
    metavar="FILE",
    help="Draw hit rate against capacity, a line for each policy, as .png, .svg or .pdf.",
)
@report_options
@fleet_options
@tier_options
@click.option(
    "--model",
    metavar="M",
    help=f"A config.json, or {', '.join(MODEL_PRESETS)}. Without --hardware it only gives a "
    f"block's bytes in a tier, and is {_DEFAULT_MODEL} by default.",
)
@click.option("--hardware", metavar="H", help=f"A TOML profile, or {', '.join(device_names())}.")
@click.option(
    "--devices",
    type=click.IntRange(1),
    metavar="N",
    help="Devices in tensor parallelism, in place of the profile's number.",
)
@stack_options
@click.option(
    "--rate",
    type=click.FloatRange(1e-6, 1e9),
    metavar="X",
    default=1.0,
    help="Multiply the arrival rate by X.",
)
@click.option(
    "--preemption",
    type=click.Choice(["partial", "whole"]),
    default="partial",
    show_default=True,
    help="Whether a victim loses only the missing blocks, or all that it has.",
)
@click.option(
    "--prefix-cache/--no-prefix-cache",
    default=True,
    show_default=True,
    help="Whether computed blocks stay cached.",
)
@click.option(
    "--victims",
    type=click.Choice(list(VICTIM_POLICIES)),
    default="newest",
    show_default=True,
    help="Who loses blocks first.",
)
@click.option(
    "--token-budget",
    type=click.IntRange(1, _MAX_SIZE),
    metavar="N",
    default=2048,
    show_default=True,
    help="The most tokens in a step.",
)
@click.option(
    "--max-running",
    type=click.IntRange(1, _MAX_SIZE),
    metavar="N",
    default=256,
    show_default=True,
    help="The most requests that run at once.",
)
@click.option(
    "--slo-ttft",
    "slo_ttft_s",
    metavar="TIME",
    default=f"{Slo.ttft:g}s",
    show_default=True,
    callback=_seconds,
    help="The limit on a request's time to first token. A plain number is in seconds.",
)
@click.option(
    "--slo-tpot",
    "slo_tpot_s",
    metavar="TIME",
    default=f"{Slo.tpot * 1000:g}ms",
    show_default=True,
    callback=_seconds,
    help="The limit on a request's mean time per output token.",
)
def replay_command(
    path: str | None,
    workload: str | None,
    pool_sizes: list[int],
    block_size: int,
    limit: int | None,
    as_json: bool,
    eviction: list[EvictionOption],
    plot_path: str | None,
    tiers: list[TierOption],
    disk_path: str | None,
    **simulation: Any,
) -> None:
    """Measure the hit rate on a trace, or simulate serving it.

    With --blocks alone, takes the requests one at a time in order of arrival: admits each,
    computes its prompt and releases it. With --workers, a router chooses one of several pools.

    With --model and --hardware, replays arrivals and outputs through a scheduler and reports
    throughput, latency and preemptions. Those times are modelled. The options from --devices on
    are for this form.

    Either form takes --tier. No KV is stored: --disk-path keeps only a list of what is cached, so
    that the next replay starts warm.

    TRACE is a Mooncake, Qwen-Bailian, Azure, BurstGPT, kvcore or recorded trace, plain or
    gzipped, or - for standard input. Without it or --workload, the generated chat workload is
    replayed.
    """
    fleets = Fleets(**{field.name: simulation.pop(field.name) for field in fields(Fleets)})
    fleets.check(click.get_current_context())
    report = Report(**{f.name: simulation.pop(f.name) for f in fields(Report) if f.init})
    report.prepare(click.get_current_context())
    measured = report if report.wanted else None
    check_tiers(tiers, disk_path, needs_path=False)
    if tiers and not simulation["prefix_cache"]:
        raise Refusal("--no-prefix-cache would leave the tiers empty; drop it or --tier")
    if path is not None and workload is not None:
        raise Refusal("--workload takes the place of a trace; give one or the other")
    plot = None if plot_path is None else CurvePlot(plot_path)
    # The trace is read last, since that can take long.
    if simulation["model"] is None or simulation["hardware"] is None:
        _refuse_simulation_options(click.get_current_context())
        if not pool_sizes:
            raise Refusal("give --blocks for a hit rate, or --model and --hardware to simulate")
        model = _model(_DEFAULT_MODEL if simulation["model"] is None else simulation["model"])
        if model.mixed is not None:
            model = replace(model, mixed=None)
            note = "without --hardware, every layer is counted as full attention"
            click.echo(f"Note: the model: {note}", err=True)
        caches = Caches(pool_sizes, eviction, block_size, tiers, model, disk_path)
        trace = _read(path, workload, block_size)
        if fleets.workers:
            sweep_fleets(trace, limit, caches, as_json, fleets)
            return
        results = sweep_replay(trace, limit, caches, as_json, measured)
    else:
        _refuse_foresight(eviction)
        options = Simulation(**simulation)
        model = _model(options.model)
        roofline = load_hardware(model, options.hardware, options.devices, options.without)
        eviction = chosen_eviction(eviction, roofline)
        pool_sizes = pool_sizes or [roofline.pool_blocks(block_size)]
        caches = Caches(pool_sizes, eviction, block_size, tiers, model, disk_path, roofline)
        trace = _read(path, workload, block_size)
        results = sweep_simulation(trace, limit, caches, as_json, options, roofline, measured)
    report.save()
    if plot is not None:
        plot.save(trace, results)


def _refuse_foresight(evictions: list[EvictionOption]) -> None:
    for option in evictions:
        if option.foresees:
            raise Refusal(
                f"{option.name} must know the order in which blocks are used, and in a simulation "
                "that depends on what is evicted; drop it, or --model and --hardware"
            )


def _refuse_simulation_options(context: click.Context) -> None:
    names = {field.name for field in fields(Simulation)}
    if context.params["tiers"]:
        names.remove("model")
    missing = [f"--{name}" for name in ("model", "hardware") if context.params[name] is None]
    for parameter in context.command.params:
        name = parameter.name
        if name in names and context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            flags = parameter.secondary_opts if context.params[name] is False else parameter.opts
            way = "drop it or --workers" if context.params["workers"] else None
            raise Refusal(
                f"{flags[0]} is for a simulation; {way or 'add ' + ' and '.join(missing)}"
            )


def _model(name: str) -> ModelShape:
    model = load_model(name)
    for note in model.notes:
        click.echo(f"Note: the model: {note}", err=True)
    return model


def _read(path: str | None, workload: str | None, block_size: int) -> Trace:
    trace = WORKLOADS[workload or "chat"]() if path is None else read_trace(path)
    notes, span = list(trace.notes), trace.requests[0].span
    if trace.format == RECORDED and block_size % span:
        notes.append(
            f"recorded in blocks of {span} tokens; for the same hits, give --block-size {span}"
        )
    for note in notes:
        click.echo(f"Note: {trace.name}: {note}", err=True)
    return trace

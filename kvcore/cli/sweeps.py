"""Replays a trace once for each pool size and policy, and prints the results."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Literal

import click

from kvcore.cli.caches import Cache, Caches
from kvcore.cli.progress import progress_bar, tracked
from kvcore.engine import Scheduler
from kvcore.engine.simulated import Roofline, SimulatedMover, StackedDevice
from kvcore.policy import HotCold
from kvcore.replay import ReplayResult, SimulationResult, Slo, Trace, foretell, replay, simulate
from kvcore.replay.report import Results, format_report, format_simulation_report


@dataclass(frozen=True)
class Simulation:
    """The options that only a simulation has. Its JSON repeats them under these names."""

    model: str
    hardware: str
    devices: int | None
    rate: float
    preemption: Literal["partial", "whole"]
    prefix_cache: bool
    victims: str
    token_budget: int
    max_running: int
    slo_ttft_s: float
    slo_tpot_s: float
    without: tuple[str, ...] = ()


def sweep_replay(trace: Trace, limit: int | None, caches: Caches, as_json: bool) -> Results:
    requests = trace.requests[:limit]
    results: dict[str, list[ReplayResult]] = {}
    for cache in caches.sweep(trace, requests):
        with progress_bar(str(cache), len(requests)) as progress:
            given = foretell(requests, cache.manager) if cache.eviction.foresees else requests
            result = replay(tracked(given, progress), cache.manager, cache.clock)
        results.setdefault(cache.eviction.name, []).append(result)
        if as_json:
            click.echo(json.dumps({**_fields(trace, cache, result), **caches.settings()}))
    if not as_json:
        click.echo(format_report(trace, caches.lines(), results))
    return results


def sweep_simulation(
    trace: Trace,
    limit: int | None,
    caches: Caches,
    as_json: bool,
    options: Simulation,
    roofline: Roofline,
) -> Results:
    slo = Slo(options.slo_ttft_s, options.slo_tpot_s)
    settings = {**asdict(options), "devices": roofline.device.devices, "times": "modelled"}
    requests = trace.requests[:limit]
    results: dict[str, list[SimulationResult]] = {}
    for cache in caches.sweep(trace, requests):
        scheduler = _scheduler(cache, options, roofline)
        with progress_bar(str(cache), len(requests)) as progress:
            result = simulate(
                requests,
                scheduler,
                roofline,
                rate=options.rate,
                slo=slo,
                clock=cache.clock,
                progress=progress,
            )
        results.setdefault(cache.eviction.name, []).append(result)
        if as_json:
            fields = {**_fields(trace, cache, result), **caches.settings(), **settings}
            click.echo(json.dumps(fields))
    if not as_json:
        setup = (
            f"{roofline.model.name} on {roofline.device}, arrival rate x{options.rate:g}, "
            f"{options.preemption} preemption{'' if options.prefix_cache else ', no prefix cache'}"
        )
        lines = [setup, *_stack_lines(roofline), *caches.lines()]
        click.echo(format_simulation_report(trace, lines, slo, results))
    return results


def _stack_lines(roofline: Roofline) -> list[str]:
    device = roofline.device
    if not isinstance(device, StackedDevice):
        return []
    policies = ", ".join(device.policies) or "none"
    return [f"compute stacks: {device.compute_stacks}; policies: {policies}; energy is modelled"]


def _fields(
    trace: Trace, cache: Cache, result: ReplayResult | SimulationResult
) -> dict[str, object]:
    return {"eviction": cache.eviction.name, **asdict(result), "failed": trace.failed}


def _scheduler(cache: Cache, options: Simulation, roofline: Roofline) -> Scheduler:
    manager = cache.manager
    moves = manager.tiers or manager.domains > 1
    mover = SimulatedMover(manager, roofline, cache.clock) if moves else None
    return Scheduler(
        manager,
        token_budget=options.token_budget,
        max_running=options.max_running,
        repack=lambda copies: None,
        preemption=options.preemption,
        victims=options.victims,
        prefix_cache=options.prefix_cache,
        mover=mover,
        placement=[*roofline.placement(), HotCold(costs=mover.links.costs())] if mover else None,
    )

"""TokenStack against AttAcc, beside the paper's figures: `python -m bench.tokenstack`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean

import click

import kvcore
from kvcore.cli.exits import Refusal
from kvcore.engine import Scheduler
from kvcore.engine.simulated import Clock, SimulatedMover, StackRoofline, load_device, load_model
from kvcore.engine.simulated.device import STACK_POLICIES
from kvcore.policy import HotCold
from kvcore.replay import WORKLOADS, Request, SimulationResult, Slo, read_trace, simulate

TRACES = Path(__file__).parents[2] / "shared" / "traces"
BLOCK_SIZE = 64
REQUESTS = 600
TPOT_LIMITS = {"llama-2-7b": 0.05, "llama-3.1-8b": 0.05, "llama-3.1-70b": 0.1}
TTFT_LIMITS = {"Mooncake": 10.0, "Azure": 2.0}  # Mooncake's prompts are ten times as long
ABLATED = "Mooncake", "llama-3.1-8b"
ATTAINMENT, BISECTIONS = 0.9, 5
PAPER = "1.62x", "1.70x", "-30% to -47%"
# Each changes one assumption: (the profiles that it applies to, their new figures).
VARIANTS = {
    "queries go to remote blocks": (("attacc", "tokenstack"), {"remote_in_place": True}),
    "one pass serves a KV head's queries": (("attacc", "tokenstack"), {"pim_ops_per_byte": 8}),
    "TokenStack has AttAcc's bandwidth in a stack": (("tokenstack",), {"pim_gb_per_s": 6033.6}),
    "AttAcc reads weights from all five stacks": (("attacc",), {"plain_stacks": 0}),
}
# Chosen after the results, to find what the paper's gain would take: (AttAcc's, TokenStack's).
SHORT_STEPS = {"scheduling": {"token_budget": 256}}
IN_PLACE = {"changes": {"remote_in_place": True}}
CONDITIONS = {
    "as above": ({}, {}),
    "a step has at most 256 tokens": (SHORT_STEPS, SHORT_STEPS),
    "AttAcc caches no prefixes": ({"scheduling": {"prefix_cache": False}}, {}),
    "queries go to remote blocks": (IN_PLACE, IN_PLACE),
    **{
        f"TokenStack lacks {name}": ({}, {"changes": {"policies": {*STACK_POLICIES} - {name}}})
        for name in STACK_POLICIES
    },
    "TokenStack lacks all four": ({}, {"changes": {"policies": ()}}),
}
TABLES = ("comparison", "policies", "assumptions", "conditions")


@dataclass(frozen=True)
class Setup:
    """One machine serving one model on one trace."""

    trace: str
    requests: Sequence[Request]
    model: str
    hardware: str
    changes: dict[str, object] = field(default_factory=dict)
    """To the profile."""
    scheduling: dict[str, object] = field(default_factory=dict)

    def serve(self, per_second: float) -> SimulationResult:
        device = replace(load_device(self.hardware), **self.changes)
        roofline, clock = StackRoofline(load_model(self.model), device), Clock()
        blocks = roofline.pool_blocks(BLOCK_SIZE)
        options = roofline.manager_options(blocks, BLOCK_SIZE)
        manager = kvcore.BlockManager(
            blocks, BLOCK_SIZE, eviction=roofline.eviction, clock=clock, **options
        )
        mover = SimulatedMover(manager, roofline, clock)
        placement = [*roofline.placement(), HotCold(costs=mover.links.costs())]
        scheduler = Scheduler(manager, mover=mover, placement=placement, **self.scheduling)
        rate = per_second * self.requests[-1].arrival / len(self.requests)
        slo = Slo(TTFT_LIMITS.get(self.trace, Slo.ttft), TPOT_LIMITS[self.model])
        result = simulate(self.requests, scheduler, roofline, rate=rate, slo=slo)
        if result.too_big or scheduler.placement.errors:
            raise Refusal(f"{self.hardware} skipped a request of {self.trace}, or a policy failed")
        return result

    @cached_property
    def saturated(self) -> SimulationResult:
        """With every request waiting from the start."""
        return self.serve(1e9)

    @property
    def throughput(self) -> float:
        return self.saturated.output_tokens_per_s

    @property
    def energy(self) -> float:
        """Millijoules for an output token."""
        return sum(self.saturated.energy_j.values()) / self.saturated.output_tokens * 1e3

    @cached_property
    def capacity(self) -> float:
        """The requests a second at which attainment falls to `ATTAINMENT`.

        It bisects up to 1.25 times the saturated rate, doubles that for as long as no rate has
        failed, and interpolates in the last interval. It is NaN if a quarter of the first range
        is already too much, or if the trace is too short for any rate to fail.
        """
        if self.saturated.slo_attainment >= ATTAINMENT:
            return math.nan
        low, high, at_low, at_high = 0.0, 1.25 * self.saturated.requests_per_s, 1.0, None
        while at_high is None:
            for done in range(BISECTIONS):
                if done == 2 and not low:
                    return math.nan
                middle = (low + high) / 2
                if (attained := self.serve(middle).slo_attainment) >= ATTAINMENT:
                    low, at_low = middle, attained
                else:
                    high, at_high = middle, attained
            high *= 2 if at_high is None else 1
        return low + (high - low) * (at_low - ATTAINMENT) / (at_low - at_high)

    @property
    def remote(self) -> float:
        """The share of decode attention's KV that was not in the row's home stack."""
        read = self.saturated.attended_bytes
        return read["other stack"] / max(1, read["other stack"] + read["home stack"])


Pair = tuple[Setup, Setup]
"""AttAcc, and then TokenStack."""


def table(title: str, header: str, rows: Iterable[Sequence[str]]) -> None:
    """Prints Markdown, a row as soon as it is known."""
    click.echo(f"\n{title} (modelled)\n\n| {header} |\n|{' --- |' * (header.count('|') + 1)}")
    for row in rows:
        click.echo(f"| {' | '.join('-' if 'nan' in cell else cell for cell in row)} |")


def ratios(base: Setup, new: Setup) -> tuple[float, float, float]:
    return new.throughput / base.throughput, new.capacity / base.capacity, new.energy / base.energy


def mean_of_known(values: Iterable[float]) -> float:
    known = [value for value in values if not math.isnan(value)]
    return geometric_mean(known) if known else math.nan


def comparison(pairs: Sequence[Pair]) -> Iterable[Sequence[str]]:
    for base, new in pairs:
        throughput, capacity, energy = ratios(base, new)
        yield (
            base.trace,
            base.model,
            f"{base.throughput:,.0f} / {new.throughput:,.0f}, {throughput:.2f}x",
            f"{base.capacity:.2f} / {new.capacity:.2f}, {capacity:.2f}x",
            f"{base.energy:,.0f} / {new.energy:,.0f}, {energy - 1:+.0%}",
        )
    columns = zip(*(ratios(*pair) for pair in pairs), strict=True)
    throughput, capacity, energy = map(mean_of_known, columns)
    yield "geometric mean", "", f"{throughput:.2f}x", f"{capacity:.2f}x", f"{energy - 1:+.0%}"
    yield "the paper", "", *PAPER


def causes(pairs: Sequence[Pair]) -> Iterable[Sequence[str]]:
    for pair in pairs:
        results = [setup.saturated for setup in pair]
        weights = (r.energy_j["weights"] / sum(r.energy_j.values()) for r in results)
        yield (
            pair[0].trace,
            pair[0].model,
            " / ".join(f"{r.blocks * r.block_size / 1e3:,.0f}k" for r in results),
            " / ".join(f"{r.output_tokens / r.steps:.0f}" for r in results),
            " / ".join(f"{r.hit_rate:.1%}" for r in results),
            " / ".join(f"{setup.remote:.0%}" for setup in pair),
            " / ".join(f"{share:.0%}" for share in weights),
        )


def ablation(base: Setup, full: Setup) -> Iterable[Sequence[str]]:
    """Adds the policies one by one. In brackets is the change from the row above."""
    before = base
    for count, name in enumerate(("the layers alone", *(f"+ {p}" for p in STACK_POLICIES))):
        policies = STACK_POLICIES[:count]
        setup = (
            full if policies == STACK_POLICIES else replace(full, changes={"policies": policies})
        )
        steps = zip(ratios(base, setup), ratios(before, setup), strict=True)
        cells = (f"{so_far:.3f}x ({step - 1:+.1%})" for so_far, step in steps)
        yield name, *cells, f"{setup.saturated.hit_rate:.1%}", f"{setup.remote:.0%}"
        before = setup


def sensitivity(pairs: Sequence[Pair]) -> Iterable[Sequence[str]]:
    for name, (profiles, changes) in {"as above": ((), {}), **VARIANTS}.items():
        varied = [
            [replace(s, changes=changes) if s.hardware in profiles else s for s in pair]
            for pair in pairs
        ]
        throughput = geometric_mean(new.throughput / base.throughput for base, new in varied)
        energy = geometric_mean(new.energy / base.energy for base, new in varied)
        yield name, f"{throughput:.2f}x", f"{energy - 1:+.0%}"


def conditions(pairs: Sequence[Pair]) -> Iterable[Sequence[str]]:
    for name, options in CONDITIONS.items():
        cells = []
        for pair in pairs:
            base, new = (
                replace(setup, **own) if own else setup
                for setup, own in zip(pair, options, strict=True)
            )
            cells.append(
                f"{new.throughput / base.throughput:.2f}x, {new.energy / base.energy - 1:+.0%}"
            )
        yield name, *cells
    yield "TokenStack's hit rate", *(f"{new.saturated.hit_rate:.0%}" for _, new in pairs)


@click.command()
@click.option("--mooncake", default=str(TRACES / "mooncake_conversation.jsonl"), metavar="TRACE")
@click.option("--azure", default=str(TRACES / "azure_conversation.csv"), metavar="TRACE")
@click.option("--limit", type=click.IntRange(2), default=REQUESTS, help="Requests of each trace.")
@click.option("--only", type=click.Choice(TABLES), multiple=True, help="Print only these tables.")
def main(mooncake: str, azure: str, limit: int, only: Sequence[str]) -> None:
    """Prints the tables of bench/tokenstack.md."""
    try:
        paths = {"Mooncake": mooncake, "Azure": azure}
        traces = {name: read_trace(path).requests[:limit] for name, path in paths.items()}
    except kvcore.Error as error:
        raise Refusal(f"{error}; give the traces with --mooncake and --azure") from None
    for name, requests in traces.items():
        if not requests[-1].arrival:
            raise Refusal(f"those requests of {name} all arrive at once; raise --limit")

    def pair(name: str, requests: Sequence[Request], model: str) -> Pair:
        return Setup(name, requests, model, "attacc"), Setup(name, requests, model, "tokenstack")

    pairs = {(name, m): pair(name, traces[name], m) for name in traces for m in TPOT_LIMITS}
    every, wanted, (trace, model) = list(pairs.values()), only or TABLES, ABLATED
    if "comparison" in wanted:
        table(
            "AttAcc / TokenStack",
            "trace | model | output tokens/s | SLO capacity, requests/s | mJ an output token",
            comparison(every),
        )
        table(
            "Under full load, AttAcc / TokenStack",
            "trace | model | pool, tokens | output tokens a step | hit rate | remote KV "
            "| weights' share of energy",
            causes(every),
        )
    if "policies" in wanted:
        table(
            f"Each policy's share, against AttAcc, for {model} on {trace}",
            "TokenStack with | throughput | SLO capacity | energy | hit rate | remote KV",
            ablation(*pairs[ABLATED]),
        )
    if "assumptions" in wanted:
        table("Other assumptions, geometric means", "if | throughput | energy", sensitivity(every))
    if "conditions" in wanted:
        chat = pair("chat", WORKLOADS["chat"](limit).requests[:limit], model)
        table(
            f"Other conditions: throughput and energy against AttAcc, for {model}",
            f"if | {' | '.join(traces)} | generated chat",
            conditions([*(pairs[name, model] for name in traces), chat]),
        )


if __name__ == "__main__":
    main()

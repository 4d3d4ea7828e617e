"""What limits a run and what to change, by fixed rules from its figures."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kvcore.replay.cache_result import CacheResult
from kvcore.replay.measure import serving_watch as causes
from kvcore.replay.measure.figures import Finding, Section, written
from kvcore.replay.measure.time_sections import GOOD_ATTAINMENT
from kvcore.replay.measure.trace_sections import ENOUGH
from kvcore.replay.simulation import SimulationResult
from kvcore.replay.wording import counted

_NOTABLE = 0.02
_SELDOM_READ = 0.05
_MORE_MEMORY = "Raise --blocks, add --devices, or lower the load."
_FIXED_TIERS = "Add --devices, or try other --hardware: its layers set the sizes of the tiers."
_SMALLER_TRANSFERS = "Move fewer bytes with a codec, as in --tier host=64GiB:int8"
_EVICTED = (
    "Running requests, copies in several tiers or the policy cost the difference. Add room "
    "with {}, or compare policies with --eviction lru,adaptive."
)
_IF_POOL_IS_LARGEST = {
    "too_big": "The pool takes all the memory there is. Add --devices, or try other --hardware.",
    **dict.fromkeys(("memory", "preemption"), "Add --devices, or lower the load."),
    **dict.fromkeys(("transfers", "stalls"), f"{_SMALLER_TRANSFERS}."),
    "eviction": _EVICTED.format("--tier"),
}
_BY_CAUSE = {
    causes.MEMORY: ("memory", "Device memory limits latency", _MORE_MEMORY),
    causes.PREEMPTED: ("preemption", "Preemption limits latency", _MORE_MEMORY),
    causes.SLOTS: ("batch", "The batch size limits latency", "Raise --max-running."),
    causes.BUDGET: (
        "prefill",
        "Prefill throughput limits latency",
        "Raise the hit rate or --token-budget, add --devices, or lower the load.",
    ),
    causes.PREFILL: (
        "prompt",
        "Long prompts limit latency",
        "Add --devices or faster --hardware, or raise --token-budget.",
    ),
    causes.STEP: ("step", "The length of a step limits latency", "Lower --token-budget."),
    causes.MIXED: ("interference", "Prefills slow decoding down", "Lower --token-budget."),
    causes.DECODE: (
        "decode",
        "The speed of decoding limits latency",
        "Lower --max-running, or add --devices or faster --hardware.",
    ),
    causes.TRANSFERS: (
        "transfers",
        "Transfers limit latency",
        f"{_SMALLER_TRANSFERS}, or raise --blocks.",
    ),
}


class _Figures:
    def __init__(self, sections: Mapping[str, Section]) -> None:
        self.sections = sections

    def __call__(self, section: str, name: str) -> float:
        """0 for one that the run does not have."""
        figure = self.sections[section].figures.get(name)
        return (figure and figure.value) or 0


def findings(
    sections: Mapping[str, Section],
    result: CacheResult,
    prefix_cache: bool = True,
    fixed_tiers: bool = False,
    spare_blocks: float = math.inf,
) -> list[Finding]:
    """Faults first, then what is in order. There is always at least one."""
    figure = _Figures(sections)
    found = list(_faults(result))
    fine = []
    if isinstance(result, SimulationResult) and result.requests > result.too_big:
        served = result.slo_attainment * result.requests / (result.requests - result.too_big)
        if served < GOOD_ATTAINMENT:
            found.append(_missed_slo(figure, result))
        elif not result.too_big:
            fine.append(_met_slo(figure, result))
    if result.prompt_tokens:
        hits = _hits(figure, result, prefix_cache, spare_blocks)
        (fine if hits.code in ("sharing", "no_reuse") else found).append(hits)
    found += _tiers(figure, result)
    if spare_blocks <= 0:
        found = [replace(x, change=_IF_POOL_IS_LARGEST.get(x.code, x.change)) for x in found]
    if fixed_tiers:
        found = [
            replace(each, change=_FIXED_TIERS) if "--tier" in each.change else each
            for each in found
            if each.code != "idle_tier"
        ]
    return found + fine


def _faults(result: CacheResult) -> Iterator[Finding]:
    if result.too_big:
        yield Finding(
            "too_big",
            "Some requests do not fit the pool",
            f"{result.too_big:,} of {result.requests:,} need more than its {result.blocks:,} "
            "blocks, and were skipped.",
            "Raise --blocks.",
        )
    if result.policy_errors:
        yield Finding(
            "policy_errors",
            "The eviction policy failed",
            f"It raised or returned nonsense {counted(result.policy_errors, 'time')}, so these "
            "figures are not its own.",
            "Fix its score method.",
        )


def _missed_slo(figure: _Figures, result: SimulationResult) -> Finding:
    first = result.ttft_attainment <= result.tpot_attainment
    chart = figure.sections["tail"].charts["ttft" if first else "tpot"]
    cause, slowest = chart.categories[0], chart.series[0].y
    code, limit, change = _BY_CAUSE[cause]
    if load := figure("latency", "highest_load"):
        change += f" The SLO holds at {written(load, 'times')} this load."
    evidence = (
        f"As modelled, {result.slo_attainment:.1%} of requests meet the SLO. The slowest 1% take "
        f"{written(sum(slowest), 'seconds')} {'to their first token' if first else 'a token'}, and "
        f'the largest part of that, {slowest[0] / sum(slowest):.0%}, is "{cause}".'
    )
    return Finding(code, limit, evidence, change)


def _met_slo(figure: _Figures, result: SimulationResult) -> Finding:
    load = figure("latency", "highest_load")
    tried = figure.sections["latency"].charts["slo_attainment"].series[0].x
    if higher := [x for x in tried if x > load * 1.000001]:
        change = (
            f"Add capacity before the load reaches {written(higher[0], 'times')} this one, where "
            "it is missed."
        )
    else:
        change = f"Nothing, up to {written(load, 'times')} this load. Try higher --loads."
    cause = figure.sections["tail"].charts["ttft"].categories[0]
    evidence = (
        f"As modelled, {result.slo_attainment:.1%} of requests are within it. The P99 of the first "
        f'token is {written(result.ttft_p99_s, "seconds")}, and its largest part is "{cause}".'
    )
    return Finding("slo_met", "This set-up meets the SLO", evidence, change)


def _hits(
    figure: _Figures, result: CacheResult, prefix_cache: bool, spare_blocks: float
) -> Finding:
    ceiling, rate = figure("capacity", "ceiling"), result.hit_rate
    have, need = int(figure("capacity", "blocks")), int(figure("capacity", "blocks_needed"))
    evidence = f"{rate:.1%} of prompt tokens hit, and {ceiling:.1%} would if nothing were evicted."
    if need:
        evidence += f" LRU gets {ENOUGH:.0%} of those with {counted(need, 'block')}; "
        evidence += f"this run has {have:,}."
    if ceiling < _NOTABLE:
        return Finding(
            "no_reuse",
            "The trace has next to nothing to reuse",
            f"Even a cache that never evicts would hit only {ceiling:.1%} of prompt tokens.",
            "Size the pool for running requests alone. If the trace has only lengths, record one "
            "that shows sharing, with kvcore.replay.Recorder.",
        )
    if not prefix_cache:
        return Finding("no_cache", "The prefix cache is off", evidence, "Drop --no-prefix-cache.")
    if rate >= ENOUGH * ceiling:
        change = "More cache gains little. To hit more, put what prompts share at their start."
        if 0 < need < have / 2:
            change += f" For hits alone, {counted(need, 'block')} would do."
        return Finding("sharing", "What prompts share limits the hit rate", evidence, change)
    if need > have:
        if have > result.blocks:
            change = f"Grow the largest --tier to about {need:,} blocks, or give it a codec."
        elif need - have > spare_blocks:
            change = f"The hardware has no room for that many. Add --tier host={need}."
        else:
            change = f"Raise --blocks to {need:,}, or add --tier host={need}."
        change += " At this size, compare policies with --eviction lru,adaptive."
        return Finding("capacity", "Cache capacity limits the hit rate", evidence, change)
    return Finding(
        "eviction",
        "Blocks are evicted before they are reused",
        evidence,
        _EVICTED.format("--blocks or --tier"),
    )


def _tiers(figure: _Figures, result: CacheResult) -> Iterator[Finding]:
    if (share := figure("synchronization", "wait_share")) > _NOTABLE:
        evidence = f"As modelled, they waited for {share:.1%} of the run."
        yield Finding(
            "stalls", "Steps wait for transfers", evidence, _BY_CAUSE[causes.TRANSFERS][2]
        )
    for name in list(result.hit_tokens_by_tier)[1:]:
        read, wrote = (figure("remote_access", f"{name}_{x}_blocks") for x in ("read", "written"))
        if read < _SELDOM_READ * wrote:
            yield Finding(
                "idle_tier",
                f"The {name} tier is seldom read",
                f"It took {counted(round(wrote), 'block')} and gave back {read:,.0f}.",
                "Drop it, unless a larger one would reach the reuse distances of this trace.",
            )

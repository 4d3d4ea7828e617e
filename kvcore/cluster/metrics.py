"""A manager's counters, for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from kvcore import BlockManager
from kvcore.errors import ArgumentError, ArgumentTypeError
from kvcore.extras import require
from kvcore.storage import Mover

require("metrics", "prometheus_client")

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric  # noqa: E402
from prometheus_client.registry import Collector  # noqa: E402

__all__ = ["CacheCollector"]

# Each row is a metric's name, its help, and the field of `Stats` or `TierStats` that it shows.
# A name that ends in "_total" is a counter's.
_OF_CACHE = (
    ("requests_total", "Sequences admitted.", "admitted"),
    ("prompt_tokens_total", "Tokens in admitted prompts.", "prompt_tokens"),
    ("hit_tokens_total", "Prompt tokens that were cached, in any tier.", "hit_tokens"),
    ("resumed_tokens_total", "Tokens that sequences gained by resuming.", "resumed_tokens"),
    ("trimmed_tokens_total", "Computed tokens taken from live sequences.", "trimmed_tokens"),
    ("copied_blocks_total", "Shared blocks copied before a write.", "copied_blocks"),
    ("resets_total", "Times that all cached KV was forgotten.", "resets"),
    ("event_overflows_total", "Times that the queue of events overflowed.", "event_overflows"),
    ("policy_errors_total", "Times that an eviction policy failed.", "policy_errors"),
    ("sequences", "Live sequences.", "sequences"),
    ("pinned_blocks", "Blocks that pins hold.", "pinned_blocks"),
)
_OF_TIER = (
    ("tier_capacity_blocks", "Blocks that the tier has room for.", "capacity"),
    ("tier_free_blocks", "Blocks that hold nothing.", "free"),
    ("tier_cached_blocks", "Blocks that can be hit or evicted.", "cached"),
    ("tier_held_blocks", "Blocks that sequences, steps, transfers or pins hold.", "held"),
    ("tier_transfers", "Unfinished transfers that hold blocks of the tier.", "transfers"),
    ("tier_hit_tokens_total", "Prompt tokens that were hit in the tier.", "first_hit_tokens"),
    ("tier_evicted_blocks_total", "Blocks evicted from the tier.", "evicted_blocks"),
    ("tier_written_blocks_total", "Blocks that transfers wrote to the tier.", "written_blocks"),
    ("tier_read_blocks_total", "Blocks that transfers read from the tier.", "read_blocks"),
    ("tier_failed_blocks_total", "Blocks whose transfer failed.", "failed_blocks"),
)


class CacheCollector(Collector):
    """Reports one manager, or several by name. It reads `stats()` when scraped, and only then.

    Give a manager's `Mover` in its place to report outages of the shared tiers too.

    Names of caches and tiers are label values, never part of a metric's name, so any text will do.
    """

    def __init__(self, managers: BlockManager | Mover | Mapping[str, BlockManager | Mover]) -> None:
        named = dict(managers) if isinstance(managers, Mapping) else {"default": managers}
        for name, manager in named.items():
            if not isinstance(name, str) or not isinstance(manager, BlockManager | Mover):
                raise ArgumentTypeError(
                    f"got {manager!r} as {name!r}, but managers must be a BlockManager or a Mover, "
                    "or map names (str) to them"
                )
            if name.encode(errors="replace").decode() != name:
                raise ArgumentError(f"the name {name!r} cannot be written in UTF-8")
        self._movers = {name: it for name, it in named.items() if isinstance(it, Mover)}
        self._managers = {
            name: it.manager if isinstance(it, Mover) else it for name, it in named.items()
        }
        self._highest: dict[tuple[str, ...], int] = {}

    def collect(self) -> Iterator[Metric]:
        caches = {name: manager.stats() for name, manager in self._managers.items()}
        for name, text, field in _OF_CACHE:
            family = _family(name, text, "cache")
            for cache, stats in caches.items():
                self._add(family, (cache,), getattr(stats, field))
            yield family
        for name, text, field in _OF_TIER:
            family = _family(name, text, "cache", "tier")
            for cache, stats in caches.items():
                for tier, counters in stats.tiers.items():
                    self._add(family, (cache, tier), getattr(counters, field))
            yield family
        # In an outage no transfer is planned, so none of the manager's counters shows it.
        probes = _family("failed_probes_total", "Probes that got no answer.", "cache")
        reachable = _family("tier_reachable", "0 while a shared tier is out.", "cache", "tier")
        for cache, mover in self._movers.items():
            probes.add_metric([cache], mover.failed_probes)
            for tier, store in mover.storage.shared.items():
                reachable.add_metric([cache, tier], store.outage is None)
        yield from (family for family in (probes, reachable) if family.samples)

    def describe(self) -> Iterator[Metric]:
        """Lets a registry refuse a second collector, whose series would clash with these."""
        return self.collect()

    def _add(
        self, family: CounterMetricFamily | GaugeMetricFamily, labels: tuple[str, ...], value: int
    ) -> None:
        """A sequence that is trimmed before its first row takes back some of its hit. Prometheus
        would read that as a restart, so a counter stands still until it has caught up."""
        if family.type == "counter":
            series = (family.name, *labels)
            value = self._highest[series] = max(value, self._highest.get(series, 0))
        family.add_metric(labels, value)


def _family(name: str, text: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"kvcore_{name}", text, labels=labels)

"""Chooses a worker for a request, weighing what each has cached against how busy it is."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvcore.cluster.checks import check_count, check_number, check_type, check_worker
from kvcore.cluster.process_lock import ProcessLock
from kvcore.cluster.replication import Replication, Replicator
from kvcore.cluster.router import RouterIndex
from kvcore.errors import ArgumentError, ArgumentTypeError, StateError

if TYPE_CHECKING:
    from kvcore._core import _Label, _Media

Worker = TypeVar("Worker", bound=Hashable)

MAX_LOAD_RATIO = 1.15
_CREDITS = {"device": 1.0, "host": 0.75, "pool": 0.75}
_OTHER_CREDIT = 0.25
_LOAD_WEIGHT = 0.02
_SAMPLED_TOKENS = 64
_REPLICATION = Replication()


@dataclass(frozen=True, slots=True)
class Route(Generic[Worker]):
    """Where a request goes."""

    worker: Worker
    overlap: dict[str, int]
    """The prompt's leading blocks that it has, by tier."""
    work: float
    """The tokens that the request adds to its load."""
    source: Worker | None = None
    """If this makes a copy of a hot prefix: a worker that has it, for engines that can fetch."""


class Router(Generic[Worker]):
    """Sends each request where `work + load_weight * load` is least. Thread-safe.

    A request's work on a worker is its tokens, less credit for those that are cached there. A
    worker's load is the work lately sent to it, unless `route` is told better.

    Args:
        index: What the workers hold. The caller feeds it their events.
        workers: Their names in the index.
        max_load_ratio: A request may not take a worker beyond this multiple of the mean load. If
            it would take each beyond, it goes where the load ends up least. One that copies a
            hot prefix need only find its worker within the limit. None sets no limit.
        load_weight: The tokens of overlap that are given up for one token less of load.
        credits: The share of a token's work that a hit saves, by tier. It is 1 for "device", 0.75
            for "host" and "pool" and 0.25 for any other, unless given here.
        half_life: Load fades by half in this many requests for each worker.
        replication: Bounds on copies of hot prefixes. With None, only the limit spreads one.
    """

    def __init__(
        self,
        index: RouterIndex,
        workers: Iterable[Worker] = (),
        *,
        max_load_ratio: float | None = MAX_LOAD_RATIO,
        load_weight: float = _LOAD_WEIGHT,
        credits: Mapping[str, float] | None = None,
        half_life: float = 256,
        replication: Replication | None = _REPLICATION,
    ) -> None:
        check_type("index", index, RouterIndex, "a RouterIndex")
        check_type("credits", credits, Mapping | None, "a dict from tier to share")
        check_type("replication", replication, Replication | None, "a Replication or None")
        if isinstance(workers, str | bytes) or not isinstance(workers, Iterable):
            raise ArgumentTypeError(f"workers is {workers!r} but must be a list of names")
        self.index = index
        self._max_load_ratio = (
            None if max_load_ratio is None else check_number("max_load_ratio", max_load_ratio, 1)
        )
        self._load_weight = check_number("load_weight", load_weight, 0)
        self._half_life = check_number("half_life", half_life, 1)
        self._credits = _CREDITS | {
            tier: check_number(f"credits[{tier!r}]", credit, 0, 1)
            for tier, credit in (credits or {}).items()
        }
        self._replicator = Replicator(replication or _REPLICATION)
        self._replicates = replication is not None
        self._loads: dict[Worker, float] = {}
        self._lock = ProcessLock()
        for worker in workers:
            self.add_worker(worker)

    @property
    def loads(self) -> dict[Worker, float]:
        """Each worker's recent work, in tokens."""
        with self._lock():
            return dict(self._loads)

    def add_worker(self, worker: Worker) -> None:
        """It starts with the mean load, lest it get every new prompt until it has caught up."""
        check_worker(worker)
        with self._lock():
            self._loads.setdefault(worker, sum(self._loads.values()) / max(len(self._loads), 1))

    def remove_worker(self, worker: Worker) -> None:
        """Routes nothing more to it, and has the index forget it."""
        self.index.remove_worker(worker)
        with self._lock():
            self._loads.pop(worker, None)
            self._replicator.forget(worker)

    def route(
        self,
        tokens: Sequence[int] | NDArray[np.integer[Any]],
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        output_tokens: int = 0,
        loads: Mapping[Worker, float] | None = None,
    ) -> Route[Worker]:
        """Chooses a worker, and adds the request's work to its load.

        Args:
            tokens, salt, adapter, media: As for `BlockManager.admit`.
            output_tokens: How many it is expected to generate. They count as work.
            loads: The caller's own measure in tokens, such as what is queued and running, in place
                of the router's. Only the workers in it are considered. Among those to which it
                gives the same load, the router's own measure decides.
        """
        if not hasattr(tokens, "__len__"):
            raise ArgumentTypeError(f"tokens must be a list or array, not {type(tokens).__name__}")
        overlaps = self.index.overlaps(tokens, salt=salt, adapter=adapter, media=media)
        length = len(tokens) + check_count("output_tokens", output_tokens, 0)
        with self._lock():
            busy = self._loads if loads is None else self._checked(loads)
            if not busy:
                raise StateError("there is no worker to route to; add one with add_worker")
            work = {worker: self._work(length, overlaps.get(worker)) for worker in busy}
            blocks = {w: sum(overlaps[w].values()) for w in busy if w in overlaps}
            shared = max(blocks.values(), default=0) * self.index.block_size
            counts = shared >= self._replicator.bounds.min_tokens
            prefix = _sample(tokens, shared, salt, adapter) if counts else None
            self._replicator.observe(prefix, len(tokens))
            worker, copies = self._choose(busy, self._load_weight, work, blocks)
            if loads is not None and not copies:
                # Otherwise an idle fleet would send all to the first that cached a shared prefix.
                tied = {w: self._loads[w] for w, load in busy.items() if load == busy[worker]}
                if len(tied) > 1:
                    weight = min(self._load_weight, _LOAD_WEIGHT)
                    worker, copies = self._choose(tied, weight, work, blocks)
            source = None
            if copies and self._replicates:
                source = self._lightest(_holders(blocks), busy)
            self._charge(worker, work[worker])
        return Route(worker, overlaps.get(worker, {}), work[worker], source)

    def _checked(self, loads: Mapping[Worker, float]) -> dict[Worker, float]:
        check_type("loads", loads, Mapping, "a dict from worker to tokens")
        if not loads:
            raise ArgumentError("loads is empty, but must name the workers to choose from")
        for worker in loads:
            if worker not in self._loads:
                raise ArgumentError(f"loads names {worker!r}, which is no worker; add it first")
        return {worker: check_number("a load", load, 0) for worker, load in loads.items()}

    def _work(self, length: int, overlap: dict[str, int] | None) -> float:
        saved = 0.0
        for tier, blocks in (overlap or {}).items():
            saved += blocks * self._credits.get(tier, _OTHER_CREDIT)
        return max(length - saved * self.index.block_size, 1.0)

    def _choose(
        self,
        busy: dict[Worker, float],
        weight: float,
        work: dict[Worker, float],
        blocks: dict[Worker, int],
    ) -> tuple[Worker, bool]:
        """One of the workers in `busy`, and whether it is to make a copy of a hot prefix."""
        least, limit = min(map(work.__getitem__, busy)), math.inf
        if self._max_load_ratio is not None:
            limit = self._max_load_ratio * (sum(busy.values()) + least) / len(busy)
        after = {worker: load + work[worker] for worker, load in busy.items()}
        reach = max(limit, min(after.values()))
        allowed = [worker for worker, load in after.items() if load <= reach]
        if self._replicator.is_hot():
            replicas = self._replicator.replicas(set(_holders(blocks)))
            if others := [worker for worker in busy if worker not in replicas]:
                target = self._lightest(others, busy)
                lightest = min((busy[w] for w in busy if w in replicas), default=math.inf)
                # Only the cost of the copy keeps this request from being within the limit.
                is_stuck = reach > limit and busy[target] + least <= limit < lightest + least
                if is_stuck or self._is_earned(busy, target, len(replicas), lightest):
                    missing = (max(blocks.values()) - blocks.get(target, 0)) * self.index.block_size
                    if self._replicator.copy(target, missing):
                        return target, True
            if self._replicates and len(replicas) >= self._replicator.bounds.max_copies:
                allowed = [worker for worker in allowed if worker in replicas] or allowed
        return min(allowed, key=lambda w: (work[w] + weight * busy[w], busy[w])), False

    def _lightest(self, workers: list[Worker], busy: dict[Worker, float]) -> Worker:
        return min(workers, key=lambda worker: (busy[worker], self._loads[worker]))

    def _is_earned(
        self, busy: dict[Worker, float], target: Worker, replicas: int, lightest: float
    ) -> bool:
        """Is a hot prefix worth a copy on `target`? `lightest` is the least load of a replica."""
        if not self._replicates:
            return False
        if (ratio := self._max_load_ratio) is not None:
            if busy[target] * len(busy) > ratio * sum(busy.values()):
                return False
            # A limit on the busiest alone would leave the last few workers idle.
            if lightest > ratio * busy[target] and self._replicator.crowds(replicas, len(busy)):
                return True
        return self._replicator.has_earned(replicas, len(busy))

    def _charge(self, worker: Worker, work: float) -> None:
        kept = 0.5 ** (1 / (self._half_life * len(self._loads)))
        self._loads = {name: load * kept for name, load in self._loads.items()}
        self._loads[worker] += work


def _holders(blocks: dict[Worker, int]) -> list[Worker]:
    """The workers with the longest overlap."""
    most = max(blocks.values())
    return [worker for worker, count in blocks.items() if count == most]


def _sample(tokens: Any, length: int, salt: object, adapter: object) -> int:
    """Tells prefixes apart well enough to count them, at a cost that does not grow with them."""
    last = np.asarray(tokens[max(length - _SAMPLED_TOKENS, 0) : length], np.int32)
    return hash((salt, adapter, length, last.tobytes()))

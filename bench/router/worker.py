"""One contender's process: `python -m bench.router.worker JOB`. It writes JOB's `result`.

Only the index's own calls are timed. Making lists, `CacheEvent`s and Dynamo's JSON is not.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from time import perf_counter_ns as now

import numpy as np

from kvcore import CacheEvent
from kvcore.cluster import RouterIndex

from ..compare import heap
from ..compare.drivers import Tokens
from ..compare.worker import OFFLINE, REHEARSAL_REQUESTS, versions
from .script import BLOCK_SIZE, Arrival, Event, read

PEER_FOLDER = Path(sys.prefix, "interop")  # where the Makefile installs Dynamo


class Kvcore:
    def __init__(self, *, lists: bool) -> None:
        self.index = RouterIndex(BLOCK_SIZE)
        self.given = np.ndarray.tolist if lists else np.asarray

    def look_up(self, prompt: Tokens) -> tuple[int, dict[int, int]]:
        tokens = self.given(prompt)
        start = now()
        found = self.index.overlaps(tokens)
        return now() - start, {worker: tiers["device"] for worker, tiers in found.items()}

    def apply(self, worker: int, events: Sequence[Event]) -> int:
        batch = [
            CacheEvent("removed", hashes=self.given(event.hashes))
            if event.tokens is None
            else CacheEvent(
                "stored",
                hashes=self.given(event.hashes),
                parent=event.parent,
                tokens=self.given(event.tokens),
            )
            for event in events
        ]
        start = now()
        self.index.apply(worker, batch)
        return now() - start


class Dynamo:
    def __init__(self) -> None:
        sys.path.append(str(PEER_FOLDER))
        from dynamo._core import RadixTree, compute_block_hash_for_seq

        self.tree, self.hash, self.sent = RadixTree(), compute_block_hash_for_seq, 0

    def look_up(self, prompt: Tokens) -> tuple[int, dict[int, int]]:
        tokens = prompt.tolist()
        start = now()
        scores = self.tree.find_matches(self.hash(tokens, BLOCK_SIZE)).scores
        return now() - start, {worker: blocks for (worker, _), blocks in scores.items()}

    def apply(self, worker: int, events: Sequence[Event]) -> int:
        elapsed = 0
        for event in events:
            hashes = event.hashes.tolist()
            if event.tokens is None:
                data = {"removed": {"block_hashes": hashes}}
            else:
                tokens = event.tokens.tolist()
                start = now()
                own = self.hash(tokens, BLOCK_SIZE)
                elapsed += now() - start
                pairs = zip(hashes, own, strict=True)
                blocks = [{"block_hash": block, "tokens_hash": local} for block, local in pairs]
                data = {"stored": {"parent_hash": event.parent or None, "blocks": blocks}}
            self.sent += 1
            body = json.dumps({"event_id": self.sent, "data": data}, separators=(",", ":")).encode()
            start = now()
            self.tree.apply_event(worker, body)
            elapsed += now() - start
        return elapsed


CONTENDERS = {
    "kvcore, arrays": partial(Kvcore, lists=False),
    "kvcore, lists": partial(Kvcore, lists=True),
    "Dynamo": Dynamo,
}


def measure(index: Kvcore | Dynamo, arrivals: Sequence[Arrival]) -> dict[str, float]:
    lookups, applying = [], 0
    for number, arrival in enumerate(arrivals):
        elapsed, found = index.look_up(arrival.prompt)
        if found != arrival.overlaps:
            raise RuntimeError(f"request {number}: {found}, but the caches have {arrival.overlaps}")
        lookups.append(elapsed / 1000)
        applying += index.apply(arrival.worker, arrival.events)
    blocks = sum(len(event.hashes) for arrival in arrivals for event in arrival.events)
    return {
        "events, ns per block": applying / max(blocks, 1),
        "lookup, mean µs": float(np.mean(lookups)),
        "lookup, median µs": float(np.median(lookups)),
        "lookup, P99 µs": float(np.percentile(lookups, 99)),
    }


def main(job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    os.environ.update(OFFLINE)
    if job["core"] is not None:
        os.sched_setaffinity(0, {job["core"]})
    make, figures = CONTENDERS[job["contender"]], {}
    with np.load(job["prompts"]) as saved:
        prompts = np.split(saved["tokens"], saved["ends"][:-1])
    for name, path in job["scripts"].items():
        arrivals = list(read(prompts, path))
        measure(make(), arrivals[:REHEARSAL_REQUESTS])
        heap.settle()
        figures |= {f"{name}: {row}": value for row, value in measure(make(), arrivals).items()}
    reply = {"figures": figures, "versions": versions(["ai-dynamo-runtime"])}
    Path(job["result"]).write_text(json.dumps(reply))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

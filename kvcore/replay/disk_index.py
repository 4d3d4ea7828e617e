"""What a replay's disk tier holds, kept in a file so that the next replay starts warm."""

from __future__ import annotations

import gzip
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import kvcore
from kvcore.engine.simulated.links import stored_codec
from kvcore.limits import MAX_GZIP_RATIO, MAX_INDEX_IDS, MAX_REQUEST_TOKENS
from kvcore.output_file import replacing
from kvcore.replay.request import Request, Trace
from kvcore.replay.traces import columns
from kvcore.replay.traces.text import open_lines

_VERSION = 1
INDEX_FILES = "replay-*.jsonl.gz"


class DiskIndex:
    """The cached prefixes, as compact as in the trace, the latest first. It has no KV.

    `manager` is any manager like those that it will serve; its last tier is the disk.

    Attributes:
        path: Its file, whose name depends on all that must match for a hit.
        damaged: Was there a file that could not be used?
    """

    def __init__(
        self, folder: str | os.PathLike[str], trace: Trace, model: str, manager: kvcore.BlockManager
    ) -> None:
        self._tier, self._block_size = manager.tiers[-1], manager.block_size
        self._codec = stored_codec(manager.tiers, self._tier)
        self._heading = _line(
            {
                "kvcore_replay_index": _VERSION,
                "model": model,
                "block_size": self._block_size,
                "codec": self._codec,
                "ids": _vocabulary(trace),
            }
        )
        name = INDEX_FILES.replace("*", hashlib.sha256(self._heading.encode()).hexdigest()[:32])
        self.path, self.damaged = Path(folder).expanduser() / name, False
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()  # fail now, not after the replay
        except OSError as error:
            raise kvcore.ArgumentError(
                f"cannot keep the disk tier's index in {os.fspath(folder)!r} ({error.strerror}); "
                "give a folder that you can write to"
            ) from error
        self._prefixes = self._read(manager)

    def restore(self, manager: kvcore.BlockManager) -> int:
        """Puts the prefixes in a new manager's disk tier. Returns how many blocks that is."""
        # The latest are first to take the room, and then last to be touched.
        for prefix in reversed(self._place(manager, self._prefixes)):
            self._tell(manager, prefix, start=prefix.prompt_length // self._block_size)
        return manager.stats().tiers[self._tier.name].cached

    def save(self, manager: kvcore.BlockManager, requests: Sequence[Request]) -> None:
        """Keeps what any tier has cached after `requests`; the latest, if not all of it fits."""
        pool_tokens = manager.max_length
        served = [r for r in reversed(requests) if r.prompt_length <= pool_tokens]
        prefixes = self._place(self._empty(manager), _cached(manager, served + self._prefixes))
        text = (self._heading + "".join(map(_row, prefixes))).encode()
        packed = gzip.compress(text, 1, mtime=0)
        if 2 * len(text) > MAX_GZIP_RATIO * len(packed):  # the reader could take it for a bomb
            packed = gzip.compress(text, 0, mtime=0)
        with replacing(self.path, private=True) as part:  # Prompts are in it.
            part.write_bytes(packed)

    def _read(self, manager: kvcore.BlockManager) -> list[Request]:
        """Keeps only what the tier has room for, however long the file is. Placing a prefix also
        has the manager check its ids and its scope."""
        try:
            with open_lines(self.path) as (lines, _):
                if next(lines, None) != (1, self._heading):
                    raise ValueError("it is another index")
                prefixes = (_prefix(line) for _, line in lines)
                return self._place(self._empty(manager), prefixes)
        except (ValueError, TypeError, OverflowError, RecursionError):
            self.damaged = os.path.lexists(self.path)
            return []

    def _empty(self, manager: kvcore.BlockManager) -> kvcore.BlockManager:
        return kvcore.BlockManager(manager.num_blocks, self._block_size, tiers=[self._tier])

    def _place(self, manager: kvcore.BlockManager, prefixes: Iterable[Request]) -> list[Request]:
        """Returns those that added a block, each cut to what the tier had room for."""
        placed = []
        for prefix in prefixes:
            if len(new := np.flatnonzero(self._tell(manager, prefix, start=0) >= 0)):
                placed.append(_head(prefix, (int(new[-1]) + 1) * self._block_size))
        return placed

    def _tell(self, manager: kvcore.BlockManager, prefix: Request, start: int) -> np.ndarray:
        fidelity = "exact" if self._codec == "none" else "quantized"
        tokens, marks = manager.prefix(prefix.tokens(), salt=prefix.salt, adapter=prefix.adapter)
        return manager.restore(self._tier.name, tokens, marks, start, self._codec, fidelity)[0]


def _line(value: object) -> str:
    return json.dumps(value, separators=(",", ":")) + "\n"


def _row(prefix: Request) -> str:
    length = min(prefix.prompt_length, MAX_REQUEST_TOKENS, MAX_INDEX_IDS * prefix.span)
    ids = _head(prefix, length).ids.tolist()
    return _line([length, min(prefix.span, length), prefix.salt, prefix.adapter, ids])


def _prefix(line: str) -> Request:
    length, span, salt, adapter, ids = json.loads(line)
    if not (
        set(map(type, [length, span, *ids])) == {int}
        and 1 <= span <= length <= MAX_REQUEST_TOKENS
        and len(ids) == -(-length // span)
    ):
        raise ValueError("the lengths do not agree")
    return Request(0, length, 0, np.array(ids, np.int32), span, salt=salt, adapter=adapter)


def _cached(manager: kvcore.BlockManager, requests: Iterable[Request]) -> Iterator[Request]:
    for request in requests:
        if (answer := request.output_tokens) is not None:
            ids = np.concatenate([request.tokens(), answer])
            request = replace(request, prompt_length=len(ids), ids=ids, span=1, output_ids=None)
        # A lookup leaves the last token out.
        tokens = np.append(request.tokens(), np.int32(0))
        match = manager.lookup(tokens, salt=request.salt, adapter=request.adapter)
        if length := sum(match.by_tier.values()):
            yield _head(request, length)


def _head(request: Request, length: int) -> Request:
    ids = request.ids[: -(-length // request.span)].copy()  # a view would keep the rest alive
    return replace(request, prompt_length=length, ids=ids)


def _vocabulary(trace: Trace) -> str:
    """Names what the token ids mean. Most formats' ids are made up while their file is read."""
    if trace.format == columns.KVCORE:
        return trace.format
    digest = hashlib.sha256(trace.format.encode())
    for request in trace.requests:
        digest.update(
            request.prompt_length.to_bytes(8, "little") + request.ids.astype("<i4").tobytes()
        )
    return digest.hexdigest()

"""A tier that several engines read and write at once."""

from __future__ import annotations

import base64
import itertools
import math
import time
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np
from numpy.typing import NDArray

import kvcore
from kvcore.storage import keys
from kvcore.storage.backend import Backend, Breaker, Buffer
from kvcore.storage.codecs import Codec
from kvcore.storage.device import Device
from kvcore.storage.identity import describe
from kvcore.storage.layout import BlockShape
from kvcore.storage.record import FIDELITIES, Header, RecordError, stretches
from kvcore.storage.tier import Store, TierSpec

_VIEW_BLOCKS = 2**16
_BATCH_BYTES = 4 * 2**20
_LONGEST_SECONDS = 10**9


@dataclass(frozen=True, kw_only=True)
class SharedTier(TierSpec):
    """`nbytes` or `blocks` is optional, and bounds only how much of the backend this engine keeps
    track of at a time. What the backend holds is up to the backend."""

    identity: str
    """Names the weights, and all else that decides the KV of a prompt: a revision, or a digest."""
    shard: int | str = 0
    """Which part of the model's KV this engine holds."""
    name: str = "store"
    spill: bool = False
    """May a step wait for a write to it?"""
    write_through: bool = True
    """Does `Mover.publish` write to it?"""
    timeout: float = 1.0
    """Seconds to wait for an answer."""
    retry: float = 1.0
    """Seconds between attempts to reach a backend that has failed."""
    ttl: float | None = None
    """Seconds after its writing at which a record expires."""
    _hash: keys.Hash = field(default=keys.sha256, repr=False)
    """Makes a record's name in the backend. Nothing relies on those being distinct."""

    @abstractmethod
    def connect(self) -> Backend:
        """A new client, which the tier will close."""

    def open(
        self, device: Device, codecs: Sequence[Codec], groups: Sequence[kvcore.Group]
    ) -> SharedStore:
        if not isinstance(self.shard, int | str):
            raise kvcore.ArgumentTypeError(
                f"the shard is {self.shard!r} but must be an integer or a string"
            )
        self._check_seconds()
        sized = self
        if self.nbytes is None and self.blocks is None:
            sized = replace(self, blocks=max(_VIEW_BLOCKS, 2 * device.num_blocks))
        return SharedStore(sized, device.shape, codecs, groups)

    def _check_seconds(self) -> None:
        for option in ("timeout", "retry", *["ttl"] * (self.ttl is not None)):
            seconds: float = getattr(self, option)
            if not isinstance(seconds, int | float | Real) or not 0 < seconds <= _LONGEST_SECONDS:
                raise kvcore.ArgumentError(
                    f"the {option} of the tier {self.name} is {seconds!r} but must be a number of "
                    f"seconds above 0, up to {_LONGEST_SECONDS}"
                )


@dataclass(slots=True)
class Found:
    """What a backend has of one prompt."""

    tokens: NDArray[np.int32]
    marks: Mapping[int, bytes]
    records: list[list[Header]] = field(default_factory=list)
    """For each group, the best record of each block that has one."""
    blocks: int = 0
    """The leading blocks that every full group has."""
    outdates: bool = False
    """Does it contradict the view?"""


class SharedStore(Store):
    """The manager's slots are only a view: the records that this engine has written or found.
    Nothing is deleted when it forgets one, and a record in view may have gone.

    A slot remembers the header that its record must have. Nothing read is parsed, only compared.
    """

    def __init__(
        self,
        spec: SharedTier,
        shape: BlockShape,
        codecs: Sequence[Codec],
        groups: Sequence[kvcore.Group],
    ) -> None:
        self.spec, self._shape, self._groups = spec, shape, groups
        self._payloads = {codec.name: codec.nbytes(shape) for codec in codecs}
        self._name_weights(spec.identity)
        self._chains = keys.Chains(keys.sha256, shape.block_size)
        # From the best to the worst. An engine without a lossy codec looks for no lossy KV.
        lossy = [(name, "quantized") for name in self._payloads if name != "none"]
        self._forms = [("none", fidelity) for fidelity in FIDELITIES[: 3 if lossy else 1]] + lossy
        size = spec.size(self._payloads, groups)
        self.tier = kvcore.Tier(
            spec.name, size, codecs=self._payloads, spill=spec.spill, persistent=True
        )
        self._slots: dict[int, Header] = {}  # by offset; an entry lasts until its slot is reused
        self._in_view: set[bytes] = set()  # their names, since the view was last cleared
        self.answered = -math.inf  # when a search last got its answer
        self._breaker = Breaker(spec.connect(), spec.retry)
        try:
            with self._breaker.reach([b"kvcore:"]) as backend:
                backend.has([b"kvcore:"])
        except (ConnectionError, TimeoutError):
            pass  # it may come up later
        except OSError as error:
            self.close()
            raise kvcore.ArgumentError(f"cannot use the tier {spec.name}: {error}") from None

    @property
    def outage(self) -> OSError | None:
        """Why the backend is out of reach, or None."""
        return self._breaker.outage

    def count_names(self, found: Found) -> int:
        """How many names a search for it asks about."""
        return len(found.tokens) // self._shape.block_size * len(self._groups) * len(self._forms)

    def search(self, prompts: Sequence[Found]) -> None:
        """Asks the backend about them in one call. If that raises, each has found nothing."""
        questions = []
        for found in prompts:
            blocks = list(self._blocks(found.tokens, found.marks, 0))
            wanted = [(g, block) for g in range(len(self._groups)) for block in blocks]
            names = [self._name(block.key, g, *form) for g, block in wanted for form in self._forms]
            # Before asking, or a write that lands meanwhile would look like a record that was lost.
            expected = [name in self._in_view for name in names]
            found.outdates = any(expected)
            questions.append((found, wanted, names, expected))
        # Each once, where it is first: a pool takes later names for older, and evicts them sooner.
        asked = list(dict.fromkeys(name for _, _, names, _ in questions for name in names))
        with self._breaker.reach(asked) as backend:
            answers = dict(zip(asked, backend.has(asked), strict=True))
        self.answered = time.monotonic()
        for found, wanted, names, expected in questions:
            self._conclude(found, wanted, expected, [answers[name] for name in names])

    def _conclude(
        self,
        found: Found,
        wanted: list[tuple[int, Header]],
        expected: list[bool],
        present: list[bool],
    ) -> None:
        size, forms = self._shape.block_size, self._forms
        outdates = any(known and not there for known, there in zip(expected, present, strict=True))
        records: list[list[Header]] = [[] for _ in self._groups]
        for first, (group, block) in zip(itertools.count(0, len(forms)), wanted):
            if True in (there := present[first : first + len(forms)]):
                best = there.index(True)
                # The manager would keep the worse copy that it knows.
                outdates |= not expected[first + best] and any(expected[first : first + len(forms)])
                records[group].append(self._in_form(block, group, *forms[best]))
        reach = len(found.tokens) // size
        for kind, headers in zip(self._groups, records, strict=True):
            if kind.kind == "full":
                reach = min(reach, sum(h.depth == depth for depth, h in enumerate(headers)))
        found.records = [[h for h in headers if h.depth < reach] for headers in records]
        found.blocks, found.outdates = reach if any(records) else 0, outdates

    def reveal(self, found: Found, manager: kvcore.BlockManager) -> None:
        """Brings what a search has found into the manager's view."""
        if found.outdates:
            # Or what the backend has lost would never be written again. Probes refill the view.
            manager.clear(self.tier.name)
            self._in_view.clear()
            found.outdates = False
        for alike in itertools.chain.from_iterable(map(stretches, found.records)):
            first, end = alike[0], alike[-1].depth + 1
            blocks, offsets = manager.restore(
                self.tier.name,
                found.tokens[: end * self._shape.block_size],
                {depth: mark for depth, mark in found.marks.items() if depth < end},
                first.depth,
                first.codec,
                first.fidelity,
                first.group,
                evict=True,
            )
            for header, block, offset in zip(alike, blocks.tolist(), offsets.tolist(), strict=True):
                if block >= 0:
                    self._note(offset, header)

    def read(self, offsets: NDArray[np.int64], rows: NDArray[np.uint8]) -> Iterator[int]:
        headers = [self._slots[offset] for offset in offsets.tolist()]
        names = [self._name_of(header) for header in headers]
        whole, wrong = 0, []

        def take(index: int, value: memoryview | None) -> None:
            nonlocal whole
            if value is not None and not _unpack(value, headers[index], rows[index]):
                wrong.append(names[index])
            elif value is not None and index == whole:
                whole += 1

        try:
            with self._breaker.reach(names) as backend:
                backend.read(names, take)
                if wrong:  # nobody writes a record whose name is taken
                    backend.delete(wrong)
        except OSError:
            yield whole
            raise
        yield whole
        if whole < len(names):
            fault = "is damaged, or is another block's" if names[whole] in wrong else "has gone"
            raise RecordError(f"the record {names[whole].decode()} of {self.tier.name} {fault}")

    def write(self, transfer: kvcore.Transfer, rows: Iterable[NDArray[np.uint8]]) -> Iterator[int]:
        form = (transfer.group, transfer.target_codec, transfer.fidelity)
        blocks = self._blocks(transfer.tokens, transfer.marks, transfer.start)
        headers = [self._in_form(block, *form) for block in blocks]
        names, offsets = list(map(self._name_of, headers)), transfer.target_offsets.tolist()
        with self._breaker.reach(names) as backend:
            present = backend.has(names)
        stride, source = math.ceil(_BATCH_BYTES / headers[0].payload_size), iter(rows)
        for start in range(0, len(names), stride):
            batch = range(start, min(start + stride, len(names)))
            if not all(present[start:]):
                items = [
                    (names[i], _pack(headers[i], row))
                    for i, row in zip(batch, source, strict=False)
                    if not present[i]
                ]
                with self._breaker.reach(names) as backend:
                    backend.write(items, self.spec.ttl)
            for i in batch:
                self._note(offsets[i], headers[i])
            yield len(batch)

    def erase(self, transfer: kvcore.Transfer) -> None:
        """Other engines may want the records, and `reveal` may have reused the slots."""

    def restore(self, manager: kvcore.BlockManager) -> Counter[str]:
        return Counter()

    def set_identity(self, identity: str, manager: kvcore.BlockManager) -> Counter[str]:
        self._name_weights(identity)
        self._in_view.clear()
        return Counter()

    def close(self) -> None:
        self._breaker.close()

    def _name_weights(self, identity: str) -> None:
        def digest(payloads: Mapping[str, int]) -> bytes:
            text = describe(identity, self.spec.shard, self._shape, payloads, self._groups)
            return keys.sha256(text)

        # Exact KV is the same for all, and lossy KV is shared only among equal sets of codecs.
        self._root = digest({"none": self._payloads["none"]})
        self._lossy = digest(self._payloads)

    def _blocks(
        self, tokens: NDArray[np.int32], marks: Mapping[int, bytes], start: int
    ) -> Iterator[Header]:
        """The headers of the whole blocks from `start` on, but for their form and checksum."""
        size = self._shape.block_size
        key = self._chains.end(self._root, tokens[: start * size], marks)
        for depth, block in enumerate(keys.split_tokens(tokens[start * size :], size), start):
            mark = marks.get(depth, b"")
            parent, key = key, keys.block_key(keys.sha256, key, mark, block)
            yield Header(key, parent, 0, depth, mark, block, "none", "exact", 0, 0)

    def _in_form(self, block: Header, group: int, codec: str, fidelity: str) -> Header:
        size = self._payloads[codec] * self._groups[group].size
        where = (block.key, block.parent, 0, block.depth, block.mark, block.tokens)
        return Header(*where, codec, fidelity, size, 0, group)

    def _name(self, key: bytes, group: int, codec: str, fidelity: str) -> bytes:
        form = bytes([group, FIDELITIES.index(fidelity)])
        if fidelity != "exact":
            form += self._lossy + codec.encode()
        return b"kvcore:" + base64.urlsafe_b64encode(self.spec._hash(key + form)).rstrip(b"=")

    def _name_of(self, header: Header) -> bytes:
        return self._name(header.key, header.group, header.codec, header.fidelity)

    def _note(self, offset: int, header: Header) -> None:
        if (earlier := self._slots.get(offset)) is not None:
            self._in_view.discard(self._name_of(earlier))
        self._slots[offset] = header
        self._in_view.add(self._name_of(header))


def _pack(header: Header, row: NDArray[np.uint8]) -> tuple[Buffer, Buffer]:
    return replace(header, payload_checksum=zlib.crc32(row.data)).pack(), row.data


def _unpack(value: memoryview, header: Header, row: NDArray[np.uint8]) -> bool:
    """Fills `row`, and says whether `value` is that block's record. It checks the copy, which no
    other process can change."""
    if (split := len(value) - len(row)) <= 0:
        return False
    row[:] = np.frombuffer(value, np.uint8, offset=split)
    return value[:split] == _pack(header, row)[0]

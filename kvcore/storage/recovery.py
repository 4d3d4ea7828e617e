"""Rebuilds the tree of prefixes from the headers that a disk tier finds when it opens."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvcore.storage.keys import Hash, block_key
from kvcore.storage.record import FIDELITIES, Header


@dataclass(slots=True, eq=False)
class Found:
    header: Header
    used: int
    """When it, or once the tree is built a block below it, was last written or read."""
    parent: Found | None = field(default=None, repr=False)


def link(records: Iterable[Found], hash_of: Hash, root: bytes) -> list[Found]:
    """The best copy of each block whose whole prefix is there, parents before children."""
    copies: dict[bytes, list[Found]] = defaultdict(list)
    for record in records:
        h = record.header
        if h.key == block_key(hash_of, h.parent, h.mark, h.tokens):
            copies[h.key].append(record)
    # If records disagree on what a key stands for, nobody can tell whose children are whose.
    best = [min(same, key=_rank) for same in copies.values() if len(set(map(_meaning, same))) == 1]
    linked: dict[bytes, Found] = {}
    for record in sorted(best, key=lambda r: r.header.depth):
        h = record.header
        if h.depth == 0 and h.parent == root:
            linked[h.key] = record
        elif (parent := linked.get(h.parent)) and parent.header.depth == h.depth - 1:
            record.parent, linked[h.key] = parent, record
    for record in reversed(linked.values()):
        if record.parent:
            record.parent.used = max(record.parent.used, record.used)
    return list(linked.values())


def companions(records: Iterable[Found], linked: Iterable[Found]) -> dict[bytes, Header]:
    """By key, the best of another group's copies of each linked block."""
    meanings = {record.header.key: _meaning(record) for record in linked}
    return {
        record.header.key: record.header
        for record in sorted(records, key=_rank, reverse=True)
        if meanings.get(record.header.key) == _meaning(record)
    }


def _meaning(record: Found) -> tuple[bytes, int, bytes, bytes]:
    return record.header.parent, record.header.depth, record.header.mark, record.header.tokens


def _rank(record: Found) -> tuple[int, int]:
    return FIDELITIES.index(record.header.fidelity), -record.header.serial


@dataclass(slots=True, eq=False)
class Branch:
    """Consecutive blocks. The first follows a block of `stem`, unless it begins a prefix."""

    headers: list[Header]
    stem: Branch | None = field(repr=False)
    tokens: memoryview = field(init=False)
    marks: dict[int, bytes] = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = memoryview(b"".join(header.tokens for header in self.headers))
        self.marks = {header.depth: header.mark for header in self.headers if header.mark}

    def prefix(self, end: int) -> tuple[bytes, dict[int, bytes]]:
        """The tokens and marks of the first `end` blocks on the way into this branch."""
        parts: list[memoryview] = []
        marks: dict[int, bytes] = {}
        branch: Branch | None = self
        while branch is not None:
            first = branch.headers[0]
            parts.append(branch.tokens[: (end - first.depth) * len(first.tokens)])
            marks.update(item for item in branch.marks.items() if item[0] < end)
            branch, end = branch.stem, first.depth
        return b"".join(reversed(parts)), marks


def branches(records: list[Found]) -> list[Branch]:
    """Divides linked records by the use that last reached them, the latest first."""
    passed = {r.parent for r in records if r.parent and r.parent.used == r.used}
    owners: dict[Found, Branch] = {}
    found = []
    for end in sorted((r for r in records if r not in passed), key=lambda r: -r.used):
        own = [end]
        while (parent := own[-1].parent) is not None and parent not in owners:
            own.append(parent)
        found.append(Branch([r.header for r in reversed(own)], owners[parent] if parent else None))
        owners.update(dict.fromkeys(own, found[-1]))
    return found

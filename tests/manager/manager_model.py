"""The manager's contracts, one block at a time, with no regard for speed.

Where the contracts leave a choice (which free id, which of two equally old blocks), the model takes
the real manager's and asserts that it was a legal one.
"""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Seq:
    tokens: list
    tenant: tuple
    media: list
    max_hit: float
    limit: float  # blocks that it may publish
    era: int  # the weights that its KV began under
    table: list = field(default_factory=list)
    computed: int = 0
    reserved: int = 0
    rows: list = field(default_factory=list)
    reached: int = 0  # the most of its present tokens that it has had
    hit_limit: float = float("inf")

    @property
    def valid_rows(self):
        return [row for row in self.rows if not row.voided]

    @property
    def frontier(self):
        return max([self.computed] + [row.end for row in self.valid_rows])

    def kv(self, length, tokens=None, era=None):
        """Everything that the KV of token `length - 1` depends on."""
        media = tuple(sorted(m for m in self.media if m[0] < length))
        prefix = tuple((tokens or self.tokens)[:length])
        return self.era if era is None else era, self.tenant, media, prefix


@dataclass(eq=False)
class Row:
    seq: Seq
    start: int
    end: int
    table: list
    samples: bool
    source: int | None = None
    voided: bool = False


class Model:
    def __init__(self, ids, block_size):
        self.ids, self.size = set(ids), block_size
        self.seqs, self.rows = [], []
        self.published = {}  # block: the KV of its last token
        self.cached = {}  # block: when it lost its last holder
        self.era = self.clock = 0

    def blocks_for(self, tokens):
        return -(-tokens // self.size)

    def held(self, keep=None):
        """The blocks in use, if the sequences in `keep` were cut to so many blocks."""
        held = {b for seq in self.seqs for b in seq.table[: (keep or {}).get(seq)]}
        return held | {b for row in self.rows for b in [*row.table, row.source] if b is not None}

    def twins(self, block):
        kv = self.published[block]
        return [b for b, other in self.published.items() if other == kv and b != block]

    def settle(self):
        """A published block with no holder is cached, unless it is stale or has a twin."""
        self.clock += 1
        for seq in self.seqs:
            seq.reached = max(seq.reached, seq.computed)
        held = self.held()
        for block in sorted(self.published, key=lambda b: b not in self.cached):
            if block in held:
                self.cached.pop(block, None)
            elif self.published[block][0] != self.era or self.twins(block):
                self.forget(block)
            else:
                self.cached.setdefault(block, self.clock)

    def forget(self, block):
        del self.published[block]
        self.cached.pop(block, None)

    def path(self, seq):
        """For each block that would hit, the blocks that have its KV."""
        path = []
        most = min(len(seq.tokens) - 1, seq.hit_limit, max(seq.max_hit, seq.reached))
        for end in range(self.size, most + 1, self.size):
            kv = seq.kv(end, era=self.era)
            if not (blocks := [b for b, other in self.published.items() if other == kv]):
                break
            path.append(blocks)
        return path

    def move_to_hit(self, seq, table):
        path = self.path(seq)
        assert all(block in options for block, options in zip(table, path, strict=False))
        assert table[len(path) :] == seq.table[len(path) :]
        seq.table, seq.computed, seq.era = table, len(path) * self.size, self.era

    def take(self, blocks):
        """Asserts that `blocks` were the right ones to allocate. Returns how many were evicted."""
        assert len(set(blocks)) == len(blocks) and set(blocks) <= self.ids - self.held()
        free = self.ids - self.held() - set(self.cached)
        evicted = [b for b in blocks if b in self.cached]
        assert len(evicted) == max(0, len(blocks) - len(free)), "evicted more than the shortfall"
        ages = [self.cached[b] for b in evicted]
        gone = [self.published[b] for b in evicted]
        for block in evicted:
            self.forget(block)
        assert all(age <= other for age in ages for other in self.cached.values()), "not LRU"
        for era, tenant, media, prefix in gone:
            below = (era, tenant, prefix, media)
            for e, t, m, p in self.published.values():
                start = tuple(x for x in m if x[0] < len(prefix))
                assert (e, t, p[: len(prefix)], start) != below, "evicted a block that is no tail"
        return len(evicted)

    def must_copy(self, seq, moved, step_rows, keep=None):
        """Can anybody but the index read the block that `seq` writes to next?

        `moved` are the sequences that went to a copy earlier in the same call.
        """
        block = seq.table[seq.frontier // self.size]
        gone = [s for s in moved if s.table[s.frontier // self.size] == block]
        others = [s for s in self.seqs if s is not seq and s not in gone]
        return any(block in s.table[: (keep or {}).get(s)] for s in others) or any(
            (block in row.table and (row.seq is not seq or row.voided))
            or (block == row.source and row not in step_rows)
            for row in self.rows
        )

    def missing(self, new_blocks, writers, step_rows, keep):
        """The shortfall if the victims were cut to `keep`, with as few copies as can be."""
        copies = sum(
            self.must_copy(seq, writers[:i], step_rows, keep) for i, seq in enumerate(writers)
        )
        return max(0, new_blocks + copies - len(self.ids - self.held(keep)))

    def trim(self, keep, victims, missing):
        """Asserts that cutting to `keep` is enough, in order and no more than needed; then cuts."""
        assert missing(keep) == 0
        cut = [seq for seq in victims if keep[seq] < len(seq.table)]
        for seq in cut:
            assert missing(keep | {seq: keep[seq] + 1}) > 0, "trimmed a block too many"
            earlier = victims[: victims.index(seq)]
            assert missing(dict.fromkeys(earlier, 0)) > 0, "an earlier victim would have done"
        for seq in cut:
            seq.table = seq.table[: keep[seq]]
            seq.computed = min(seq.computed, keep[seq] * self.size)
            seq.reserved = min(seq.reserved, keep[seq])
            self.settle()

    def roll_back(self, seq, limit):
        for row in reversed(seq.valid_rows):
            row.voided = row.end > limit
            if row.voided and row.source is not None:
                limit = min(limit, row.start - row.start % self.size)
        seq.computed = min(seq.computed, limit)
        keep = self.blocks_for(seq.frontier)
        touched = {block for row in seq.rows for block in row.table}
        spare = [block for block in seq.table[keep:] if block not in touched]
        seq.table = seq.table[:keep] + spare[: max(0, seq.reserved - keep)]
        seq.reserved = min(seq.reserved, len(seq.table))

    def end_rows(self, rows):
        """Settles after each, because of twins that go in one call, the last stays cached."""
        for row in rows:
            row.source = None
            self.settle()
        for row in rows:
            self.rows.remove(row)
            row.seq.rows.remove(row)
            self.settle()

    def commit(self, rows, sampled):
        self.end_rows(rows)
        for row, tokens in zip(rows, sampled, strict=True):
            if row.voided:
                continue
            seq, gained = row.seq, tokens if row.samples else []
            seq.tokens = seq.tokens + gained
            seq.computed = min(row.end, len(seq.tokens) - bool(gained))
            if seq.computed < row.end:
                self.roll_back(seq, seq.computed)
            for i in range(min(seq.computed // self.size, seq.limit) if seq.era == self.era else 0):
                self.published[seq.table[i]] = seq.kv((i + 1) * self.size)
            self.settle()

    def abort(self, rows):
        limits = [row.start - row.start % self.size * (row.source is not None) for row in rows]
        self.end_rows(rows)
        for row, limit in zip(rows, limits, strict=True):
            if not row.voided and row.end > row.start:
                self.roll_back(row.seq, limit)
                self.settle()

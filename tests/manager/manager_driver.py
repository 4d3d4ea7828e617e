"""Drives a real manager and the model side by side, as an engine that writes KV to every slot.

Each action draws its arguments from `pick(low, high)`, so Hypothesis or a seed can steer it.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

import numpy as np
import pytest
from manager_model import Model, Row, Seq
from picker import Picker

import kvcore

TENANTS = [(None, None)] * 5 + [("a", None), (None, "a")]
GARBAGE = "garbage"


@dataclass(eq=False)
class Pass:
    """An open step, as the engine sees it."""

    step: kvcore.Step
    rows: list = field(default_factory=list)
    fed: list = field(default_factory=list)  # for each row: the tokens up to its end, and their KV
    has_run: bool = False


class Driver(Picker):
    def __init__(self, pick):
        self.pick = pick
        self.size, blocks, null = pick(1, 4), pick(2, 12), pick(0, 1)
        self.manager = kvcore.BlockManager(
            blocks + null, self.size, null_block=bool(null), hash_bits=32 * pick(0, 1)
        )
        self.model = Model(range(null, blocks + null), self.size)
        self.room = blocks * self.size
        self.real, self.dead, self.prompts = {}, [], []
        self.memory = [GARBAGE] * ((blocks + null) * self.size)
        self.open, self.spare = [], []
        self.seen = Counter()

    def new_media(self, begin, end):
        if begin == end or self.pick(0, 5) < 5:
            return []
        start = self.pick(begin, end - 1)
        return [(start, self.pick(start + 1, end), self.one_of("xy"))]

    def table_of(self, seq):
        return self.real[seq].block_table.tolist()

    # --- Actions ---

    def admit(self):
        if len(self.model.seqs) >= 6:
            return self.release()
        tokens, media = self.one_of([*self.prompts[-3:], ([], [])])
        tokens = tokens[: len(tokens) - self.pick(0, 1) * self.pick(0, len(tokens))]
        tokens = (tokens + self.new_tokens(not tokens, 2 * self.size))[: self.room]
        media = [m for m in media if m[1] <= len(tokens)]
        media = media or self.new_media(0, len(tokens))
        self.prompts.append((tokens, media))
        tenant, store = self.one_of(TENANTS), self.pick(0, 9) < 9
        max_hit = self.pick(0, len(tokens)) if self.pick(0, 9) == 9 else None
        seq = Seq(tokens, tenant, media, inf if max_hit is None else max_hit, 99 * store, 0)
        options = dict(zip(("salt", "adapter"), tenant, strict=True))
        options |= {"media": media, "max_hit": max_hit, "store": store}

        path = self.model.path(seq)
        held_already = sum(blocks[0] not in self.model.cached for blocks in path)
        match = self.manager.lookup(tokens, **options)
        assert match.tokens == len(path) * self.size
        assert match.blocks_needed == self.model.blocks_for(len(tokens)) - held_already
        self.real[seq] = self.manager.admit(tokens, **options)
        self.model.seqs.append(seq)
        self.model.move_to_hit(seq, self.table_of(seq))
        self.seen["hit"] += bool(path)

    def fork(self):
        if not 0 < len(self.model.seqs) < 7:
            return
        seq = self.one_of(self.model.seqs)
        if seq.rows:
            with pytest.raises(kvcore.StateError):
                self.manager.fork(self.real[seq])
            return
        table = seq.table[: self.model.blocks_for(seq.computed)]
        child = replace(seq, table=table, reserved=0, rows=[])
        self.real[child] = self.manager.fork(self.real[seq])
        self.model.seqs.append(child)

    def append(self):
        for seq in self.some_of(self.model.seqs, 1):
            tokens = self.new_tokens(1, self.size + 1)
            media = self.new_media(len(seq.tokens), len(seq.tokens) + len(tokens))
            if len(seq.tokens) + len(tokens) > self.room:
                with pytest.raises(kvcore.CapacityError):
                    self.real[seq].append(tokens)
                return
            self.real[seq].append(tokens, media=media)
            if starts := [row.start for row in seq.valid_rows if row.samples]:
                self.model.roll_back(seq, starts[0])
            seq.tokens, seq.media = seq.tokens + tokens, seq.media + media

    def truncate(self):
        for seq in self.some_of(self.model.seqs, 1):
            length = len(seq.tokens) - self.pick(0, len(seq.tokens) - 1) // self.pick(1, 3)
            self.real[seq].truncate(length)
            seq.reserved = 0
            self.model.roll_back(seq, length - 1)
            seq.tokens, seq.reached = seq.tokens[:length], min(seq.reached, length - 1)
            seq.media = [m for m in seq.media if m[0] < length]
            if any(m[1] > length for m in seq.media):
                seq.limit = min(seq.limit, length // self.size)
                seq.hit_limit = min(seq.hit_limit, length)

    def release(self):
        for seq in self.some_of(self.model.seqs, 1):
            self.prompts.append((seq.tokens[: self.room], seq.media))
            real = self.real.pop(seq)
            if seq.rows or self.pick(0, 1):  # otherwise it is left to the collector
                self.manager.release(real)
                self.dead.append(real)
            for row in seq.rows:
                row.voided = True
            self.model.seqs.remove(seq)

    def misuse(self):
        for real in self.some_of(self.dead, 1):
            manager = self.manager
            uses = [manager.release, manager.fork, len, partial(manager.step().add, counts=1)]
            with pytest.raises(kvcore.HandleError):
                self.one_of(uses)(real)

    def resume(self):
        for seq in self.some_of(self.model.seqs, 2):
            may = not seq.rows and (seq.era == self.model.era or seq.computed == 0)
            gain = max(0, len(self.model.path(seq)) * self.size - seq.computed) * may
            assert self.manager.resume(self.real[seq]) == gain
            if gain:
                self.model.move_to_hit(seq, self.table_of(seq))
                self.model.settle()
                self.seen["resume"] += 1

    def reset(self):
        if self.pick(0, 3) == 3:
            self.manager.reset()
            self.model.era += 1

    def reclaim(self):
        model, wanted = self.model, self.pick(0, 4)
        victims, idle = self.victims([])
        before = len(model.held())
        got = min(wanted, before - len(model.held(dict.fromkeys(idle, 0))))
        assert self.manager.reclaim(wanted, victims) == got
        self.trim(idle, lambda keep: max(0, got - before + len(model.held(keep))))

    def reserve(self):
        for seq in self.some_of(self.model.seqs, 1):
            length = self.pick(0, min(self.room, len(seq.tokens) + 2 * self.size))
            blocks, had = self.model.blocks_for(length), len(seq.table)
            victims, idle = self.victims([seq])

            def missing(keep, needed=blocks - had):
                return self.model.missing(needed, [], [], keep)

            short = missing(dict.fromkeys(idle, 0))
            assert self.manager.reserve(self.real[seq], length, victims=victims) == short
            if not short:
                self.trim(idle, missing)
                self.model.take(self.table_of(seq)[had:])
                seq.table = seq.table + self.table_of(seq)[had:]
                seq.reserved = max(seq.reserved, blocks)

    def add(self):
        model = self.model
        if not self.open or self.open[-1].has_run or (len(self.open) < 3 and self.pick(0, 2) == 2):
            self.open.append(Pass(self.spare.pop() if self.spare else self.manager.step()))
        current = self.open[-1]
        fresh = [seq for seq in model.seqs if all(row.seq is not seq for row in current.rows)]
        seqs = list(dict.fromkeys(self.some_of(fresh, 4)))
        counts = [self.count_for(seq) for seq in seqs]
        victims, idle = self.victims(seqs)
        ends = [seq.frontier + count for seq, count in zip(seqs, counts, strict=True)]
        rows = list(zip(seqs, counts, ends, strict=True))

        def call():
            return current.step.add([self.real[seq] for seq in seqs], counts, victims=victims)

        if any(count and max(end, len(seq.tokens)) > self.room for seq, count, end in rows):
            with pytest.raises(kvcore.CapacityError):
                call()
            return
        new = sum(max(0, model.blocks_for(end) - len(seq.table)) for seq, _, end in rows)
        writers = [seq for seq, count, _ in rows if count and seq.frontier % self.size]

        def missing(keep):
            return model.missing(new, writers, current.rows, keep)

        short = missing(dict.fromkeys(idle, 0))
        assert call() == short
        self.seen["short"] += bool(short)
        if not short:
            self.trim(idle, missing)
            self.accept_rows(current, rows, writers)

    def run(self):
        if waiting := [each for each in self.open if not each.has_run]:
            self.forward(waiting[0])

    def commit(self):
        if not self.open:
            return
        current = self.open[0]
        if not current.has_run:
            self.forward(current)
        sampled = [self.sample(row) for row in current.rows]
        if self.pick(0, 7) == 7:
            sampled = [[] for _ in sampled]
            current.step.commit()
        else:
            current.step.commit(sampled)
        for row, tokens in zip(current.rows, sampled, strict=True):
            self.seen["voided"] += row.voided
            self.seen["accepted draft"] += row.samples and not row.voided and len(tokens) > 1
        self.model.commit(current.rows, sampled)
        self.close(current)

    def abort(self):
        for current in self.some_of(self.open, 1):
            if not current.has_run:  # it failed on the way, with no copy made
                for slot in current.step.tables().slot_mapping:
                    self.memory[slot] = GARBAGE
            current.step.abort()
            self.model.abort(current.rows)
            self.close(current)

    # --- Their parts ---

    def count_for(self, seq):
        pending = max(0, len(seq.tokens) - seq.frontier)
        return self.one_of([pending or 1, pending or 1, 1, self.pick(0, pending + 3)])

    def victims(self, busy):
        chosen = self.some_of(self.model.seqs, 5)
        idle = [seq for seq in dict.fromkeys(chosen) if not seq.rows and seq not in busy]
        return [self.real[seq] for seq in chosen], idle

    def trim(self, idle, missing):
        keep = {seq: len(self.table_of(seq)) for seq in idle}
        cut = sum(keep[seq] < len(seq.table) for seq in idle)
        self.seen["trim"] += cut > 0
        self.seen["trim of several"] += cut > 1
        self.model.trim(keep, idle, missing)

    def accept_rows(self, current, rows, writers):
        model, sources, moved, taken = self.model, {}, [], []
        for seq in writers:
            at = seq.frontier // self.size
            block, target = seq.table[at], self.table_of(seq)[at]
            forced = model.must_copy(seq, moved, current.rows)
            last_copy = block in model.published and model.published[block][0] == model.era
            last_copy = last_copy and not model.twins(block)
            if target != block:
                assert forced or last_copy, "a needless copy"
                sources[seq] = block
                moved.append(seq)
                taken.append(target)
                self.seen["copy"] += 1
                continue
            assert not forced, "wrote to a block that others can read"
            if last_copy:
                assert self.manager.available == 0, "gave up a cached block while there was room"
                self.seen["left the index"] += 1
            model.published.pop(block, None)
        taken += [block for seq, _, _ in rows for block in self.table_of(seq)[len(seq.table) :]]
        self.seen["evict"] += model.take(taken)

        for seq, count, end in rows:
            start, table = seq.frontier, self.table_of(seq)
            changed = [i for i, block in enumerate(seq.table) if table[i] != block]
            assert changed == [start // self.size] * (seq in sources)
            assert len(table) == max(len(seq.table), model.blocks_for(end))
            if start == 0:
                seq.era = model.era
            tokens = self.fed_tokens(seq)
            tokens = (tokens + self.new_tokens(*[max(0, end - len(tokens))] * 2))[:end]
            samples = count > 0 and end >= len(seq.tokens)
            row = Row(seq, start, end, table[: model.blocks_for(end)], samples, sources.get(seq))
            seq.table = table
            for rows_of in (seq.rows, model.rows, current.rows):
                rows_of.append(row)
            current.fed.append((tokens, [seq.kv(i + 1, tokens) for i in range(end)]))

    def fed_tokens(self, seq):
        """Its known tokens, then the drafts and late tokens that its open rows were given."""
        fed = [
            tokens
            for each in self.open
            for row, (tokens, _) in zip(each.rows, each.fed, strict=True)
            if row.seq is seq and not row.voided
        ]
        return seq.tokens + max(fed, key=len, default=[])[len(seq.tokens) :]

    def sample(self, row):
        if row.voided or not row.samples:
            return self.new_tokens(0, 2)
        known = len(row.seq.tokens)
        count = self.one_of([1, 1, 1, self.pick(0, row.end - known + 1)])
        return (self.fed_tokens(row.seq)[known:] + self.new_tokens(1, 1))[:count]

    def forward(self, current):
        """Touches memory only through the tables, as a kernel does."""
        tables, size, memory = current.step.tables(), self.size, self.memory
        for source, target in tables.copies:
            memory[target * size : (target + 1) * size] = memory[
                source * size : (source + 1) * size
            ]
        for i, (_, kv) in enumerate(current.fed):
            for at in range(tables.query_start_loc[i], tables.query_start_loc[i + 1]):
                memory[tables.slot_mapping[at]] = kv[tables.positions[at]]
        for i, (row, (_, kv)) in enumerate(zip(current.rows, current.fed, strict=True)):
            if not row.voided:
                assert self.read(tables.block_table[i], tables.seq_lens[i]) == kv
        current.has_run = True

    def read(self, table, length):
        return [
            self.memory[table[i // self.size] * self.size + i % self.size] for i in range(length)
        ]

    def close(self, current):
        self.open.remove(current)
        assert current.step.seqs == []
        self.spare.append(current.step)

    # --- After every action ---

    def verify(self):
        model = self.model
        self.seen["twins"] += any(map(model.twins, model.published))
        model.settle()
        self.manager.check()
        stats, held = self.manager.stats(), len(model.held())
        assert (stats.held, stats.cached) == (held, len(model.cached))
        assert stats.free + stats.cached == self.manager.available == len(model.ids) - held
        assert stats.sequences == len(model.seqs)

        not_copied_yet = {
            row.table[row.start // self.size]: row.source
            for each in self.open
            for row in each.rows
            if row.source is not None and not each.has_run
        }
        for seq in model.seqs:
            real = self.real[seq]
            assert (real.tokens.tolist(), self.table_of(seq)) == (seq.tokens, seq.table)
            assert (real.computed, real.scheduled) == (seq.computed, seq.frontier - seq.computed)
            assert real.pending == max(0, len(seq.tokens) - seq.frontier)
            table = seq.table
            for _ in not_copied_yet:
                table = [not_copied_yet.get(block, block) for block in table]
            assert self.read(table, seq.computed) == [seq.kv(i + 1) for i in range(seq.computed)]
        for each in self.open:
            self.verify_tables(each)

    def verify_tables(self, current):
        rows, size = current.rows, self.size
        dense = current.step.tables(pad_block=-7, patch=True)
        slots = [(row, i) for row in rows for i in range(row.start, row.end)]
        width = max((len(row.table) for row in rows), default=0)
        assert dense.block_table.tolist() == [(row.table + [-7] * width)[:width] for row in rows]
        assert dense.positions.tolist() == [i for _, i in slots]
        assert dense.slot_mapping.tolist() == [
            r.table[i // size] * size + i % size for r, i in slots
        ]
        assert dense.seq_lens.tolist() == [row.end for row in rows]
        assert dense.samples.tolist() == [row.samples for row in rows]
        assert np.diff(dense.query_start_loc).tolist() == [row.end - row.start for row in rows]
        assert dense.copies.tolist() == [
            [row.source, row.table[row.start // size]] for row in rows if row.source is not None
        ]
        for (row, i), token in zip(slots, dense.input_ids, strict=True):
            if row.voided:
                assert token in (-1, current.fed[rows.index(row)][0][i])
            else:
                assert token == (row.seq.tokens[i] if i < len(row.seq.tokens) else -1)

        paged = current.step.tables(form="flashinfer")
        assert paged.indices.tolist() == [block for row in rows for block in row.table]
        assert np.diff(paged.indptr).tolist() == [len(row.table) for row in rows]
        assert paged.last_page_len.tolist() == [
            row.end and (row.end - 1) % size + 1 for row in rows
        ]


ACTIONS = {
    Driver.admit: 3,
    Driver.add: 8,
    Driver.commit: 5,
    Driver.fork: 2,
    Driver.truncate: 2,
    Driver.release: 2,
    Driver.run: 1,
    Driver.abort: 1,
    Driver.append: 1,
    Driver.resume: 1,
    Driver.reserve: 1,
    Driver.reclaim: 1,
    Driver.reset: 1,
    Driver.misuse: 1,
}

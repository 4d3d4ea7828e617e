"""The tier driver with segments, and with sequences that are composed of them.

A segment's slot records which segment it is of. A copy of it takes the position that the move's
shift gives it, and counts as secret, so that it fails the checks if it is ever hit or stored.
"""

from dataclasses import dataclass, replace

import pytest
from tier_driver import TIER_ACTIONS, Pass, Seq, Slot, TierDriver

import kvcore


@dataclass(eq=False)
class Document(Seq):
    segment: kvcore.Segment = None

    def position(self, index):
        if self.segment.extractor is None:
            return index
        return int(self.segment.positions[min(index, self.segment.slots - 1)])

    def kv(self, tokens, index):
        # The model's own KV depends on no later token, so such segments may share a head.
        maker = len(self.segment) if self.segment.extractor is None else self.segment
        return (self.weights, maker), self.options["salt"], tuple(tokens[: index + 1])


@dataclass(eq=False)
class Composed(Seq):
    copied: tuple = ()  # for each slot of the prompt: None, or a segment and its slot


class SegmentDriver(TierDriver):
    def __init__(self, pick):
        self.segments = []
        super().__init__(pick)

    def new_pool(self):
        return [kvcore.Group()], self.pick(8, 15), self.one_of([1, 1, 2])

    def new_segment(self):
        if self.segments and self.pick(0, 7):
            return self.one_of(self.segments[-3:])
        tokens = self.new_tokens(1, min(3 * self.size, self.longest_prompt()))
        positions = [i for i in range(len(tokens)) if self.pick(0, 1)] or [0]
        compressed = kvcore.Segment(tokens, positions=positions, extractor=self.one_of("xy"))
        self.segments.append(self.one_of([kvcore.Segment(tokens), compressed]))
        return self.segments[-1]

    def padded(self, slots):
        return -(-slots // self.size) * self.size

    def documents(self):
        return [seq for seq in self.seqs if isinstance(seq, Document)]

    def admit_segment(self, segment=None, options=None):
        if len(self.seqs) >= 7 and segment is None:
            return self.release()
        segment, options = segment or self.new_segment(), options or self.new_prompt()[1]
        if segment.slots > self.manager.max_length:
            return
        match = self.manager.lookup(segment, **options)
        real = self.manager.admit(segment, **options)
        assert len(real) == self.padded(segment.slots)
        assert (real.computed, real.pruned) == (match.tokens, len(segment) - segment.slots)
        self.seqs.append(Document(real, options, self.weights_of(options), segment=segment))
        self.seen["hit a whole segment"] += real.computed == len(real)
        if not self.all_or_nothing(self.manager.load, real):
            assert real.computed + real.loading == sum(match.by_tier.values())
            self.seen["loaded a segment"] += real.loading > 0

    def compose(self):
        if len(self.seqs) >= 7:
            return self.release()
        (prefix, options), recompute = self.new_prompt(), self.one_of([0, 0, 1, 2])
        parts = [prefix[: self.pick(0, 2 * self.size)]]
        for _ in range(self.pick(1, 3)):
            parts += [self.new_segment(), self.new_tokens(0, self.pick(0, 1))]
        parts.append(self.new_tokens(1, 2))
        most = 0  # the slots that it needs at one time, with a source's
        slots, start, lost = [], 0, None  # each slot's token, position and source
        for part in parts:
            is_segment = isinstance(part, kvcore.Segment)
            fresh = part.tokens[:recompute] if is_segment else part
            slots += [(token, start + at, None) for at, token in enumerate(fresh)]
            if len(fresh) < len(part):
                lost = len(slots) if lost is None else lost
                rest = [(i, at) for i, at in enumerate(part.positions) if at >= recompute]
                slots += [(part.tokens[at], start + at, (part, i)) for i, at in rest]
                most = max(most, bool(rest) * (self.padded(len(slots)) + self.padded(part.slots)))
            start += len(part)
        tokens, positions, copied = zip(*slots, strict=True)
        if max(most, len(tokens)) > self.manager.max_length:
            with pytest.raises(kvcore.CapacityError):
                self.manager.compose(parts, recompute=recompute, **options)
            return
        real = self.manager.compose(parts, recompute=recompute, **options)
        assert (real.tokens.tolist(), real.pruned) == (list(tokens), start - len(tokens))
        assert real.computed == self.manager.lookup(tokens, max_hit=lost, **options).tokens
        spliced = [slot for begin, end in real.splices for slot in range(begin, end)]
        assert spliced == [slot for slot, source in enumerate(copied) if source]
        self.seqs.append(
            Composed(real, options, self.weights_of(options), lost, positions, copied=copied)
        )
        self.prompts.append(list(tokens))  # as an ordinary prompt, which must not hit the copies

    def pin_segment(self):
        segment, before = self.new_segment(), self.manager.stats().pinned_blocks
        try:
            pin = self.manager.pin(segment)
        except kvcore.CapacityError:
            assert self.manager.stats().pinned_blocks == before
            return
        assert pin.tokens == self.manager.lookup(segment).tokens
        self.manager.unpin(pin)

    def drop_segment(self):
        segment = self.new_segment()
        self.seen["dropped a segment"] += self.manager.drop(segment) > 0
        assert sum(self.manager.lookup(segment).by_tier.values()) < segment.slots

    def among(self, kinds, action):
        """Runs an action of the tier driver on the sequences that it suits."""
        everyone, self.seqs = self.seqs, [seq for seq in self.seqs if type(seq) in kinds]
        action(self)
        self.seqs = everyone

    def append(self):
        self.among((Seq, Composed), TierDriver.append)

    def prune(self):
        self.among((Seq,), TierDriver.prune)

    def truncate(self):
        self.among((Seq,), TierDriver.truncate)
        for seq in self.some_of([seq for seq in self.seqs if isinstance(seq, Composed)], 1):
            length = self.pick(1, len(seq.real))
            if any(seq.copied[length - 1 : length]):
                with pytest.raises(kvcore.ArgumentError, match="last token must be computed"):
                    seq.real.truncate(length)
                continue
            seq.real.truncate(length)
            seq.positions, seq.copied = seq.positions[:length], seq.copied[:length]
            assert seq.real.pruned == seq.position(length - 1) + 1 - length

    def can_serve(self, source, segment, seq):
        return (
            (source.segment, source.options["salt"]) == (segment, seq.options["salt"])
            and source.real.computed == len(source.real)
            and self.manager.origin(source.real).current
            and not (seq.options["exact"] and source.real.lossy)
        )

    def add_row(self, current, seq, count):
        real, documents = seq.real, self.documents()
        start = real.computed + real.scheduled
        copied = seq.copied[start : start + count] if isinstance(seq, Composed) else ()
        needed = dict.fromkeys(source[0] for source in copied if source)
        lacking = [s for s in needed if not any(self.can_serve(d, s, seq) for d in documents)]
        sources = [document.real for document in documents]
        slots = sum(map(self.padded, [start + count, *[segment.slots for segment in needed]]))
        if needed and slots > self.manager.max_length:
            with pytest.raises(
                (kvcore.StateError, kvcore.CapacityError) if lacking else kvcore.CapacityError
            ):
                current.step.add(real, count, sources=sources)
            return
        if lacking:
            before = self.observe()
            with pytest.raises(kvcore.StateError, match="copied from its segment"):
                current.step.add(real, count, sources=sources, victims=self.victims())
            assert self.observe() == before
            if not any(d.segment == lacking[0] and d.real.pending for d in documents):
                self.admit_segment(lacking[0], seq.options)
            return

        def add(victims):
            return current.step.add(real, count, sources=sources, victims=victims)

        if not self.all_or_nothing(add):
            seq.weights = self.weights_of(seq.options) if start == 0 else seq.weights
            row = replace(
                seq, slots=range(start, start + count), weights_now=self.weights_of(seq.options)
            )
            current.rows.append((row, real.tokens.tolist()))

    def splice(self):
        """Gets one composed sequence on, which random actions seldom do among so many."""
        for seq in self.some_of([s for s in self.seqs if isinstance(s, Composed)], 2):
            for each in [*self.documents(), seq]:
                if not self.open or self.open[-1].has_run:
                    self.open.append(Pass(self.manager.step()))
                real = each.real
                if real in self.open[-1].step.seqs or real.loading:
                    continue
                if real.pending and len(real) <= self.manager.max_length:
                    self.add_row(self.open[-1], each, real.pending)

    def forward(self, current):
        while self.manager.blocking:
            self.finish()
        tables, size = current.step.tables(), self.size
        for source, target in tables.copies:
            self.write_block(target, self.read_block(source))
        moves = iter(tables.moves.tolist())
        extras = iter(range(len(current.rows), len(tables.seq_lens)))
        for i, (seq, tokens) in enumerate(current.rows):
            slots, table = seq.slots, tables.block_table[i]
            copied = [*getattr(seq, "copied", ()), *[None] * len(tokens)]
            stretch = None
            for index in slots:
                number = table[index // size] * size + index % size
                if copied[index]:
                    self.move(next(moves), number, seq, *copied[index])
                    stretch = None
                    continue
                if stretch is None:
                    row = next(extras) if any(copied[index : slots.stop]) else i
                    stretch = iter(range(*tables.query_start_loc[row : row + 2]))
                    self.seen["boundary row"] += row != i
                at, blocks = next(stretch), index // size + 1
                assert tables.seq_lens[row] - (tables.query_start_loc[row + 1] - at) == index
                assert (tables.block_table[row][:blocks] == table[:blocks]).all()
                assert (tables.slot_mapping[at], tables.input_ids[at]) == (number, tokens[index])
                is_lossy = any(slot.lossy for slot in self.slots(table, index))
                self.write_slot(number, Slot(seq.kv(tokens, index), 0, is_lossy))
            assert not (isinstance(seq, Document) and tables.samples[i])
        assert (next(moves, None), next(extras, None)) == (None, None)
        assert len(tables.input_ids) + len(tables.moves) == sum(
            len(seq.slots) for seq, _ in current.rows
        )
        current.has_run = True

    def move(self, move, number, seq, segment, index):
        source, target, shift = move
        slot = self.read_block(source // self.size)[source % self.size]
        document = Document(None, seq.options, seq.weights_now, segment=segment)
        tokens = segment.tokens[segment.positions].tolist()
        assert (target, slot.of) == (number, document.kv(tokens, index))
        moved = *[None] * (document.position(index) + shift), tokens[index]
        self.write_slot(target, Slot((seq.weights, "secret", moved), 0, slot.lossy))
        self.seen["moved a lossy slot" if slot.lossy else "moved"] += 1
        self.seen["moved a compressed slot"] += segment.extractor is not None

    def verify_slot(self, seq, tokens, i, slot):
        if not isinstance(seq, Document):
            return super().verify_slot(seq, tokens, i, slot)
        assert slot.of == seq.kv(tokens, i)
        assert seq.real.lossy or not slot.lossy


SEGMENT_ACTIONS = {
    **{getattr(SegmentDriver, action.__name__): n for action, n in TIER_ACTIONS.items()},
    SegmentDriver.admit: 1,
    SegmentDriver.release: 3,
    SegmentDriver.commit: 10,
    SegmentDriver.admit_segment: 2,
    SegmentDriver.compose: 3,
    SegmentDriver.splice: 6,
    SegmentDriver.pin_segment: 1,
    SegmentDriver.drop_segment: 1,
}

"""The driver of tier_driver.py on a model that mixes kinds of layer, with drafts.

The forward pass reads what a kernel would, through each group's tables. If any of that is wrong it
writes garbage, which is harmless only in a voided row.
"""

import math

from tier_driver import GARBAGE, TIER_ACTIONS, Slot, TierDriver

import kvcore


class GroupDriver(TierDriver):
    def new_pool(self):
        groups = [self.new_group() for _ in range(self.pick(1, 3))]
        slab = math.lcm(*(group.size for group in groups))
        least = sum(-(-4 * group.size // slab) + 1 for group in groups)
        return groups, slab * self.pick(least + 1, 3 * least), 1

    def new_group(self):
        size = self.one_of([1, 1, 2, 3, 4])
        window = {"window": self.pick(1, 6), "sinks": self.one_of([0, 0, 1, 4])}
        checkpoint = self.one_of([None, self.size, 3 * self.size])
        return self.one_of(
            [
                kvcore.Group("full", size),
                kvcore.Group("window", size, **window),
                kvcore.Group("recurrent", size, checkpoint=checkpoint),
            ]
        )

    def longest_prompt(self):
        return min(super().longest_prompt(), 20)

    def attended(self, group, index):
        """The tokens that the one at `index` attends to, without itself."""
        window = self.groups[group].window or index + 1
        return [i for i in range(index) if index - i < window or i < self.groups[group].sinks]

    def gone(self, group, blocks, length):
        """The slots left out of a table of `blocks` blocks for `length` tokens, and from where."""
        sinks = -(-self.groups[group].sinks // self.size) * self.size
        return max(0, -(-length // self.size) - blocks) * self.size, sinks

    # --- Actions ---

    def admit(self):
        before = len(self.seqs)
        super().admit()
        if len(self.seqs) > before and (hit := self.seqs[-1].real.computed):
            for group in self.groups:
                self.seen["hit a checkpoint"] += group.kind == "recurrent"
                self.seen["hit a window that had slid"] += hit > (group.window or hit) + self.size

    def truncate(self):
        for seq in self.some_of(self.seqs, 1):
            real, resumed = seq.real, self.manager.stats().resumed_tokens
            real.truncate(len(real) - self.pick(0, len(real) - 1) // self.pick(1, 3))
            if self.manager.stats().resumed_tokens > resumed:
                seq.weights = self.weights_of(seq.options)

    def add_row(self, current, seq, count):
        real = seq.real
        drafts = self.new_tokens(0, 3) if count == real.pending and self.pick(0, 2) == 2 else []
        if len(real) + len(drafts) > self.manager.max_length:
            return
        rows, before = len(current.rows), self.observe()
        try:
            super().add_row(current, seq, count + len(drafts))
        except kvcore.CapacityError:
            assert count + len(drafts) > 1
            assert drafts or self.manager.footprint(len(real), count) > self.manager.usable
            assert self.observe() == before
            self.seen["row too large"] += 1
        for row, tokens in current.rows[rows:]:
            row.drafts = drafts
            tokens += drafts

    def sample(self, seq, tokens):
        accepted = seq.drafts[: self.pick(0, len(seq.drafts))]
        self.seen["accepted a draft"] += len(accepted) > 0
        self.seen["rejected a draft"] += accepted != seq.drafts
        return accepted + self.new_tokens(1, 1)

    def compact(self):
        if self.pick(0, 1):
            self.drain()
        before = self.manager.stats()
        try:
            moves = self.manager.compact()
        except kvcore.StateError:
            assert before.transfers or any(each.rows for each in self.open)
            return
        for group, copies in enumerate(moves):
            blocks = [self.read_block(source, group) for source, _ in copies]
            for (_, target), block in zip(copies, blocks, strict=True):
                self.write_block(target, block, group)
            self.seen["compacted"] += len(copies) > 0
            self.seen["swapped"] += bool(set(copies[:, 0]) & set(copies[:, 1]))
        after, slab = self.manager.stats(), self.manager.slab_size
        assert (after.groups, after.evicted_blocks) == (before.groups, before.evicted_blocks)
        assert after.stranded == sum(-group.held % slab for group in after.groups)

    def forward(self, current):
        while self.manager.blocking:
            self.finish()
        every = [current.step.tables(group=group) for group in range(len(self.groups))]
        for group, tables in enumerate(every):
            for source, target in tables.copies:
                self.write_block(target, self.read_block(source, group), group)
                self.seen["copied"] += 1
        for row, (seq, tokens) in enumerate(current.rows):
            for group, tables in enumerate(every):
                run = self.recur if self.groups[group].kind == "recurrent" else self.attend
                run(group, tables, row, seq, tokens)
        current.has_run = True

    def attend(self, group, tables, row, seq, tokens):
        start, end = tables.query_start_loc[row : row + 2]
        window, sinks = self.groups[group].window or math.inf, self.groups[group].sinks
        for at in range(start, end):
            index, own = tables.positions[at], tables.seq_lens[row] - (end - at)
            table = tables.block_table[row][: -(-tables.seq_lens[row] // self.size)]
            assert tables.slot_mapping[at] == table[own // self.size] * self.size + own % self.size
            slots = self.slots(table, own, group)
            read = [slot for i, slot in enumerate(slots) if own - i < window or i < sinks]
            wanted = [seq.kv(tokens, i) for i in self.attended(group, index)]
            slot = Slot(seq.kv(tokens, index), 0, any(slot.lossy for slot in read))
            is_right = [slot.of for slot in read] == wanted
            self.write_slot(tables.slot_mapping[at], slot if is_right else GARBAGE, group)

    def recur(self, group, tables, row, seq, tokens):
        start, end = tables.query_start_loc[row : row + 2]
        first, source = tables.positions[start], tables.block_table[row, 0]
        assert tables.seq_lens[row] == first + end - start
        assert tables.slot_mapping[end - 1] >= 0
        state = self.read_block(source, group)[0] if first else None
        is_right = state is None or state.of == seq.kv(tokens, first - 1)
        self.seen["state in place"] += first > 0 and tables.slot_mapping[end - 1] == source
        for at in range(start, end):
            if tables.slot_mapping[at] >= 0:
                slot = Slot(seq.kv(tokens, tables.positions[at]), 0, bool(state and state.lossy))
                block = [slot if is_right else GARBAGE] * self.size
                self.write_block(tables.slot_mapping[at], block, group)

    # --- After every action, and after the last ---

    def settled(self, real):
        return real.computed - real.computed % self.size * (real.scheduled > 0)

    def verify_kv(self, seq, tokens):
        real = seq.real
        self.seen["stranded"] += self.manager.stats().stranded > 0
        if real.loading or not real.computed:
            return
        for number, (group, table) in enumerate(zip(self.groups, real.block_tables, strict=True)):
            if group.kind == "recurrent":
                if not real.scheduled:  # a row may have written over it
                    state = self.read_block(table[0], number)[0]
                    self.verify_slot(seq, tokens, real.computed - 1, state)
                    assert state.quantized == 0
                continue
            gone, sinks = self.gone(number, len(table), real.computed + real.scheduled)
            slots = self.slots(table, None, number)
            for i in self.attended(number, self.settled(real)):
                assert i < sinks or i - gone >= sinks
                self.verify_slot(seq, tokens, i, slots[i if i < sinks else i - gone])
            self.seen["slid"] += gone > 0
            if group.window and self.is_idle(seq):  # blocks that leave a window go at once
                assert len(slots) < sinks + group.window + 2 * self.size

    def verify_that_one_sequence_fits(self):
        """However its blocks are scattered, and whatever the others hold."""
        while self.open:
            self.open.pop().step.abort()
        step = self.manager.step()
        for seq in self.seqs:
            self.drain()
            if seq.real.pending and len(seq.real) <= self.manager.max_length:
                seq.real.truncate(len(seq.real))  # ends its reservation
                others = [other.real for other in self.seqs]
                self.manager.reclaim(self.blocks, [real for real in others if real is not seq.real])
                self.drain()
                self.compact()
                assert step.add(seq.real, 1) == 0
                step.abort()


GROUP_ACTIONS = {
    getattr(GroupDriver, action.__name__): weight
    for action, weight in TIER_ACTIONS.items()
    if action.__name__ not in ("prune", "resize", "replicate", "discover")
} | {GroupDriver.add: 12, GroupDriver.commit: 12, GroupDriver.compact: 2, GroupDriver.fork: 2}

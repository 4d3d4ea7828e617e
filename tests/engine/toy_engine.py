"""A toy model, whose next token is a checksum of the KV that it reads, and a mover for it."""

from collections import deque

import numpy as np

VOCAB = 7


def next_token(tokens):
    return sum((i + 1) * (int(token) + 1) for i, token in enumerate(tokens)) % VOCAB


def answer(prompt, max_tokens, stop=(), first=None):
    output = [] if first is None else [first]
    while len(output) < max_tokens and not set(output[-1:]) & set(stop):
        output.append(next_token([*prompt, *output]))
    return output


class ToyMover:
    """Copies a transfer's blocks when it ends, `delay` rounds late. Every `fails`-th fails."""

    def __init__(self, manager, delay=0, fails=0):
        self.manager, self.delay, self.fails = manager, delay, fails
        sizes = {"device": manager.num_blocks} | {tier.name: tier.size for tier in manager.tiers}
        self.kv = {name: np.full((size, manager.block_size), -9) for name, size in sizes.items()}
        self.flying, self.rounds, self.ended = deque(), 0, 0

    def start(self):
        self.flying += [(self.rounds + self.delay, each) for each in self.manager.transfers()]

    def advance(self):
        self.rounds += 1
        self.start()
        while self.manager.blocking or (self.flying and self.flying[0][0] <= self.rounds):
            self.wait()

    def wait(self):
        self.start()
        if not self.flying:
            return False
        _, transfer = self.flying.popleft()
        self.ended += 1
        failed = self.fails and self.ended % self.fails == 0
        units = np.arange(self.manager.groups[transfer.group].size)
        blocks = self.kv[transfer.source][transfer.source_offsets[:, None] + units]
        self.kv[transfer.target][transfer.target_offsets[:, None] + units] = (
            -9 if failed else blocks
        )
        transfer.finish(0 if failed else None)
        return True


class Toy:
    """Jobs in `branching` are forked at their first token, which is 0 in one and 1 in the other."""

    def __init__(self, scheduler, depth=1):
        manager = scheduler.manager
        self.scheduler, self.depth = scheduler, depth
        self.kv = np.full((manager.num_blocks, manager.block_size), -9)
        if scheduler.mover is not None:
            self.kv = scheduler.mover.kv["device"]
        self.branching, self.open = {}, deque()

    def forward(self, batch):
        tables = batch.step.tables()
        self.kv[tables.copies[:, 1]] = self.kv[tables.copies[:, 0]]
        sampled = []
        for row, job in enumerate(batch.jobs):
            drafts = batch.drafts.get(job, [])
            start, end = tables.query_start_loc[row : row + 2]
            tables.input_ids[end - len(drafts) : end] = drafts
            self.kv.flat[tables.slot_mapping[start:end]] = tables.input_ids[start:end]
            seen = self.kv[tables.block_table[row]].ravel()[: tables.seq_lens[row]]
            tokens = [next_token(seen[: len(seen) - len(drafts)])]
            while len(tokens) <= len(drafts) and tokens[-1] == drafts[len(tokens) - 1]:
                tokens.append(next_token(seen[: len(seen) - len(drafts) + len(tokens)]))
            sampled.append([] if job in self.branching and not job.output else tokens)
        return sampled

    def tick(self):
        scheduler = self.scheduler
        if (batch := scheduler.plan()) is not None:
            assert batch.computed <= scheduler.token_budget
            self.open.append(batch)
        assert self.open, "deadlock"
        if batch is None or len(self.open) == self.depth:
            batch = self.open.popleft()
            scheduler.commit(batch, self.forward(batch))
        for job in list(scheduler.paused):
            self.branching[job] = scheduler.fork(job)
            scheduler.extend(job, 0)
            scheduler.extend(self.branching[job], 1)
        scheduler.manager.check()

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler or self.open):
                return
            self.tick()
        raise AssertionError("no end")

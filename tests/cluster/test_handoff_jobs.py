"""Hand-off between two reference schedulers."""

import numpy as np
import pytest
from test_handoff_drops import Store

import kvcore
from kvcore.cluster import Relay
from kvcore.engine import Job, Scheduler
from kvcore.engine.handoffs import Handoffs

PROMPT = list(range(14))


class Side:
    def __init__(self, store):
        self.manager = kvcore.BlockManager(8, 4)
        self.scheduler = Scheduler(self.manager)
        relay = Relay(store, np.ones((2, 2, 8, 4, 2, 32), np.float32))
        self.handoffs = Handoffs(self.scheduler, relay, "model", lease=600)

    def run(self, job):
        self.scheduler.submit(job)
        while batch := self.scheduler.plan():
            self.scheduler.commit(batch, [[9]])
        return job


@pytest.mark.parametrize("dropper", [None, "prefill", "decode"])
@pytest.mark.parametrize("scope", [{"adapter": "sql"}, {"tokens": PROMPT, "adapter": "sql"}, None])
def test_a_queued_job_imports_nothing_that_either_side_has_dropped(dropper, scope):
    store, job = Store(), Job(PROMPT, 2, adapter="sql")
    prefill, decode = Side(store), Side(store)
    decode.handoffs.expect(job, prefill.handoffs.send(prefill.run(Job(PROMPT, 1, adapter="sql"))))
    if dropper:
        manager = {"prefill": prefill, "decode": decode}[dropper].manager
        manager.drop(**scope) if scope else manager.reset()
    assert decode.run(job).hit_tokens == decode.handoffs.imported_tokens == (0 if dropper else 12)
    assert not store.values and decode.manager.available == prefill.manager.available == 8


def test_a_hand_off_counts_as_one_request_on_each_side():
    store, job = Store(), Job(PROMPT, 2)
    prefill, decode = Side(store), Side(store)
    decode.handoffs.expect(job, prefill.handoffs.send(prefill.run(Job(PROMPT, 1))))
    decode.run(job)
    for side, hit in ((prefill, 0), (decode, 12)):
        stats = side.manager.stats()
        assert (stats.admitted, stats.prompt_tokens, stats.hit_tokens) == (1, 14, hit)

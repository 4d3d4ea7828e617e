"""Generated workloads that read more than they come back to soon."""

from __future__ import annotations

from kvcore.engine.job import check_whole
from kvcore.replay.request import Trace
from kvcore.replay.workloads.draws import Draws

_MEDIAN_DOCUMENT = 1500
_INSTRUCTION_LENGTH = 120
_REQUESTS_PER_SECOND = 4.0
_LOOP_DOCUMENTS = 300
_HOT_DOCUMENTS = 200
_HOT_EXPONENT = 0.7
_MEAN_BURST = 200
_MEAN_LULL = 300
_BULK_SHARE_OF_A_BURST = 0.85


def loop_workload(requests: int = 3000, seed: int = 0) -> Trace:
    """A batch job that goes through the same documents in order, with a new question each time."""
    check_whole("requests", requests, least=1)
    draws = Draws(seed)
    instruction = draws.text(_INSTRUCTION_LENGTH)
    documents = draws.documents(_LOOP_DOCUMENTS, _MEDIAN_DOCUMENT)
    made = [
        draws.question(arrival, instruction, documents[number % _LOOP_DOCUMENTS], type="batch")
        for number, arrival in enumerate(draws.arrivals(requests, _REQUESTS_PER_SECOND))
    ]
    return Trace("built-in loop workload", "generated", made)


def scan_workload(requests: int = 4000, seed: int = 0) -> Trace:
    """Questions about a hot set of documents, and bursts of bulk work that reads others once."""
    check_whole("requests", requests, least=1)
    draws = Draws(seed)
    instruction, bulk_instruction = (draws.text(_INSTRUCTION_LENGTH) for _ in range(2))
    documents = draws.documents(_HOT_DOCUMENTS, _MEDIAN_DOCUMENT)
    asked = draws.zipf(_HOT_DOCUMENTS, requests, _HOT_EXPONENT)

    made, burst = [], False
    for arrival, hot in zip(draws.arrivals(requests, _REQUESTS_PER_SECOND), asked, strict=True):
        if draws.random.rand() < 1 / (_MEAN_BURST if burst else _MEAN_LULL):
            burst = not burst
        if burst and draws.random.rand() < _BULK_SHARE_OF_A_BURST:
            [cold] = draws.documents(1, _MEDIAN_DOCUMENT)
            made.append(draws.question(arrival, bulk_instruction, cold, type="batch"))
        else:
            made.append(draws.question(arrival, instruction, documents[hot], type="retrieval"))
    return Trace("built-in scan workload", "generated", made)

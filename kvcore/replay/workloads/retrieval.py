"""A generated workload of questions about retrieved documents."""

from __future__ import annotations

from kvcore.engine.job import check_whole
from kvcore.replay.request import Trace
from kvcore.replay.workloads.draws import Draws

_DOCUMENTS = 3000
_MEDIAN_DOCUMENT = 900
_POPULARITY_EXPONENT = 0.9
_NEIGHBOURS = 4
_INSTRUCTION_LENGTH = 180
_REQUESTS_PER_SECOND = 4.0


def retrieval_workload(requests: int = 4000, seed: int = 0) -> Trace:
    """One instruction, one to three documents and a question that is never asked again.

    The first document has Zipf popularity. The others are some of its few neighbours, in any
    order, as a search returns them.
    """
    check_whole("requests", requests, least=1)
    draws = Draws(seed)
    instruction = draws.text(_INSTRUCTION_LENGTH)
    documents = draws.documents(_DOCUMENTS, _MEDIAN_DOCUMENT)
    neighbours = draws.random.randint(_DOCUMENTS, size=(_DOCUMENTS, _NEIGHBOURS))
    best = draws.zipf(_DOCUMENTS, requests, _POPULARITY_EXPONENT)

    made = []
    for arrival, first in zip(draws.arrivals(requests, _REQUESTS_PER_SECOND), best, strict=True):
        others = draws.random.permutation(neighbours[first])[: draws.random.randint(3)]
        found = [documents[number] for number in (first, *others)]
        made.append(draws.question(arrival, instruction, *found, type="retrieval"))
    return Trace("built-in retrieval workload", "generated", made)

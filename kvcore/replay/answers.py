"""The tokens that a replayed request generates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np

from kvcore.replay.request import Request

_TOKEN_IDS = 2**31
_WINDOW = 2**20


class Answers:
    """Answers that cause no hit which the trace does not state.

    An unknown answer repeats an id that is in no prompt and in no other answer.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self._unused = _unused_ids(requests)

    def tokens(self, request: Request) -> Iterator[int]:
        if (answer := request.output_tokens) is not None and len(answer):
            return map(int, answer)
        return repeat(next(self._unused))


def _unused_ids(requests: Sequence[Request]) -> Iterator[int]:
    # From the top, where vocabularies do not reach, so that one pass nearly always finds enough.
    for low in range(_TOKEN_IDS - _WINDOW, -1, -_WINDOW):
        unused = np.ones(_WINDOW, dtype=bool)
        for request in requests:
            for ids in (request.ids, request.output_ids):
                if ids is not None:
                    offsets = ids[ids >= low] - low
                    unused[offsets[offsets < _WINDOW]] = False
        yield from (low + int(offset) for offset in np.flatnonzero(unused)[::-1])

"""A document whose KV is cached on its own."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from kvcore._core import _read_integers
from kvcore.errors import ArgumentTypeError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, slots=True, init=False, eq=False, repr=False)
class Segment:
    """A document, for `admit` and `compose`. `len(segment)` is its original length.

    By default it stands for the KV that the model gives the document alone. A compressed one names
    the `extractor` that makes its KV, and the rising `positions` in the document of its slots.
    """

    tokens: NDArray[np.int32]
    positions: NDArray[np.int32]
    extractor: str | bytes | int | None

    def __init__(
        self,
        tokens: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        extractor: str | bytes | int | None = None,
    ) -> None:
        if not isinstance(extractor, str | bytes | int | None):
            raise ArgumentTypeError(
                f"extractor must be its name, a str, bytes or int, not {type(extractor).__name__}"
            )
        ids = _read_integers(tokens, "tokens")
        places = np.arange(len(ids)) if positions is None else positions
        for name, array in ("tokens", ids), ("positions", _read_integers(places, "positions")):
            array.flags.writeable = False
            object.__setattr__(self, name, array)
        object.__setattr__(self, "extractor", extractor)

    @property
    def slots(self) -> int:
        """How many it has, before they are padded to whole blocks."""
        return len(self.positions)

    def __len__(self) -> int:
        return len(self.tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Segment) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[object, ...]:
        return partial(Segment, positions=self.positions, extractor=self.extractor), (self.tokens,)

    def __repr__(self) -> str:
        maker = "" if self.extractor is None else f" in {self.slots} slots by {self.extractor!r}"
        return f"<Segment: {len(self)} tokens{maker}>"

    def _key(self) -> tuple[object, ...]:
        return self.tokens.tobytes(), self.positions.tobytes(), self.extractor

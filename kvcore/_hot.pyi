from collections.abc import Iterable
from typing import Any, Literal, final, overload

import numpy as np
from numpy.typing import NDArray

from kvcore._core import _Integer, _Integers, _Media
from kvcore.results import DeltaTables, FlashInferTables, Tables

@final
class Sequence:
    def __len__(self) -> int: ...
    @property
    def computed(self) -> int: ...
    @property
    def scheduled(self) -> int: ...
    @property
    def loading(self) -> int: ...
    @property
    def pending(self) -> int: ...
    @property
    def lossy(self) -> bool: ...
    @property
    def pruned(self) -> int: ...
    @property
    def splices(self) -> NDArray[np.int64]: ...
    @property
    def positions(self) -> NDArray[np.int64]: ...
    @property
    def loaded(self) -> dict[str, int]: ...
    @property
    def tokens(self) -> NDArray[np.int32]: ...
    @property
    def block_table(self) -> NDArray[np.int32]: ...
    @property
    def block_tables(self) -> list[NDArray[np.int32]]: ...
    def append(self, tokens: _Integer | _Integers, *, media: _Media = ...) -> None: ...
    def truncate(self, length: _Integer) -> None: ...

@final
class Step:
    def __len__(self) -> int: ...
    @property
    def seqs(self) -> list[Sequence]: ...
    def add(
        self,
        seqs: Sequence | Iterable[Sequence],
        counts: _Integer | _Integers,
        *,
        victims: Iterable[Sequence] = ...,
        sources: Sequence | Iterable[Sequence] | None = None,
    ) -> int: ...
    @overload
    def tables(
        self,
        out: Any = None,
        *,
        group: _Integer = 0,
        domain: _Integer | None = None,
        form: Literal["dense"] = "dense",
        pad_block: int = 0,
        pad_slot: int = -1,
        pad_token: int = 0,
        patch: bool = False,
    ) -> Tables: ...
    @overload
    def tables(
        self,
        out: Any = None,
        *,
        group: _Integer = 0,
        domain: _Integer | None = None,
        form: Literal["flashinfer"],
        pad_block: int = 0,
        pad_slot: int = -1,
        pad_token: int = 0,
        patch: bool = False,
    ) -> FlashInferTables: ...
    @overload
    def tables(
        self,
        out: Any,
        *,
        group: _Integer = 0,
        domain: _Integer | None = None,
        form: Literal["delta"],
        pad_block: int = 0,
        pad_slot: int = -1,
        pad_token: int = 0,
        patch: bool = False,
    ) -> DeltaTables: ...
    def share(self, seq: Sequence) -> int: ...
    def common_prefix(self, group: _Integer = 0) -> int: ...
    def commit(
        self, sampled: _Integer | _Integers | Iterable[_Integer | _Integers | None] | None = None
    ) -> NDArray[np.int32]: ...
    def abort(self) -> None: ...

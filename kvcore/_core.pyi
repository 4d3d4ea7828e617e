from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcore._hot import Sequence, Step
from kvcore.group import Group, Stripes
from kvcore.hints import Hints
from kvcore.results import Allocation, CacheEvent, Match, Origin, Pruned, Runs, Stats
from kvcore.retention import Retention
from kvcore.segment import Segment
from kvcore.tier import Tier

class _Array(Protocol):
    def __array__(self) -> Any: ...

class _Scorer(Protocol):
    def score(self, runs: Runs) -> Any: ...

_Integer: TypeAlias = SupportsIndex
_Integers: TypeAlias = Iterable[SupportsIndex] | _Array
_Label: TypeAlias = str | bytes | int
_Media: TypeAlias = Iterable[tuple[int, int, _Label]]

_Runs: TypeAlias = Runs | _Integers

def _pack_tokens(tokens: NDArray[np.int32], /) -> bytes: ...
def _pack_hashes(hashes: NDArray[np.uint64], /) -> bytes: ...
def _read_integers(values: object, name: str) -> NDArray[np.int32]: ...

class BlockManager:
    def __init__(
        self,
        num_blocks: _Integer,
        block_size: _Integer = 16,
        *,
        null_block: bool = False,
        groups: Iterable[Group] | None = None,
        history: _Integer | None = None,
        partial_hits: bool = False,
        key_lookahead: _Integer = 0,
        stripes: Stripes | None = None,
        tiers: Iterable[Tier] = (),
        domains: _Integer = 1,
        max_replicas: _Integer = 1,
        replica_budget: _Integer = 0,
        eviction: str | _Scorer = "lru",
        pin_budget: _Integer = 0,
        quota: float | None = None,
        quotas: Mapping[Any, float] | None = None,
        events: _Integer = 0,
        clock: Callable[[], float] | None = None,
        hash_bits: int = 32,
    ) -> None: ...
    @property
    def num_blocks(self) -> int: ...
    @property
    def block_size(self) -> int: ...
    @property
    def partial_hits(self) -> bool: ...
    @property
    def key_lookahead(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    @property
    def available(self) -> int: ...
    def admit(
        self,
        tokens: _Integers | Segment,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        max_hit: _Integer | None = None,
        store: bool = True,
        exact: bool = False,
        home: _Integer | None = None,
        retention: Retention | None = None,
        kind: str | int | None = None,
        counted: bool = True,
    ) -> Sequence: ...
    def compose(
        self,
        parts: Iterable[_Integers | Segment],
        *,
        recompute: _Integer = 0,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        max_hit: _Integer | None = None,
        store: bool = True,
        exact: bool = False,
        home: _Integer | None = None,
        retention: Retention | None = None,
        kind: str | int | None = None,
    ) -> Sequence: ...
    def lookup(
        self,
        tokens: _Integers | Segment,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        max_hit: _Integer | None = None,
        store: bool = True,
        exact: bool = False,
        home: _Integer | None = None,
        retention: Retention | None = None,
        kind: str | int | None = None,
    ) -> Match: ...
    def step(self, *, lookahead: _Integer = 0, shift: bool = False) -> Step: ...
    def fork(self, seq: Sequence) -> Sequence: ...
    def reserve(
        self, seq: Sequence, length: _Integer, *, victims: Iterable[Sequence] = ()
    ) -> int: ...
    def reclaim(self, blocks: _Integer, victims: Iterable[Sequence]) -> int: ...
    def resume(self, seq: Sequence) -> int: ...
    def release(
        self, seq: Sequence, *, hints: Hints | None = None, valid: _Integer | None = None
    ) -> None: ...
    def allocate(
        self,
        seq: Sequence,
        length: _Integer,
        *,
        victims: Iterable[Sequence] = (),
        states: _Integer = 0,
    ) -> Allocation: ...
    def publish(self, seq: Sequence, computed: _Integer, *, sampled: _Integers = ()) -> None: ...
    def mark_written(self) -> None: ...
    def publish_state(self, seq: Sequence, entry: _Integer, tokens: _Integer) -> None: ...
    def free_state(self, seq: Sequence, entry: _Integer) -> None: ...
    def slide(self, seq: Sequence, tokens: _Integer) -> None: ...
    def roll_back(
        self, seq: Sequence, computed: _Integer, *, length: _Integer | None = None
    ) -> bool: ...
    @property
    def tiers(self) -> tuple[Tier, ...]: ...
    @property
    def domains(self) -> int: ...
    @property
    def blocking(self) -> int: ...
    def load(
        self, seq: Sequence, *, limit: _Integer | None = None, victims: Iterable[Sequence] = ()
    ) -> int: ...
    def transfers(self) -> list[Transfer]: ...
    def runs(
        self, of: str | Sequence = "device", *, blocks: _Integer | None = None, held: bool = False
    ) -> Runs: ...
    def expected(
        self, tier: str = "device", *, after: float = 0, within: float | None = None
    ) -> Runs: ...
    def next_return(self, after: float = 0) -> float: ...
    def overlap(self, seq: Sequence) -> bool: ...
    def demote(
        self, runs: _Runs, tier: str, codec: str | None = None, *, free: bool = False
    ) -> int: ...
    def promote(self, runs: _Runs, tier: str = "device", domain: _Integer | None = None) -> int: ...
    def replicate(self, runs: _Runs, domain: _Integer) -> int: ...
    def prefetch(
        self,
        tokens: _Integers | Segment,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        max_hit: _Integer | None = None,
        exact: bool = False,
        home: _Integer | None = None,
        tier: str = "device",
    ) -> int: ...
    def restore(
        self,
        tier: str,
        tokens: _Integers,
        marks: dict[int, bytes],
        start: _Integer,
        codec: str = "none",
        fidelity: str = "exact",
        group: _Integer = 0,
        *,
        evict: bool = False,
    ) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...
    def prefix(
        self,
        tokens: _Integers | Segment,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
    ) -> tuple[NDArray[np.int32], dict[int, bytes]]: ...
    def origin(self, seq: Sequence) -> Origin: ...
    def clear(self, tier: str, offsets: NDArray[np.int64] | None = None) -> None: ...
    def events(self) -> list[CacheEvent]: ...
    def snapshot(self) -> list[CacheEvent]: ...
    @property
    def groups(self) -> tuple[Group, ...]: ...
    @property
    def slab_size(self) -> int: ...
    @property
    def usable(self) -> int: ...
    @property
    def stripes(self) -> Stripes: ...
    def footprint(self, length: _Integer, count: _Integer = 1) -> int: ...
    def row_footprint(self, seq: Sequence, count: _Integer) -> int: ...
    def _begin_import(
        self, seq: Sequence, tokens: _Integer, victims: Iterable[Sequence], /
    ) -> int: ...
    def _end_import(self, seq: Sequence, tokens: _Integer, /) -> None: ...
    def compact(self) -> list[NDArray[np.int32]]: ...
    @property
    def max_length(self) -> int: ...
    def pin(
        self,
        tokens: _Integers | Segment,
        *,
        ttl: float | None = None,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        exact: bool = False,
    ) -> Pin: ...
    def prune(
        self,
        seq: Sequence,
        keep: _Integers | None = None,
        *,
        blocks: _Integers | None = None,
        renumber: bool = False,
        victims: Iterable[Sequence] = (),
    ) -> Pruned: ...
    def unpin(self, pin: Pin) -> bool: ...
    def drop(
        self,
        tokens: _Integers | Segment | None = None,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        marks: dict[int, bytes] | None = None,
    ) -> int: ...
    def on_drop(
        self, listener: Callable[[NDArray[np.int32], dict[int, bytes], int], object]
    ) -> None: ...
    def resize(
        self, num_blocks: _Integer, *, victims: Iterable[Sequence] = ()
    ) -> NDArray[np.int32]: ...
    def reset(self) -> None: ...
    def stats(self) -> Stats: ...
    def check(self) -> None: ...

class Pin:
    @property
    def tokens(self) -> int: ...

class Transfer:
    @property
    def kind(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def target(self) -> str | None: ...
    @property
    def source_codec(self) -> str: ...
    @property
    def target_codec(self) -> str: ...
    @property
    def source_blocks(self) -> NDArray[np.int32]: ...
    @property
    def target_blocks(self) -> NDArray[np.int32]: ...
    @property
    def source_offsets(self) -> NDArray[np.int64]: ...
    @property
    def target_offsets(self) -> NDArray[np.int64]: ...
    @property
    def spans(self) -> NDArray[np.int32]: ...
    @property
    def blocking(self) -> bool: ...
    @property
    def urgent(self) -> bool: ...
    @property
    def current(self) -> bool: ...
    @property
    def fidelity(self) -> str: ...
    @property
    def filled(self) -> int: ...
    @property
    def group(self) -> int: ...
    @property
    def start(self) -> int: ...
    @property
    def tokens(self) -> NDArray[np.int32]: ...
    @property
    def marks(self) -> dict[int, bytes]: ...
    def finish(self, arrived: _Integer | None = None, *, keep_source: bool = False) -> None: ...
    def __len__(self) -> int: ...

class BlockAllocator:
    def __init__(
        self,
        num_blocks: _Integer,
        *,
        sizes: _Integers = (1,),
        slab_size: _Integer | None = None,
        domains: _Integer = 1,
    ) -> None: ...
    @property
    def num_blocks(self) -> int: ...
    @property
    def available(self) -> int: ...
    def allocate(
        self,
        count: _Integer,
        *,
        size_class: int = 0,
        domain: _Integer | _Integers | None = None,
        spill: bool = False,
    ) -> NDArray[np.int32] | None: ...
    def allocate_one(
        self, *, size_class: int = 0, domain: _Integer | None = None, spill: bool = False
    ) -> int | None: ...
    def retain(self, blocks: _Integer | _Integers, *, size_class: int = 0) -> None: ...
    def free(self, blocks: _Integer | _Integers, *, size_class: int = 0) -> None: ...
    def references(self, block: _Integer, *, size_class: int = 0) -> int: ...
    def domain_of(self, block: _Integer, *, size_class: int = 0) -> int: ...
    def count_available(self, *, size_class: int = 0, domain: _Integer | None = None) -> int: ...
    def check(self) -> None: ...

class Found:
    @property
    def tokens(self) -> int: ...
    @property
    def blocks(self) -> NDArray[np.int32]: ...
    @property
    def path(self) -> list[tuple[int, int]]: ...

class Hold:
    @property
    def blocks(self) -> NDArray[np.int32]: ...
    @property
    def path(self) -> list[tuple[int, int]]: ...

class RouterIndex:
    def __init__(self, block_size: _Integer, tiers: Iterable[str], /) -> None: ...
    @property
    def block_size(self) -> int: ...
    def apply(self, worker: int, events: Iterable[CacheEvent]) -> int: ...
    def remove_worker(self, worker: int, /) -> None: ...
    def overlaps(
        self,
        names: dict[int, Hashable],
        tokens: _Integers,
        salt: _Label | None,
        adapter: _Label | None,
        media: _Media,
    ) -> dict[Hashable, dict[str, int]]: ...
    def overlap_table(
        self,
        workers: NDArray[np.uint64],
        tokens: _Integers,
        salt: _Label | None,
        adapter: _Label | None,
        media: _Media,
    ) -> tuple[tuple[str, ...], NDArray[np.float64]]: ...
    def stats(self) -> tuple[int, int, int, int]: ...
    def check(self) -> None: ...

def survey_fleet(
    load: NDArray[np.float64],
    own_load: NDArray[np.float64],
    work: NDArray[np.float64],
    blocks: NDArray[np.float64],
    awaited: list[int],
    weight: float,
    max_load_ratio: float | None,
    /,
) -> tuple[Any, ...]: ...

class PrefixIndex:
    def __init__(
        self,
        block_size: _Integer = 16,
        *,
        num_blocks: _Integer | None = None,
        eviction: str | _Scorer = "lru",
        clock: Callable[[], float] | None = None,
        hash_bits: int = 32,
    ) -> None: ...
    @property
    def block_size(self) -> int: ...
    @property
    def cached(self) -> int: ...
    @property
    def held(self) -> int: ...
    def match(
        self,
        tokens: _Integers,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
    ) -> NDArray[np.int32]: ...
    def insert(
        self,
        tokens: _Integers,
        blocks: _Integers,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        retention: Retention | None = None,
        kind: str | int | None = None,
        hints: Hints | None = None,
    ) -> NDArray[np.int32]: ...
    def find(
        self,
        tokens: _Integers,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        max_hit: _Integer | None = None,
    ) -> Found: ...
    def extend(
        self, hold: Hold, blocks: _Integers, tokens: _Integers = ()
    ) -> NDArray[np.int32]: ...
    def hold(
        self,
        tokens: _Integers | Found,
        *,
        salt: _Label | None = None,
        adapter: _Label | None = None,
        media: _Media = (),
        retention: Retention | None = None,
        kind: str | int | None = None,
        counted: bool = True,
    ) -> Hold: ...
    def release(self, hold: Hold, *, hints: Hints | None = None) -> None: ...
    def evict(self, count: _Integer) -> NDArray[np.int32]: ...
    def check(self) -> None: ...

class kernels:
    """The private submodule behind `kvcore.storage`."""

    class Dtype: ...
    class Codec: ...
    class Path: ...

    class BlockShape:
        def __init__(
            self, layers: int, tokens: int, heads: int, dim: int, dtype: kernels.Dtype, /
        ) -> None: ...

    class Pool:
        def __init__(
            self, shape: kernels.BlockShape, num_blocks: int, planes: list[NDArray[Any]], /
        ) -> None: ...

    class RawPool:
        def __init__(self, num_blocks: int, planes: list[NDArray[Any]], /) -> None: ...

    @staticmethod
    def gather_raw(
        pool: RawPool, blocks: _Integers, out: NDArray[np.uint8], offsets: NDArray[np.int64], /
    ) -> None: ...
    @staticmethod
    def scatter_raw(
        data: NDArray[np.uint8], offsets: NDArray[np.int64], pool: RawPool, blocks: _Integers, /
    ) -> None: ...
    @staticmethod
    def copy_records(
        size: int,
        data: NDArray[np.uint8],
        data_offsets: NDArray[np.int64],
        out: NDArray[np.uint8],
        out_offsets: NDArray[np.int64],
        /,
    ) -> None: ...
    @staticmethod
    def gather(
        pool: Pool,
        blocks: _Integers,
        codec: Codec,
        out: NDArray[np.uint8],
        offsets: NDArray[np.int64],
        filled: int | None,
        path: Path,
        /,
    ) -> None: ...
    @staticmethod
    def scatter(
        data: NDArray[np.uint8],
        offsets: NDArray[np.int64],
        codec: Codec,
        pool: Pool,
        blocks: _Integers,
        path: Path,
        /,
    ) -> None: ...
    @staticmethod
    def recode(
        shape: BlockShape,
        data: NDArray[np.uint8],
        data_offsets: NDArray[np.int64],
        data_codec: Codec,
        out: NDArray[np.uint8],
        out_offsets: NDArray[np.int64],
        out_codec: Codec,
        filled: int | None,
        path: Path,
        /,
    ) -> None: ...
    @staticmethod
    def move_slots(
        pool: Pool,
        moves: NDArray[np.int64],
        frequencies: tuple[float, ...],
        interleaved: bool,
        path: Path,
        /,
    ) -> None: ...
    @staticmethod
    def is_supported(path: Path, /) -> bool: ...
    @staticmethod
    def encoded_size(shape: BlockShape, codec: Codec, /) -> int: ...
    @staticmethod
    def check_blocks(pool: Pool, blocks: _Integers, is_target: bool, /) -> NDArray[np.int32]: ...
    @staticmethod
    def check_offsets(
        buffer_size: int, offsets: NDArray[np.int64], size: int, is_target: bool, /
    ) -> None: ...
    @staticmethod
    def cast_to_fp8(values: NDArray[np.float32], path: Path, /) -> NDArray[np.uint8]: ...

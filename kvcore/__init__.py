"""The KV cache memory manager of an LLM serving engine. Start with `BlockManager`."""

try:
    from kvcore._core import BlockAllocator, BlockManager, Found, Hold, Pin, PrefixIndex, Transfer
except ModuleNotFoundError as error:
    if error.name != "kvcore._core":
        raise
    raise ImportError(
        f"kvcore was imported from {__path__[0]}, which has no compiled core. A source checkout "
        "hides an installed kvcore: leave that folder, or run `pip install -e .` in it."
    ) from None
from kvcore._hot import Sequence, Step
from kvcore.errors import (
    ArgumentError,
    ArgumentTypeError,
    CapacityError,
    Error,
    HandleError,
    InvariantError,
    StateError,
)
from kvcore.group import Group, Stripes
from kvcore.hints import Hints
from kvcore.installed import get_cmake_dir, get_include
from kvcore.results import (
    Allocation,
    CacheEvent,
    DeltaTables,
    FlashInferTables,
    GroupStats,
    Match,
    Origin,
    Pruned,
    RunEvents,
    Runs,
    Stats,
    Tables,
    TierStats,
)
from kvcore.retention import Retention
from kvcore.segment import Segment
from kvcore.tier import Tier

__version__ = "0.1.0"

__all__ = [
    "Allocation",
    "ArgumentError",
    "ArgumentTypeError",
    "BlockAllocator",
    "BlockManager",
    "CacheEvent",
    "CapacityError",
    "DeltaTables",
    "Error",
    "FlashInferTables",
    "Found",
    "Group",
    "GroupStats",
    "HandleError",
    "Hints",
    "Hold",
    "InvariantError",
    "Match",
    "Origin",
    "Pin",
    "PrefixIndex",
    "Pruned",
    "Retention",
    "RunEvents",
    "Runs",
    "Segment",
    "Sequence",
    "StateError",
    "Stats",
    "Step",
    "Stripes",
    "Tables",
    "Tier",
    "TierStats",
    "Transfer",
    "get_cmake_dir",
    "get_include",
]

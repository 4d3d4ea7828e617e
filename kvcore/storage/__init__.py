"""Where KV bytes live, and how they move. Start with `Storage` and `Mover`."""

from kvcore.storage.backend import Backend
from kvcore.storage.codecs import CODECS, get_codec
from kvcore.storage.disk import DiskTier
from kvcore.storage.layout import BlockShape, Pool
from kvcore.storage.memory import MemoryTier
from kvcore.storage.mover import Mover
from kvcore.storage.moves import move_slots
from kvcore.storage.probe import Probe
from kvcore.storage.rope import Rope
from kvcore.storage.shared import SharedTier
from kvcore.storage.shm import SharedMemory
from kvcore.storage.shm_segment import remove_pool
from kvcore.storage.shm_tier import PoolTier
from kvcore.storage.storage import Storage
from kvcore.storage.tier import TierSpec
from kvcore.storage.valkey_tier import ValkeyTier

__all__ = [
    "CODECS",
    "Backend",
    "BlockShape",
    "DiskTier",
    "MemoryTier",
    "Mover",
    "Pool",
    "PoolTier",
    "Probe",
    "Rope",
    "SharedMemory",
    "SharedTier",
    "Storage",
    "TierSpec",
    "ValkeyTier",
    "get_codec",
    "move_slots",
    "remove_pool",
]

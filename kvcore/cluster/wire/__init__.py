"""vLLM's wire format for KV events, to and from `CacheEvent`s. It knows no sockets."""

from kvcore.extras import require

require("events", "msgspec")

from kvcore.cluster.wire.labels import spell  # noqa: E402
from kvcore.cluster.wire.reader import Message, Reader, parse  # noqa: E402
from kvcore.cluster.wire.writer import Writer  # noqa: E402

__all__ = ["Message", "Reader", "Writer", "parse", "spell"]

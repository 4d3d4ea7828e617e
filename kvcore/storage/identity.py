"""What must be equal for KV that one process wrote to be of use to another."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

import kvcore
from kvcore.storage import record
from kvcore.storage.layout import BlockShape


def describe(
    identity: str,
    shard: int | str,
    shape: BlockShape,
    payloads: Mapping[str, int],
    groups: Sequence[kvcore.Group],
) -> bytes:
    """Its hash is the parent of every first block. `payloads` is a unit's bytes in each codec."""
    if not isinstance(identity, str) or not identity:
        raise kvcore.ArgumentError(
            f"the identity is {identity!r}; give a string that names the model's weights"
        )
    fields = {
        "format": record.VERSION,
        "identity": identity,
        "shard": str(shard),
        "dtype": str(shape.dtype),
        "codecs": dict(payloads),
        "layers": shape.layers,
        "block_size": shape.block_size,
        "kv_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        # A state is the same whichever interval it was saved at.
        "groups": [[g.kind, g.size, g.window, g.sinks, g.layers] for g in groups],
    }
    return json.dumps(fields, sort_keys=True, default=int).encode() + b"\n"

"""The sizes of a decoder-only transformer that decide its memory and its time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvcore import ArgumentError, BlockManager, Group
from kvcore.engine.groups import LayerGroups, layer_groups
from kvcore.storage import BlockShape


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """Parameters are those of matrices. Norms and biases, a tiny share, are left out.

    Attributes:
        name: A preset's name, or the path of a `config.json`.
        kv_heads: The parts that a token's KV can be split into. MLA's latent is one part.
        kv_head_size: The values that one of them caches for a token in a layer, key and value.
        query_size, value_size: Of one attention head.
        shared_parameters: Those in the layers that every token passes through.
        expert_parameters: Those of the routed experts, in all layers.
        expert_share: The share of the routed experts that one token uses.
        head_parameters: Those of the output projection.
        embedding_parameters: Those that are only looked up, and are not tied to the head.
        value_bytes: Of a cached value or an activation, and of the head's and embeddings' weights.
        layer_weight_bytes: Of a weight in the layers: less than `value_bytes` if it is quantized.
        mixed: Its `config.json`, if it has window or recurrent layers that are modelled as such.
        notes: What the shape cannot express, for the user to see.
    """

    name: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    kv_head_size: int
    query_size: int
    value_size: int
    shared_parameters: int
    expert_parameters: int = 0
    expert_share: float = 0.0
    head_parameters: int
    embedding_parameters: int = 0
    value_bytes: int = 2
    layer_weight_bytes: float = 2
    mixed: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    notes: tuple[str, ...] = ()

    @property
    def kv_bytes_per_token(self) -> int:
        """If every layer kept every token."""
        return self.layers * self.kv_heads * self.kv_head_size * self.value_bytes

    def layout(self, block_size: int) -> LayerGroups:
        """Its groups, and the unit that codecs size. MLA's latent is half key and half value."""
        dtype = "float32" if self.value_bytes == 4 else "float16"
        if self.mixed is not None:
            return layer_groups(self.mixed, block_size, dtype=dtype)
        unit = BlockShape(self.layers, block_size, self.kv_heads, -(-self.kv_head_size // 2), dtype)
        return LayerGroups((Group(),), unit)

    def check_groups(self, manager: BlockManager) -> None:
        """With other groups, the manager's counts would not be of this model's bytes."""
        groups = self.layout(manager.block_size).groups
        if [(g.kind, g.size) for g in manager.groups] != [(g.kind, g.size) for g in groups]:
            raise ArgumentError(
                f"the manager's groups are not those of {self.name}; give it "
                "groups=model.layout(block_size).groups"
            )

    @property
    def parameters(self) -> int:
        in_layers = self.shared_parameters + self.expert_parameters
        return in_layers + self.head_parameters + self.embedding_parameters

    @property
    def active_parameters(self) -> int:
        """All but those of the experts that a token does not use."""
        return self.parameters - round(self.expert_parameters * (1 - self.expert_share))

    @property
    def weight_bytes(self) -> int:
        in_layers = (self.shared_parameters + self.expert_parameters) * self.layer_weight_bytes
        outside = (self.head_parameters + self.embedding_parameters) * self.value_bytes
        return round(in_layers) + outside

"""A model's layer groups, and how their blocks lie in one arena."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvcore.engine.config_file import Config, config_file
from kvcore.engine.layer_kinds import layers_by_kind
from kvcore.engine.profile_file import ProfileError
from kvcore.engine.states import StatePart, state_parts
from kvcore.errors import ArgumentError, ArgumentTypeError
from kvcore.group import Group
from kvcore.storage.layout import BlockShape

_LEAST_INTERVAL = 256
_INTERVAL_WITHOUT_KV = 4096


@dataclass(frozen=True)
class LayerGroups:
    """The arena is an array of `(num_blocks, *unit.dims)`, whose axes `Pool` calls "BLKNHD".

    Attributes:
        groups: For `BlockManager`: those that the model has of full, window and recurrent.
        unit: One block of KV for `unit.layers` layers. An attention group's block is its layers'
            KV, in the order of `group.layers`, and fills its units.
        state: The arrays in a recurrent group's block. Padding follows them.
    """

    groups: tuple[Group, ...]
    unit: BlockShape
    state: tuple[StatePart, ...] = ()

    @property
    def state_bytes(self) -> int:
        """Without the padding."""
        return sum(part.nbytes for part in self.state)

    @property
    def slab_size(self) -> int:
        return math.lcm(*(group.size for group in self.groups))


def layer_groups(
    config: Mapping[str, Any] | str | os.PathLike[str],
    block_size: int = 16,
    *,
    dtype: Any = None,
    checkpoint: int | None = None,
) -> LayerGroups:
    """The groups of a `config.json`: its entries, its path, or the folder that holds it.

    `dtype` is the KV's, by default the model's. `checkpoint` is a recurrent group's interval; by
    default the checkpoints take at most as much memory as the KV between them. Raises
    `ProfileError`, with the reason, for a model whose cache groups cannot describe.
    """
    if isinstance(config, str | os.PathLike):
        with config_file(config) as entries:
            return layer_groups(entries, block_size, dtype=dtype, checkpoint=checkpoint)
    if not isinstance(config, Mapping):
        raise ArgumentTypeError(
            f"config must be a dict or a path, not {type(config).__name__}; "
            "of a transformers config, give config.to_dict()"
        )
    return _plan(Config(config), block_size, dtype, checkpoint)


def _plan(config: Config, block_size: int, dtype: Any, checkpoint: int | None) -> LayerGroups:
    unit = BlockShape(1, block_size, 1, 1, config.dtype() if dtype is None else dtype)
    if checkpoint is not None:
        Group("recurrent", checkpoint=checkpoint)
        if checkpoint % block_size:
            raise ArgumentError(
                f"checkpoint is {checkpoint} but must be a multiple of the block size, {block_size}"
            )
    layers = layers_by_kind(config)
    recurrent = layers.pop("recurrent", ())
    groups = []
    if layers:
        kv_heads, head_dim = _heads(config)
        each = math.gcd(*map(len, layers.values()))
        unit = replace(unit, layers=each, kv_heads=kv_heads, head_dim=head_dim)
        if full := layers.get("full"):
            groups.append(Group("full", len(full) // each, layers=full))
        if sliding := layers.get("window"):
            window = config.size("sliding_window")
            groups.append(Group("window", len(sliding) // each, window=window, layers=sliding))
    if not recurrent:
        return LayerGroups(tuple(groups), unit)

    state = state_parts(config, len(recurrent), unit.dtype)
    units = -(-sum(part.nbytes for part in state) // unit.nbytes)
    if groups:
        # Padded to a multiple of the other sizes, a state is exactly one slab.
        multiple = math.lcm(*(group.size for group in groups))
        size = -(-units // multiple) * multiple
        tokens = max(size * block_size // sum(group.size for group in groups), _LEAST_INTERVAL)
    else:
        unit, size, tokens = replace(unit, head_dim=units), 1, _INTERVAL_WITHOUT_KV
    if checkpoint is None:
        checkpoint = block_size << (-(-tokens // block_size) - 1).bit_length()
    groups.append(Group("recurrent", size, checkpoint=checkpoint, layers=recurrent))
    return LayerGroups(tuple(groups), unit, state)


def _heads(config: Config) -> tuple[int, int]:
    if config.get("kv_lora_rank") is not None:
        # MLA caches one latent and one rotary key, which count as half key and half value.
        return 1, -(-(config.size("kv_lora_rank") + config.size("qk_rope_head_dim")) // 2)
    kv_heads, head_dim = config.heads()
    if (value := config.size("v_head_dim", head_dim)) != head_dim:
        raise ProfileError(
            f"its keys have {head_dim} numbers and its values {value}, but a block's are alike"
        )
    return kv_heads, head_dim

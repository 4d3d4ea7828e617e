"""The arrays that a model's recurrent layers keep for a sequence."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from kvcore.engine.config_file import Config
from kvcore.engine.profile_file import ProfileError, shown
from kvcore.storage.layout import DTYPES

_Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class StatePart:
    """One contiguous array within a recurrent group's block."""

    name: str
    """Either "recurrent", the scan's state, or "conv", the convolution's latest inputs."""
    shape: tuple[int, ...]
    """The group's layers, then the axes that transformers caches for one sequence."""
    dtype: str
    offset: int
    """In bytes, from the start of the block."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype]


def state_parts(config: Config, layers: int, dtype: str) -> tuple[StatePart, ...]:
    if config.family not in _FAMILIES:
        raise ProfileError(
            f"model_type {shown(config.family)} has recurrent layers whose state is not known; "
            f"describe it with kvcore.Group, or use one of {', '.join(sorted(_FAMILIES))}"
        )
    parts, offset = [], 0
    # A scan accumulates in float32. Its part comes first, so that every part is aligned.
    for name, shape in _FAMILIES[config.family](config).items():
        part = StatePart(name, (layers, *shape), dtype if name == "conv" else "float32", offset)
        parts.append(part)
        offset += part.nbytes
    return tuple(parts)


def _expanded(config: Config) -> int:
    return config.size("expand", 2) * config.size("hidden_size")


def _mamba(config: Config) -> _Shapes:
    width = _expanded(config)
    if config.family != "jamba":  # where that entry is the MLP's
        width = config.size("intermediate_size", width)
    return {
        "recurrent": (width, config.size("state_size")),
        "conv": (width, config.size("conv_kernel")),
    }


def _mamba2(config: Config) -> _Shapes:
    if config.family == "mamba2":
        heads, size = config.size("num_heads"), config.size("head_dim")
    elif config.family == "nemotron_h":
        heads, size = config.size("mamba_num_heads"), config.size("mamba_head_dim")
    else:
        heads, width = config.size("mamba_n_heads"), config.size("mamba_d_ssm", _expanded(config))
        if width % heads:
            raise ProfileError(f"mamba_n_heads is {heads} but must divide the width, {width}")
        size = width // heads
    state = config.size("state_size")
    channels = heads * size + 2 * config.size("n_groups") * state
    return {"recurrent": (heads, size, state), "conv": (channels, config.size("conv_kernel"))}


def _gated_delta(config: Config) -> _Shapes:
    key, value = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    heads = config.size("linear_num_value_heads")
    channels = 2 * config.size("linear_num_key_heads") * key + heads * value
    return {
        "recurrent": (heads, key, value),
        "conv": (channels, config.size("linear_conv_kernel_dim")),
    }


def _short_convolution(config: Config) -> _Shapes:
    return {"conv": (config.size("hidden_size"), config.size("conv_L_cache"))}


_FAMILIES: dict[str, Callable[[Config], _Shapes]] = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba"), _mamba),
    **dict.fromkeys(("mamba2", "bamba", "falcon_h1", "granitemoehybrid", "nemotron_h"), _mamba2),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _gated_delta),
    "lfm2": _short_convolution,
}

"""Reads the entries of a Hugging Face `config.json`, without transformers."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvcore.engine.profile_file import ProfileError, read_profile, shown
from kvcore.storage.layout import DTYPES

_MAX_SIZE = 2**31 - 1
_OTHER_NAMES = {
    "num_hidden_layers": ("n_layer",),
    "hidden_size": ("n_embd", "n_embed"),
    "num_attention_heads": ("n_head",),
    "num_key_value_heads": ("num_kv_heads",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "dtype": ("torch_dtype",),
    "layer_types": ("layers_block_type",),
    "sliding_window_pattern": ("_sliding_window_pattern",),
    "head_dim": ("attention_head_dim",),
    "conv_kernel": ("mamba_d_conv",),
    "state_size": ("mamba_d_state", "ssm_state_size"),
    "expand": ("mamba_expand",),
    "n_groups": ("mamba_n_groups",),
}
# A multimodal model's file leaves out those entries of its text part that have these values.
_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma3_text": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
        "vocab_size": 262_208,
    },
    "mistral": {"sliding_window": 4096},
}


@contextmanager
def config_file(model: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The entries of a `config.json`, or of a folder's. Errors in the block name the file."""
    name = os.fspath(model)
    path = os.path.join(name, "config.json") if os.path.isdir(name) else name
    try:
        yield _parse(read_profile(path))
    except ProfileError as error:
        raise ProfileError(f"{path}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"is not JSON ({error}); give the model's config.json") from None
    if not isinstance(entries, dict):
        raise ProfileError("is not a JSON object; give the model's config.json")
    return entries


class Config:
    """Entries under any of their names, the text part's first. A null is a missing entry."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        text = entries.get("text_config")
        self._levels = [text, entries] if isinstance(text, Mapping) else [entries]
        self.family = str(self.get("model_type"))
        given = self.names()
        defaults = _DEFAULTS.get(self.family, {})
        self._levels.append({key: defaults[key] for key in defaults.keys() - given})
        if self.flag("is_encoder_decoder", False):
            raise ProfileError("this is an encoder-decoder model; give a decoder-only one")

    def names(self) -> set[str]:
        return {str(name) for level in self._levels for name in level}

    def find(self, key: str) -> tuple[str, Any]:
        for level in self._levels:
            for name in (key, *_OTHER_NAMES.get(key, ())):
                if level.get(name) is not None:
                    return name, level[name]
        return key, None

    def get(self, key: str) -> Any:
        return self.find(key)[1]

    def size(self, key: str, default: int | None = None) -> int:
        """A size with a default of 0 may be 0."""
        name, value = self.find(key)
        if value is None:
            if default is None:
                raise ProfileError(f"{key} is missing; add it, or give the model's config.json")
            return default
        least = 0 if default == 0 else 1
        if type(value) not in (int, float) or not least <= value <= _MAX_SIZE or value % 1:
            raise ProfileError(
                f"{name} is {shown(value)} but must be a whole number from {least} to {_MAX_SIZE}"
            )
        return int(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key)
        if value is not None and not isinstance(value, bool):
            raise ProfileError(f"{key} is {shown(value)} but must be true or false")
        return default if value is None else value

    def items(self, key: str) -> list[Any]:
        name, value = self.find(key)
        if value is not None and not isinstance(value, list | tuple):
            raise ProfileError(f"{name} is {shown(value)} but must be a list")
        return list(value or ())

    def dtype(self) -> str:
        name, dtype = self.find("dtype")
        if dtype is not None and str(dtype) not in DTYPES:
            raise ProfileError(f"{name} is {shown(dtype)}; use one of {', '.join(DTYPES)}")
        return str(dtype or "float16")

    def ropes(self) -> list[Mapping[str, Any]]:
        """The RoPE parameters: one set, or one for each type of layer. Each has a `rope_type`."""
        given = self.get("rope_scaling") or self.get("rope_parameters")
        if not isinstance(given, Mapping):
            return []
        sets = [each for each in given.values() if isinstance(each, Mapping)] or [given]
        return [{**each, "rope_type": each.get("rope_type") or each.get("type")} for each in sets]

    def positions(self) -> int:
        """The length of the longest sequence, or 0 if the file does not say.

        Model cards have users add RoPE scaling and leave `max_position_embeddings` as it is.
        Dynamic scaling does not count, since beyond that length it changes the KV of every token.
        """
        longest = stated = self.size("max_position_embeddings", 0)
        for rope in self.ropes():
            factor, base = rope.get("factor") or 1, stated
            if rope["rope_type"] == "yarn":
                base = Config(rope).size("original_max_position_embeddings", stated)
            # Gemma 3's stated length includes its linear scaling.
            elif rope["rope_type"] != "linear" or self.family == "gemma3_text":
                continue
            if type(factor) not in (int, float) or not 0 < factor <= _MAX_SIZE:
                raise ProfileError(f"the RoPE factor is {shown(factor)} but must be above 0")
            longest = max(longest, int(base * factor))
        return longest if stated else 0

    def heads(self) -> tuple[int, int]:
        """The KV heads of MHA, GQA or MQA, and the size of a key or a value in one of them."""
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        if hidden % heads and self.get("head_dim") is None:
            raise ProfileError(f"{heads} heads do not divide hidden_size {hidden}; add head_dim")
        kv_heads = self.size("num_key_value_heads", heads)
        # Falcon's files set both flags, and then multi_query does not count.
        if self.flag("multi_query", False) and not self.flag("new_decoder_architecture", False):
            kv_heads = 1
        if heads % kv_heads:
            raise ProfileError(
                f"num_key_value_heads is {kv_heads} but must divide the {heads} heads"
            )
        return kv_heads, self.size("head_dim", hidden // heads or 1)

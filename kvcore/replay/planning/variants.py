"""A model as it is, and as it would be with other attention, a codec or a window."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvcore.engine.simulated import ModelShape
from kvcore.errors import ArgumentError
from kvcore.group import Group
from kvcore.storage import CODECS

_USUAL_KV_HEADS = 8


@dataclass(frozen=True)
class Variant:
    """`codec` is that of the device's own pool."""

    name: str
    model: ModelShape
    codec: str = "none"


def variants(
    model: ModelShape, *, kv_heads: int | None = None, window: int = 4096
) -> list[Variant]:
    """The model itself comes first, and each of the others differs from it in one thing.

    `kv_heads` is the GQA variant's. By default that is the model's own number if it has GQA, and
    otherwise the largest up to 8 that makes groups.
    """
    own, counts = _attention(model), [model.heads, _grouped_heads(model, kv_heads), 1]
    found = [Variant(f"{own} (own)", model)]
    if not _attention_groups(model):
        return found
    for count in dict.fromkeys(counts):
        other = _with_kv_heads(model, count)
        if own == "MLA" and count == model.heads:
            found.append(Variant("MHA (MLA expanded)", other))
        elif own == "MLA" or count != model.kv_heads:
            found.append(Variant(_attention(other), other))
    found += [Variant(name, model, name) for name, codec in CODECS.items() if not codec.exact]
    if (windowed := _with_window(model, window)) is not None:
        found.append(Variant(f"window of {window:,}", windowed))
    return found


def _attention(model: ModelShape) -> str:
    if _is_latent(model):
        return "MLA"
    if model.kv_heads == model.heads:
        return "MHA"
    return "MQA" if model.kv_heads == 1 else f"GQA-{model.kv_heads}"


def _is_latent(model: ModelShape) -> bool:
    return model.kv_head_size != model.query_size + model.value_size


def _attention_groups(model: ModelShape) -> list[Group]:
    return [group for group in model.layout(1).groups if group.kind != "recurrent"]


def _grouped_heads(model: ModelShape, given: int | None) -> int:
    if given is None:
        if 1 < model.kv_heads < model.heads:
            return model.kv_heads
        most = min(_USUAL_KV_HEADS, model.heads // 2)
        return max((n for n in range(1, most + 1) if not model.heads % n), default=1)
    if given < 1 or model.heads % given:
        raise ArgumentError(
            f"{given} KV heads cannot share the {model.heads} heads of {model.name}; give a "
            f"divisor of {model.heads}"
        )
    return given


def _with_kv_heads(model: ModelShape, kv_heads: int) -> ModelShape:
    """The key and value projections change with them. MLA's have no counterpart, and stay."""
    size = model.query_size + model.value_size
    added = 0 if _is_latent(model) else (kv_heads - model.kv_heads) * size * model.hidden_size
    layers = sum(len(group.layers) or model.layers for group in _attention_groups(model))
    other = replace(
        model,
        kv_heads=kv_heads,
        kv_head_size=size,
        shared_parameters=model.shared_parameters + layers * added,
    )
    return other if model.mixed is None else replace(other, mixed=_entries(other))


def _with_window(model: ModelShape, window: int) -> ModelShape | None:
    """None if a layer has both attention and a state, which no layer type gives a window."""
    groups = model.layout(1).groups
    states = {layer for group in groups if group.kind == "recurrent" for layer in group.layers}
    attending = {layer for group in _attention_groups(model) for layer in group.layers}
    if states & attending:
        return None
    types = ["sliding_attention"] * model.layers
    if model.mixed is not None:
        for layer in set(range(model.layers)) - attending:
            types[layer] = "linear_attention" if layer in states else "mlp"
    entries = _entries(model, layer_types=types, sliding_window=window, max_position_embeddings=0)
    return replace(model, mixed=entries)


def _entries(model: ModelShape, **changes: Any) -> dict[str, Any]:
    """A config whose layer groups have the shape's KV heads."""
    size = -(-model.kv_head_size // 2)
    entries = dict(model.mixed or {})
    text = entries.pop("text_config", None)
    entries |= text if isinstance(text, Mapping) else {}
    return entries | {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": size,
        "v_head_dim": size,
        "kv_lora_rank": None,
        "multi_query": False,
        **changes,
    }

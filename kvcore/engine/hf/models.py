"""Which models have KV that can be reused, and for how long."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

import kvcore
from kvcore.engine.adapters import adapter_obstacle


def check_model(model: Any) -> None:
    """Raises unless each token's KV depends only on the tokens up to it, and all of it is kept."""
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise kvcore.ArgumentTypeError(
            f"a {type(model).__name__} is not a transformers model that can generate; load one "
            "with AutoModelForCausalLM, or pass get_base_model() of a PEFT LoRA model"
        )
    if reason := _obstacle(model) or adapter_obstacle(model):
        raise kvcore.ArgumentError(
            f"the KV of {type(model).__name__} cannot be reused, because {reason}; "
            "call model.generate itself, or see whether kvcore.engine.torch.Engine lists the model"
        )


def cache_argument(model: PreTrainedModel) -> str:
    """What this model calls its cache, which differs between releases. May be empty."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), "")


def placement(model: PreTrainedModel) -> Hashable:
    """What decides the devices and the dtype of the KV, apart from the weights' own dtype."""
    device = model.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    devices = [weight.device for weight in model.parameters()]
    return torch.get_autocast_dtype(device) if autocast else None, *devices


def _obstacle(model: Any) -> str | None:
    config = model.config
    if config.is_encoder_decoder:
        return "it has an encoder"
    if config.get_text_config(decoder=True) is not config:
        return _layer_obstacle(model) or "it takes other inputs than text"
    flags = [getattr(m, f, True) for m in model.modules() for f in ("is_causal", "is_decoder")]
    if not getattr(config, "is_causal", True) or not all(flags):
        return "its attention is not causal"
    return _layer_obstacle(model)


def _layer_obstacle(model: Any) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if not model._supports_default_dynamic_cache() or getattr(model, "_is_stateful", False):
        return "it has recurrent state or a cache of its own kind"
    if not cache_argument(model):
        return "it takes no KV cache"
    if any(type(layer) is not DynamicLayer for layer in DynamicCache(config=config).layers):
        return "it has sliding-window, recurrent or other layers that do not keep all their KV"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind = parameters.get("rope_type", "")
        if "dynamic" in kind or kind == "longrope":
            return f"its {kind!r} RoPE changes with the length of the sequence"
    return None

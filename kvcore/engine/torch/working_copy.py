"""A copy of a model's modules that shares its weights, and that we are free to change."""

from __future__ import annotations

import copy
from typing import Any

from kvcore.engine.adapters import adapter_obstacle
from kvcore.engine.torch.models import ModelError


def working_copy(model: Any, shared: dict[int, Any]) -> Any:
    """The transformers model, in eval mode, with any adapters as they are switched at this moment.

    `shared` maps the `id` of a tensor to the one that the copy takes in its place.
    """
    if reason := adapter_obstacle(model):
        raise ModelError(f"cannot run this model: {reason}; merge it into the weights or remove it")
    if hasattr(model, "get_base_model"):  # a PeftModel, whose adapters are in that model's layers
        model = model.get_base_model()
    if model.get_output_embeddings() is None:
        raise ModelError("the model has no language head; load it with AutoModelForCausalLM")
    if len({weight.device for weight in model.parameters()}) > 1:
        raise ModelError("the model is spread over several devices; move it to one")
    copied = copy.deepcopy(model, shared).eval()
    for module in copied.modules():
        # Dynamic RoPE keeps the frequencies of the last long input that the model was given.
        if "dynamic" in str(getattr(module, "rope_type", "")):
            for name, frequencies in list(module.named_buffers(remove_duplicate=False)):
                if "original_" in name:
                    setattr(module, name.replace("original_", ""), frequencies)
    return copied

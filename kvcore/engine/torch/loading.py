"""Loads a model's parts by name, and says in one line why it cannot."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from kvcore.engine.torch.models import ModelError, ModelSpec
from kvcore.errors import ArgumentError

_MAX_CAUSE = 200


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ArgumentError(f"the device is {name!r}; use cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ArgumentError(f"there is no {name}: PyTorch sees {count} CUDA devices; use cpu")
    return device


def load_spec(name: str) -> ModelSpec:
    """Fetches only the config, so that a model is refused before its weights are downloaded."""
    with _loading(f"the model {name!r}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return ModelSpec.from_config(config)


def load_tokenizer(name: str) -> Any:
    with _loading(f"the tokenizer of {name!r}"):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, dtype: str = "float32", device: str | torch.device = "cpu") -> Any:
    with _loading(f"the weights of {name!r}"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto = AutoModelForCausalLM if causal else AutoModelForImageTextToText
        loaded: Any = auto.from_pretrained(
            name, dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
        )
        model, report = loaded
        # transformers would go on with random weights in their place.
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{missing[0]} is missing")
    # It also skips a quantization that it does not know, and takes the codes for the weights.
    if scales := sorted(key for key in report["unexpected_keys"] if "weight_scale" in key):
        raise ModelError(
            f"the weights of {name!r} are quantized in a way that transformers does not apply (it "
            f"ignores {scales[0]}); use the model's unquantized checkpoint"
        )
    with _loading(f"the weights of {name!r}"):
        return model.to(device)


@contextmanager
def _loading(part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and tokenizers each have their own classes
        cause = str(error).strip().partition("\n")[0].partition(". ")[0][:_MAX_CAUSE].rstrip(".:")
        raise ModelError(
            f"cannot load {part} ({cause or type(error).__name__}); give a Hugging Face model "
            "such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder from save_pretrained"
        ) from error

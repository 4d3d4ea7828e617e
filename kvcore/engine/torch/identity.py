"""A name for a model that changes whenever its KV could."""

from __future__ import annotations

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from kvcore.engine.fingerprint import (
    Fingerprint,
    adapter_state,
    departures,
    hook_names,
    plain_tensors,
)

_PART_BYTES = 64 * 2**20
# They say where the model came from, so a copy of its folder would lose the cache.
_INCIDENTAL = ("_name_or_path", "transformers_version")
_latest: dict[str, Fingerprint] = {}  # the last identity that was made, and what it was made of


def model_identity(model: Any) -> str:
    """A digest of the config, of every weight as it is loaded, and of any adapters, hooks and
    edited attributes, for a persistent tier."""
    global _latest
    config = {key: value for key, value in model.config.to_dict().items() if key not in _INCIDENTAL}
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        digests = dict(zip(tensors, threads.map(_digest, tensors.values()), strict=True))
    additions = [*adapter_state(model), *hook_names(model), *departures(model)]
    if model.config.model_type == "falcon_h1" and config["embedding_multiplier"] != 1:
        additions.append("scaled")  # kvcore 0.1.0 has stored wrong KV under the name without this
    text = json.dumps([config, digests, *additions], sort_keys=True, default=str)
    identity = f"{model.config.model_type}:{hashlib.sha256(text.encode()).hexdigest()}"
    _latest = {identity: Fingerprint.of(model)}
    return identity


def names_model(identity: str, model: Fingerprint) -> bool:
    """True if that is known to be its `model_identity`, which spares a second slow digest."""
    return _latest.get(identity) == model


def _digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for plain in plain_tensors([tensor]):
        data = plain.detach().contiguous().view(-1).view(torch.uint8)
        for start in range(0, len(data), _PART_BYTES):
            digest.update(data[start : start + _PART_BYTES].cpu().numpy().data)
    return digest.hexdigest()

"""Compression tokens beside a frozen model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from kvcore.engine.torch.extractor import tensor_file
from kvcore.engine.torch.extractor.decoder import KV, PROJECTIONS, Decoder, rotate
from kvcore.engine.torch.models import ModelError
from kvcore.errors import ArgumentError

RATIOS = (4, 8, 16)
_SAMPLED = (
    *(f"self_attn.{name}" for name in (*PROJECTIONS, "o_proj")),
    *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)
_SAMPLES = 64


class Extractor:
    """Compresses a document's KV to one slot for every `ratio` tokens. A new one is untrained.

    It reads the model's weights where they are, and never changes the model.

    Attributes:
        weights: The compression token's embedding and its Q, K and V projections, in float32.
    """

    def __init__(self, model: Any, ratio: int) -> None:
        if ratio not in RATIOS:
            raise ArgumentError(f"the ratio is {ratio!r}; use 4, 8 or 16")
        self._ratio, self.decoder = int(ratio), Decoder(model)
        start = {"token": self.decoder.embed.weight.mean(0, dtype=torch.float32)}
        for number, layer in enumerate(self.decoder.layers):
            for name in PROJECTIONS:
                start |= getattr(layer.self_attn, name).named_parameters(f"{number}.{name}")
        self.weights = {name: w.detach().to(torch.float32, copy=True) for name, w in start.items()}
        self._identity: str | None = None

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any) -> Extractor:
        """The model may have another dtype or device than it had in training."""
        tensors, fields = tensor_file.read(
            path, "extractor", "give a file from kvcore train-extractor"
        )
        extractor = cls(model, {str(r): r for r in RATIOS}.get(fields.get("ratio", ""), 0))
        ours = extractor._tensors()
        # The tolerance is for rounding to bfloat16, and for float16's smallest numbers.
        if _shapes(tensors) != _shapes(ours) or not torch.allclose(
            tensors["base"], ours["base"], rtol=2**-7, atol=1e-7
        ):
            raise ModelError(
                f"the extractor {os.fspath(path)!r} was trained for another model; use that "
                "model, or train an extractor for this one with kvcore train-extractor"
            )
        for name, weight in extractor.weights.items():
            weight.copy_(tensors[name])
        return extractor

    def save(self, path: str | os.PathLike[str]) -> None:
        tensor_file.write(path, "extractor", self._tensors(), ratio=str(self.ratio))

    @property
    def ratio(self) -> int:
        return self._ratio

    @property
    def identity(self) -> str:
        """A digest of the weights and the ratio."""
        if self._identity is None:
            self._identity = tensor_file.digest(self.weights, {"ratio": str(self.ratio)})
        return self._identity

    def changed(self) -> None:
        """Whoever writes to `weights` calls this, so that `identity` follows."""
        self._identity = None

    def positions(self, length: int) -> NDArray[np.int32]:
        """Where the slots of a document stand: each at the last of its own tokens."""
        ends = np.arange(self.ratio, length + self.ratio, self.ratio)
        return (np.minimum(ends, length) - 1).astype(np.int32)

    @torch.no_grad()
    def extract(self, tokens: ArrayLike) -> Tensor:
        """`[layers, 2, slots, kv_heads, head_dim]`, with the keys rotated to their `positions`."""
        ids, spec = np.asarray(tokens), self.decoder.spec
        if ids.ndim != 1 or not 1 <= len(ids) <= spec.max_positions:
            raise ArgumentError(
                f"the document's tokens have the shape {ids.shape}; give a list of 1 to "
                f"{spec.max_positions} ids"
            )
        if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= spec.vocab_size:
            raise ArgumentError(f"a document's tokens must be ids from 0 to {spec.vocab_size - 1}")
        kv, positions = self.compress([ids.tolist()])
        angles = self.decoder.rope(kv[0][0], positions)
        return torch.stack([torch.cat([rotate(keys, *angles), values]) for keys, values in kv])

    def compress(self, documents: Sequence[Sequence[int]]) -> tuple[KV, Tensor]:
        """The KV of a batch, with gradients, and its positions, which are -1 for padding."""
        decoder, ratio = self.decoder, self.ratio
        ordinary = decoder.alone(documents)
        positions = decoder.pad([self.positions(len(each)).tolist() for each in documents], -1)
        token = ordinary[1][:, None]
        slot = torch.arange(positions.shape[1], device=decoder.device)
        # A slot sees its own tokens, the document's first ones and the slots before it.
        seen = (token // ratio == slot[:, None]) | (token < ratio)
        seen &= token <= positions[:, :, None].clamp(min=0)
        earlier = (slot < slot[:, None]).expand(len(documents), -1, -1)
        hidden = self.weights["token"].to(decoder.dtype).expand(*positions.shape, -1)
        mask = torch.cat([seen, earlier], 2)
        _, kv = decoder.run(
            hidden, positions, ordinary, mask, projections=self.weights, kv_only=True
        )
        return kv, positions

    def fingerprint(self) -> Tensor:
        """Evenly spaced weights of the model. Unlike a digest, they survive a change of dtype."""
        decoder = self.decoder
        parts = [decoder.rope.inv_freq, decoder.embed.weight]
        parts += [layer.get_submodule(name).weight for layer in decoder.layers for name in _SAMPLED]
        steps = torch.arange(_SAMPLES, device=decoder.device)
        picks = [part.flatten()[steps * (part.numel() - 1) // (_SAMPLES - 1)] for part in parts]
        return torch.stack([pick.float() for pick in picks]).cpu()

    def _tensors(self) -> dict[str, Tensor]:
        return {**self.weights, "base": self.fingerprint()}


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}

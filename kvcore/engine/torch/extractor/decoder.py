"""The layers of a Llama-family model, run over KV that the caller supplies."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from kvcore.engine.torch.models import ModelError, ModelSpec
from kvcore.storage.rope import BY_LENGTH

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_TYPES = ("llama", "mistral", "qwen2", "qwen3")

KV = list[tuple[Tensor, Tensor]]
"""Each layer's keys, before RoPE, and values, as `[rows, slots, kv_heads, head_dim]`."""


def check_model(spec: ModelSpec) -> None:
    kind = spec.config["model_type"]
    if not spec.rotary:
        reason = "does not use RoPE, so its keys cannot be moved to other positions"
    elif kind not in _TYPES:
        reason = "has other layers than Llama"
    elif spec.kinds != ("full",):
        reason = f"has {spec.kinds[-1]} layers, which do not see whole documents"
    elif (rope := spec.config["rope_parameters"].get("rope_type")) in BY_LENGTH:
        reason = f"has {rope} RoPE, whose frequencies depend on the length"
    else:
        return
    raise ModelError(
        f"an extractor cannot serve this {kind} model, which {reason}; use a model with fixed "
        f"RoPE and full attention, of one of the types {', '.join(_TYPES)}"
    )


class Decoder:
    """Shares the memory of the model's weights, but no module or gradient with it."""

    def __init__(self, model: Any) -> None:
        self.spec = ModelSpec.from_config(model.config)
        check_model(self.spec)
        if model.get_output_embeddings() is None:
            raise ModelError("the model has no language head; load it with AutoModelForCausalLM")
        if len({weight.device for weight in model.parameters()}) > 1:
            raise ModelError("the model is spread over several devices; move it to one")
        shared = {id(w): Parameter(w.detach(), requires_grad=False) for w in model.parameters()}
        frozen = copy.deepcopy(model, shared).eval()
        self.device, self.dtype = frozen.device, frozen.dtype
        self.embed, self.layers = frozen.get_input_embeddings(), frozen.base_model.layers
        self.rope = frozen.base_model.rotary_emb
        self.head = torch.nn.Sequential(frozen.base_model.norm, frozen.get_output_embeddings())

    def pad(self, rows: Sequence[Sequence[int]], value: int = 0) -> Tensor:
        width = max(map(len, rows))
        padded = [[*row, *[value] * (width - len(row))] for row in rows]
        return torch.tensor(padded, dtype=torch.int64, device=self.device)

    @torch.no_grad()
    def alone(self, documents: Sequence[Sequence[int]]) -> tuple[KV, Tensor]:
        """The ordinary KV of each document on its own, padded, and the positions of its slots."""
        tokens = self.pad(documents)
        positions = torch.arange(tokens.shape[1], device=self.device).expand_as(tokens)
        return self.run(self.embed(tokens), positions, kv_only=True)[1], positions

    def run(
        self,
        hidden: Tensor,
        positions: Tensor,
        past: tuple[KV, Tensor] | None = None,
        mask: Tensor | None = None,
        *,
        projections: Mapping[str, Tensor] | None = None,
        kv_only: bool = False,
    ) -> tuple[Tensor, KV]:
        """The hidden states for `head`, which are unfinished if `kv_only`, and the new KV.

        `past` is KV with its positions. `mask` is `[rows, new, past + new]`; without a past, it
        may be left out for causal attention. `projections` stand in for the model's Q, K and V.
        """
        angles = self.rope(hidden, positions)
        key_angles = self.rope(hidden, torch.cat([past[1], positions], 1)) if past else angles
        made: KV = []
        for number, layer in enumerate(self.layers):
            normed = layer.input_layernorm(hidden)
            keys = self._project(number, "k_proj", normed, projections)
            values = self._project(number, "v_proj", normed, projections)
            made.append((keys, values))
            if kv_only and len(made) == len(self.layers):
                break
            if past:
                keys = torch.cat([past[0][number][0], keys], 1)
                values = torch.cat([past[0][number][1], values], 1)
            queries = self._project(number, "q_proj", normed, projections)
            mixed = functional.scaled_dot_product_attention(
                rotate(queries, *angles).transpose(1, 2),
                rotate(keys, *key_angles).transpose(1, 2),
                values.transpose(1, 2),
                attn_mask=None if mask is None else mask[:, None],
                is_causal=mask is None,
                scale=layer.self_attn.scaling,
                enable_gqa=True,
            )
            hidden = hidden + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return hidden, made

    def _project(
        self, number: int, name: str, hidden: Tensor, own: Mapping[str, Tensor] | None
    ) -> Tensor:
        attention = self.layers[number].self_attn
        if own is None:
            heads: Tensor = getattr(attention, name)(hidden)
        else:
            weight, bias = own[f"{number}.{name}.weight"], own.get(f"{number}.{name}.bias")
            bias = None if bias is None else bias.to(hidden.dtype)
            heads = functional.linear(hidden, weight.to(hidden.dtype), bias)
        heads = heads.view(*heads.shape[:2], -1, attention.head_dim)
        if norm := getattr(attention, name.replace("proj", "norm"), None):  # Qwen3 has them
            heads = norm(heads)
        return heads


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE to `[rows, slots, heads, head_dim]`."""
    first, second = heads.chunk(2, -1)
    return heads * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]

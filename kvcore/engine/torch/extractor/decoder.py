"""The layers of a Llama-family model, run over KV that the caller supplies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional

from kvcore.engine.adapters import adapters
from kvcore.engine.torch.models import ModelError, ModelSpec
from kvcore.engine.torch.working_copy import working_copy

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
    elif spec.dynamic:
        reason = "has dynamic RoPE, whose frequencies depend on the length"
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
        if adapters(model):
            raise ModelError(
                "an extractor cannot serve a model with PEFT adapters; merge them into its weights "
                "with merge_and_unload()"
            )
        shared = {id(w): Parameter(w.detach(), requires_grad=False) for w in model.parameters()}
        self._model = frozen = working_copy(model, shared | {id(b): b for b in model.buffers()})
        self.device, self.dtype = frozen.device, frozen.dtype
        text = frozen.get_decoder()
        self.embed, self.layers, self.rope = text.embed_tokens, text.layers, text.rotary_emb
        self.head = torch.nn.Sequential(text.norm, frozen.get_output_embeddings())

    def shares_weights(self, model: Any) -> bool:
        """Whether `model` has these very weights and buffers in memory, and no others."""
        ours, theirs = (
            [tensor.data_ptr() for tensor in chain(each.parameters(), each.buffers())]
            for each in (self._model, model)
        )
        return ours == theirs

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
            # With `enable_gqa` in place of this repeat, a GPU would often get the unfused kernel.
            repeats = queries.shape[2] // keys.shape[2]
            mixed = functional.scaled_dot_product_attention(
                rotate(queries, *angles).transpose(1, 2),
                rotate(keys, *key_angles).repeat_interleave(repeats, 2).transpose(1, 2),
                values.repeat_interleave(repeats, 2).transpose(1, 2),
                attn_mask=None if mask is None else mask[:, None],
                is_causal=mask is None,
                scale=layer.self_attn.scaling,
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

"""Which models the runner takes, and what it must know of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from kvcore.engine.groups import LayerGroups, layer_groups
from kvcore.engine.profile_file import ProfileError
from kvcore.errors import ArgumentError
from kvcore.policy.context import ContextPolicy
from kvcore.storage.rope import BY_LENGTH, Rope

# An architecture is listed once a test shows that its logits match through the pool. A prune
# also rotates keys, as composing does, which needs one set of frequencies for all layers.
_PRUNED_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "phi", "glm")
_INTERLEAVED_TYPES = ("glm",)
MODEL_TYPES = (
    *_PRUNED_TYPES,
    *("gemma2", "gemma3", "gemma3_text"),
    *("bamba", "falcon_h1", "granitemoehybrid", "lfm2"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
)


class ModelError(ArgumentError):
    """A model cannot be loaded, or the runner would not compute what it does."""


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocab_size: int
    max_positions: int
    rotary: bool
    """Does it use RoPE, so that a key can be moved to another position?"""
    kinds: tuple[str, ...]
    """Those of its layer groups."""
    config: dict[str, Any] = field(repr=False, compare=False)

    @classmethod
    def from_config(cls, config: Any) -> ModelSpec:
        """Reads a transformers config. Raises `ModelError` if the runner cannot run that model."""
        name, text = config.name_or_path or "this model", config.get_text_config()
        if reason := _obstacle(config.model_type, text):
            raise ModelError(f"cannot run {name}: {reason}")
        entries = text.to_dict()
        try:
            groups = layer_groups(entries, dtype="float32").groups
        except ProfileError as error:
            raise ModelError(f"cannot run {name}: {error}") from error
        return cls(
            vocab_size=text.vocab_size,
            max_positions=text.max_position_embeddings,
            rotary=bool(getattr(text, "rope_parameters", None)),
            kinds=tuple(group.kind for group in groups),
            config=entries,
        )

    def layout(self, block_size: int, dtype: Any, checkpoint: int | None = None) -> LayerGroups:
        return layer_groups(self.config, block_size, dtype=dtype, checkpoint=checkpoint)

    def rope(self, model: Any) -> Rope | None:
        """With the frequencies as the model holds them, rounding and all."""
        if not self.rotary or self.config["model_type"] not in _PRUNED_TYPES:
            return None
        interleaved = self.config["model_type"] in _INTERLEAVED_TYPES
        return Rope(model.base_model.rotary_emb.inv_freq.tolist(), interleaved)

    def check_documents(self) -> None:
        """Raises unless a document's KV can be moved to another position."""
        kind, rope = self.config["model_type"], self.config.get("rope_parameters") or {}
        if self.kinds != ("full",):
            reason = f"has {self.kinds[-1]} layers, which keep no KV of a whole document"
        elif not self.rotary:
            reason = "adds its positions to the input, so they cannot be moved"
        elif kind not in _PRUNED_TYPES:
            reason = "may rotate its keys differently in each layer"
        elif rope.get("rope_type") in BY_LENGTH:
            reason = f"has {rope['rope_type']} RoPE, whose frequencies depend on the length"
        else:
            return
        raise ModelError(
            f"documents are cached once and moved into place, but this {kind} model {reason}; use "
            "one with fixed RoPE and full attention, or set recompute to all"
        )

    def check_context(self, context: ContextPolicy | None) -> None:
        if context is not None and self.kinds != ("full",):
            raise ModelError(
                f"a context policy needs full attention in every layer, but this model has "
                f"{self.kinds[-1]} layers; drop the policy"
            )
        if context is not None and self.config["model_type"] not in _PRUNED_TYPES:
            raise ModelError(
                f"a context policy works on the types {', '.join(_PRUNED_TYPES)}, and this model's "
                f"is {self.config['model_type']}; drop the policy"
            )
        if context is not None and context.renumber and not self.rotary:
            raise ModelError(
                "the context policy moves tokens to new positions, but this model adds its "
                "positions to the input, so they cannot be moved; use a model with RoPE, or a "
                "policy that keeps positions, such as h2o or snapkv"
            )

    def check_length(
        self, prompt_tokens: int, max_tokens: int, context: ContextPolicy | None = None
    ) -> None:
        if context is not None and context.renumber and context.budget <= self.max_positions:
            return
        # The last token of an answer is never fed back, so it takes no position.
        room = self.max_positions - prompt_tokens + 1
        if max_tokens > room:
            fix = f" or ask for at most {room} tokens" if room > 0 else ""
            if context is not None and self.rotary:
                fix += f", or use the sinks policy with a budget of at most {self.max_positions}"
            raise ArgumentError(
                f"a prompt of {prompt_tokens} tokens and an answer of up to {max_tokens} exceed "
                f"the model's {self.max_positions} positions; shorten the prompt{fix}"
            )


def _obstacle(model_type: str, config: Any) -> str | None:
    if model_type == "jamba":
        return (
            "transformers starts Jamba's scan of several tokens from zeros, so it cannot go on "
            "from a cached state; use a Mamba-2 hybrid such as bamba"
        )
    if model_type not in MODEL_TYPES:
        return f"its type is {model_type}; use one of {', '.join(MODEL_TYPES)}"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal; use a causal language model"
    if tuple(getattr(config, "time_step_limit", None) or (0, math.inf)) != (0, math.inf):
        return (
            "transformers applies its time_step_limit to several tokens but not to one, so its "
            "logits would depend on the schedule; use a model without that limit"
        )
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    if any(each.get("rope_type") == "longrope" for each in (rope, *by_layer_type)):
        return (
            "LongRoPE rotates keys by the length of the longest sequence in a batch, so they "
            "cannot be shared; use a model with fixed RoPE frequencies"
        )
    return None

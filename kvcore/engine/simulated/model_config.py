"""Works out a model's shape from a Hugging Face `config.json`, without transformers."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kvcore.engine.config_file import Config, config_file
from kvcore.engine.groups import layer_groups
from kvcore.engine.profile_file import ProfileError, hint, shown
from kvcore.engine.simulated.model_presets import MODEL_PRESETS
from kvcore.engine.simulated.model_shape import ModelShape
from kvcore.storage.layout import DTYPES

# No entry says whether the MLP has a gate. Nearly every family since Llama has one.
_UNGATED = {
    *("apertus", "bloom", "codegen", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt"),
    *("persimmon", "phi", "starcoder2"),
}
_GATED = {
    *("cohere", "cohere2", "deepseek_v2", "deepseek_v3", "exaone4", "gemma", "gemma2"),
    *("gemma3_text", "glm4", "gpt_oss", "granite", "granitemoe", "llama", "llama4_text"),
    *("minimax_m2", "mistral", "mixtral", "olmo2", "olmoe", "phi3", "phimoe", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "stablelm"),
}
_LEARNED_POSITIONS = {"gpt2", "gpt_bigcode", "opt"}


def load_model(model: str | os.PathLike[str]) -> ModelShape:
    """The shape of a preset, of a `config.json`, or of the folder that holds one."""
    name = os.fspath(model)
    if name.lower() in MODEL_PRESETS:
        return model_from_config(MODEL_PRESETS[name.lower()], name.lower())
    if not os.path.exists(name):
        raise ProfileError(
            f"unknown model {name!r}{hint(os.path.basename(name), MODEL_PRESETS)}; give the path "
            f"of a config.json, or one of {', '.join(MODEL_PRESETS)}"
        )
    with config_file(name) as entries:
        return model_from_config(entries, name)


def model_from_config(entries: Mapping[str, Any], name: str = "model") -> ModelShape:
    """The shape that a parsed `config.json` describes. Of a multimodal model, the text part."""
    config = Config(entries)
    layers, hidden = config.size("num_hidden_layers"), config.size("hidden_size")
    heads, vocabulary = config.size("num_attention_heads"), config.size("vocab_size")
    is_latent = config.get("kv_lora_rank") is not None
    attention = (_latent_attention if is_latent else _grouped_attention)(config, hidden, heads)
    mlp = _feed_forward(config, layers, hidden)

    # Files leave this entry out where it is true.
    looked_up = 0 if config.flag("tie_word_embeddings", True) else vocabulary
    if config.family in _LEARNED_POSITIONS:
        looked_up += config.size("max_position_embeddings", 0)
    value_bytes, quantized_bytes = DTYPES[config.dtype()], _quantized_bytes(config)
    notes, is_mixed = list(_notes(config)), False
    try:
        is_mixed = [group.kind for group in layer_groups(entries).groups] != ["full"]
    except ProfileError as error:
        notes.append(f"every layer is modelled as full attention, since {error}")
    return ModelShape(
        name=name,
        layers=layers,
        hidden_size=hidden,
        heads=heads,
        kv_heads=attention.kv_heads,
        kv_head_size=attention.kv_head_size,
        query_size=attention.query_size,
        value_size=attention.value_size,
        shared_parameters=layers * attention.parameters + mlp.shared_parameters,
        expert_parameters=mlp.expert_parameters,
        expert_share=mlp.expert_share,
        head_parameters=vocabulary * hidden,
        embedding_parameters=looked_up * hidden,
        value_bytes=value_bytes,
        layer_weight_bytes=quantized_bytes or value_bytes,
        mixed=entries if is_mixed else None,
        notes=tuple(notes),
    )


class _Attention(NamedTuple):
    kv_heads: int
    kv_head_size: int
    query_size: int
    value_size: int
    parameters: int


def _grouped_attention(config: Config, hidden: int, heads: int) -> _Attention:
    """MHA, GQA and MQA, which differ only in the number of KV heads."""
    kv_heads, size = config.heads()
    return _Attention(kv_heads, 2 * size, size, size, 2 * hidden * (heads + kv_heads) * size)


def _latent_attention(config: Config, hidden: int, heads: int) -> _Attention:
    """MLA caches one latent and one rotary key for all heads."""
    latent, rotary = config.size("kv_lora_rank"), config.size("qk_rope_head_dim")
    plain, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    query_rank, queries = config.size("q_lora_rank", 0), heads * (plain + rotary)
    parameters = (
        (query_rank * (hidden + queries) if query_rank else hidden * queries)
        + hidden * (latent + rotary)
        + latent * heads * (plain + value)
        + heads * value * hidden
    )
    return _Attention(1, latent + rotary, plain + rotary, value, parameters)


class _FeedForward(NamedTuple):
    shared_parameters: int
    expert_parameters: int = 0
    expert_share: float = 0.0


def _feed_forward(config: Config, layers: int, hidden: int) -> _FeedForward:
    ungated = config.family in _UNGATED
    per_unit = hidden * (2 if ungated else 3)
    width = config.size("intermediate_size", 4 * hidden if ungated else None)
    experts = config.size("num_experts", 0)
    if experts < 2:
        return _FeedForward(layers * per_unit * width)

    chosen = config.size("num_experts_per_tok")
    if chosen > experts:
        raise ProfileError(f"num_experts_per_tok is {chosen} but there are {experts} experts")
    expert_width = config.size("moe_intermediate_size", width)
    shared_width = config.size("n_shared_experts", 0) * expert_width
    shared_width += config.size("shared_expert_intermediate_size", 0)
    dense_width = config.size("intermediate_size_mlp", width)
    if config.family == "llama4_text":  # its one shared expert has no entry
        shared_width = width
    sparse = _sparse_layers(config, layers)
    return _FeedForward(
        (layers - sparse) * per_unit * dense_width
        + sparse * (per_unit * shared_width + hidden * experts),
        sparse * experts * per_unit * expert_width,
        chosen / experts,
    )


def _sparse_layers(config: Config, layers: int) -> int:
    stride = config.size("decoder_sparse_step", config.size("interleave_moe_layer_step", 1))
    first, dense = config.size("first_k_dense_replace", 0), config.items("mlp_only_layers")
    candidates = range(stride - 1, layers, stride)[first // stride :]
    return len(candidates) - len({i for i in dense if isinstance(i, int) and i in candidates})


def _quantized_bytes(config: Config) -> float | None:
    entries = config.get("quantization_config")
    if not isinstance(entries, Mapping):
        return None
    if "fp8" in str(entries.get("quant_method")) or entries.get("load_in_8bit"):
        return 1
    if "fp4" in str(entries.get("quant_method")) or entries.get("load_in_4bit"):
        return 0.5
    return Config(entries).size("bits", 0) / 8 or None


def _notes(config: Config) -> Iterator[str]:
    if config.family not in _GATED | _UNGATED:
        yield (
            f"model_type {shown(config.get('model_type'))} is not known, so its layers are taken "
            "to be like Llama's or Mixtral's and its weights may be miscounted"
        )
    if config.get("quantization_config") and not _quantized_bytes(config):
        yield "its quantization is not known, so its weights are modelled as unquantized"

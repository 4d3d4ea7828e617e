"""Which of a model's layers attend to everything, attend to a window, or keep a state."""

from __future__ import annotations

from collections.abc import Callable

from kvcore.engine.config_file import Config
from kvcore.engine.profile_file import ProfileError, shown

_MAX_LAYERS = 4096
_KINDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("full_attention", "attention", "*"), ("full",)),
    "sliding_attention": ("window",),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), ("recurrent",)),
    "hybrid": ("full", "recurrent"),
    **dict.fromkeys(("mlp", "moe", "-", "E"), ()),
}
_OBSTACLES = {
    "attention_chunk_size": "its layers attend within fixed chunks",
    "cross_attention_layers": "some layers attend to an encoder's output",
    "add_cross_attention": "its layers attend to an encoder's output",
    "use_bidirectional_attention": "its attention is not causal",
    "index_topk": "its sparse attention keeps an index beside the KV",
    **dict.fromkeys(("num_kv_shared_layers", "kv_sharing_modes"), "its layers share their KV"),
    **dict.fromkeys(
        ("per_layer_config", "block_configs", "global_head_dim", "swa_num_key_value_heads"),
        "its layers differ in shape",
    ),
}
_SIGNS_OF_A_STATE = ("mamba", "ssm_", "linear_", "lru_", "state_size", "attn_type_list")
# Where a file has no layer_types, the last layer of every so many is a full one.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4, "gpt_oss": 2, "olmo3": 4}
_ALL_WINDOWS = {"ministral", "mistral", "mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2"}
_QWEN = {"qwen2", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text", "qwen3"}


def layers_by_kind(config: Config) -> dict[str, tuple[int, ...]]:
    """The layers of each kind that the model has, in the order full, window, recurrent."""
    for key, reason in _OBSTACLES.items():
        if config.get(key):
            raise ProfileError(f"{reason} ({key}), which no layer group describes")
    found: dict[str, list[int]] = {"full": [], "window": [], "recurrent": []}
    for layer, name in enumerate(_layer_types(config)):
        if not isinstance(name, str) or name not in _KINDS:
            raise ProfileError(
                f"layer {layer} has the type {shown(name)}, which no layer group describes; "
                "there are groups for full_attention, sliding_attention and linear_attention"
            )
        for kind in _KINDS[name]:
            found[kind].append(layer)
    if found["window"]:
        window = config.size("sliding_window")
        # Nothing ever leaves a window that covers every position.
        if 0 < config.positions() <= window:
            found["full"] = sorted(found["full"] + found.pop("window"))
    if not any(found.values()):
        raise ProfileError("no layer keeps KV or a state; give a language model's config.json")
    return {kind: tuple(layers) for kind, layers in found.items() if layers}


def _layer_types(config: Config) -> list[object]:
    key, pattern = "layer_types", config.get("hybrid_override_pattern")
    listed = config.items(key)
    if not listed and isinstance(pattern, str):
        key, listed = "hybrid_override_pattern", list(pattern)
    count = config.size("num_hidden_layers", len(listed) or None)
    if count > _MAX_LAYERS:
        raise ProfileError(f"the model has {count} layers but may have {_MAX_LAYERS} at most")
    if not listed:
        rule = _recurrent_rule(config) or _window_rule(config)
        return [rule(layer) for layer in range(count)]
    if len(listed) != count:
        raise ProfileError(f"{key} has {len(listed)} layers but num_hidden_layers is {count}")
    return listed


def _recurrent_rule(config: Config) -> Callable[[int], str] | None:
    def full_where(is_full: Callable[[int], bool]) -> Callable[[int], str]:
        return lambda layer: "full_attention" if is_full(layer) else "linear_attention"

    match config.family:
        case "mamba" | "mamba2" | "falcon_mamba" | "granitemoehybrid":
            return lambda _: "linear_attention"
        case "falcon_h1":
            return lambda _: "hybrid"
        case "bamba":
            return full_where(config.items("attn_layer_indices").__contains__)
        case "lfm2" if config.get("full_attn_idxs") is not None:
            return full_where(config.items("full_attn_idxs").__contains__)
        case "jamba":
            period = config.size("attn_layer_period", 8)
            given = config.get("attn_layer_offset") is not None
            offset = config.size("attn_layer_offset", 0) if given else 4
            return full_where(lambda layer: layer % period == offset)
        case "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text":
            period = config.size("full_attention_interval", 4)
            return full_where(lambda layer: (layer + 1) % period == 0)
    if signs := sorted(name for name in config.names() if name.startswith(_SIGNS_OF_A_STATE)):
        raise ProfileError(
            f"{signs[0]} suggests recurrent layers, but the file does not say which they are, and "
            f"model_type {shown(config.family)} is not known; add layer_types"
        )
    return None


def _window_rule(config: Config) -> Callable[[int], str]:
    def window_where(slides: Callable[[int], bool]) -> Callable[[int], str]:
        return lambda layer: "sliding_attention" if slides(layer) else "full_attention"

    family, window = config.family, config.size("sliding_window", 0)
    if not window or not config.flag("use_sliding_window", not family.startswith("qwen")):
        return lambda _: "full_attention"
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern and set(pattern) <= {"L", "G"}:
        return window_where(lambda layer: pattern[layer % len(pattern)] == "L")
    if pattern is not None or family in _WINDOW_PERIODS:
        period = config.size("sliding_window_pattern", _WINDOW_PERIODS.get(family))
        return window_where(lambda layer: (layer + 1) % period != 0)
    if family in _QWEN or family == "qwen2_moe":
        given = config.get("max_window_layers") is not None
        bound = config.size("max_window_layers", 0) if given else 28
        if family == "qwen2_moe":
            return window_where(lambda layer: layer % 2 == 0 and layer < bound)
        return window_where(lambda layer: layer >= bound)
    if family in _ALL_WINDOWS or 0 < config.positions() <= window:
        return lambda _: "sliding_attention"
    raise ProfileError(
        f"sliding_window is {window}, but neither the file nor its model_type {shown(family)} "
        "says which layers have it; add layer_types"
    )

"""Which PEFT adapters leave a token's KV a function of the tokens up to it."""

from __future__ import annotations

from typing import Any

# The layers of these methods treat each token on its own. Others add tokens, keep a cache of their
# own or look across the batch.
ADAPTER_TYPES = (
    *("ADALORA", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA"),
    *("HIRA", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS", "OFT", "OSF", "PACA"),
    *("PEANUT", "PSOFT", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA"),
    *("TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT"),
)


def adapters(model: Any) -> dict[str, Any]:
    """The PEFT config of each of the model's adapters, by name."""
    return dict(getattr(model, "peft_config", None) or {})


def adapter_obstacle(model: Any) -> str | None:
    """Why the model's KV cannot be cached, if an adapter is the cause."""
    for name, adapter in adapters(model).items():
        activated = getattr(adapter, "alora_invocation_tokens", None)
        kind = "activated LoRA" if activated else adapter.peft_type.value
        if kind not in ADAPTER_TYPES:
            return (
                f"its adapter {name!r} is of the type {kind}, which is not known to treat each "
                "token on its own, as LoRA does"
            )
    return None

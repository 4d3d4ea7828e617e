"""`model.generate`, with KV reused from one call to the next."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedModel

import kvcore
from kvcore.engine.hf.cache import PrefixCache
from kvcore.engine.hf.models import cache_argument, check_model
from kvcore.engine.hf.pool import Label, PrefixPool

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Counts:
    """Totals of the calls that returned. Tokens count once for each beam or returned sequence."""

    calls: int = 0
    hit_tokens: int = 0
    """Prompt tokens whose KV came from the pool."""
    computed_tokens: int = 0
    """Tokens that went through the model, with padding and drafts, in calls that used the pool."""
    bypassed: Counter[str] = field(default_factory=Counter)
    """Calls that ran without the pool, by reason."""


class CachedGenerator:
    """Keeps up to `num_blocks * block_size` tokens of a model's KV between calls of `generate`.

    Each call reads the model once, and starts afresh if it has changed. Raises for a model whose
    KV can never be reused. Thread-safe.
    """

    def __init__(self, model: PreTrainedModel, num_blocks: int = 512, block_size: int = 16) -> None:
        check_model(model)
        self.model, self.counts = model, Counts()
        self._pool = PrefixPool(num_blocks, block_size)
        self._lock = threading.Lock()

    @property
    def manager(self) -> kvcore.BlockManager:
        """The manager of the present pool, for its `stats()`."""
        return self._pool.manager

    def generate(
        self,
        inputs: Any = None,
        generation_config: Any = None,
        *args: Any,
        salt: Label = None,
        adapter: Label = None,
        **kwargs: Any,
    ) -> Any:
        """Takes and returns what `model.generate` does. A call that cannot reuse KV runs without.

        Calls share KV only if they have the same `salt` (a tenant) and `adapter` (LoRA weights).
        """
        model: Any = self.model
        self.manager.lookup([0], salt=salt, adapter=adapter)  # a bad one raises before any work
        settings = self._settings(generation_config, kwargs)
        if reason := self._reason_to_bypass(settings):
            output = model.generate(inputs, generation_config, *args, **kwargs)
            self._count(reason)
            return output

        cache, pool, pad_token = PrefixCache(), self._pool, _pad_token(settings)
        kwargs.pop("past_key_values", None)
        kwargs[cache_argument(model)] = cache
        with cache.reusing(model, pool, salt=salt, adapter=adapter, pad_token=pad_token):
            output = model.generate(inputs, generation_config, *args, **kwargs)
        self._count(cache.bypass, cache.hit_tokens, cache.computed_tokens)
        return output

    def reset(self) -> None:
        """Forgets all KV and frees its memory."""
        with self._lock:
            # Calls under way save their KV to the old pool, which no later call reads.
            self._pool = PrefixPool(self.manager.num_blocks, self.manager.block_size)

    def _settings(self, generation_config: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The options of a call, with the precedence that `generate` gives them."""
        configs = [c for c in (self.model.generation_config, generation_config) if c is not None]
        return {k: v for c in configs for k, v in vars(c).items() if v is not None} | kwargs

    def _reason_to_bypass(self, settings: dict[str, Any]) -> str | None:
        """What rules out passing our cache at all. The cache itself watches the model's inputs."""
        for name in ("cache", "past_key_values", "cache_implementation", "custom_generate"):
            if settings.get(name) is not None:
                return f"the call has its own {name}"
        if not settings.get("use_cache", True):
            return "use_cache is off"
        if any(module.training for module in self.model.modules()):
            return "the model is in training mode; call model.eval()"
        return None

    def _count(self, bypass: str | None, hit_tokens: int = 0, computed_tokens: int = 0) -> None:
        with self._lock:
            counts = self.counts
            counts.calls += 1
            counts.hit_tokens += hit_tokens
            if bypass is None:
                counts.computed_tokens += computed_tokens
                return
            if bypass not in counts.bypassed:
                _log.warning("kvcore generated without reusing KV: %s", bypass)
            counts.bypassed[bypass] += 1


def _pad_token(settings: dict[str, Any]) -> int | None:
    """What `generate` feeds to the rows that have finished."""
    token = settings.get("pad_token_id")
    if token is None:
        token = settings.get("eos_token_id")
    if isinstance(token, list | tuple):
        token = token[0] if token else None
    return token if isinstance(token, int) else None

"""SGLang's prefix cache on a `PrefixIndex`: `--radix-cache-backend kvcore`.

SGLang calls `register` in each of its processes, whichever backend is chosen. So all the rest is
imported only when this one is.
"""

from __future__ import annotations

import contextlib
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Offers the backend to SGLang, unless its version has no backends to choose from."""
    with contextlib.suppress(ImportError):
        from sglang.srt.mem_cache.registry import register_radix_cache_backend

        register_radix_cache_backend("kvcore", _build)


def _build(context: Any) -> Any:
    from kvcore.integrations.sglang.cache import PrefixCache
    from kvcore.integrations.sglang.internals import check_support, eviction_flags
    from kvcore.integrations.sglang.policy import choose_policy

    check_support(context)
    return PrefixCache(context.params, choose_policy(*eviction_flags(context)))

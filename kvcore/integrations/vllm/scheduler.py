"""vLLM's scheduler, with kvcore as its KV cache manager."""

from __future__ import annotations

from typing import Any

from kvcore.integrations.vllm import internals, support
from kvcore.integrations.vllm.internals import AsyncScheduler, Request, StockScheduler
from kvcore.integrations.vllm.manager import CacheManager
from kvcore.integrations.vllm.options import manager_options


class Scheduler(StockScheduler):  # type: ignore[misc]
    """It schedules as vLLM's own does, and asynchronously if that would."""

    kv_cache_manager: CacheManager

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> Scheduler:
        # vLLM leaves this choice to any class that is not its own.
        if cls is Scheduler and vllm_config.scheduler_config.async_scheduling:
            cls = _AsyncScheduler
        return object.__new__(cls)

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        support.check_config(vllm_config)
        options = manager_options(vllm_config.additional_config)

        def make_manager(**arguments: Any) -> CacheManager:
            if self.connector is not None:
                support.check_connector(self.connector)
            return CacheManager(options, **arguments)

        with internals.replacing_manager(make_manager):
            super().__init__(vllm_config, *args, **kwargs)
        # Without prefix caching or a connector, vLLM does not ask for hashes.
        internals.set_hashing(
            self.connector is not None
            or self.enable_kv_cache_events
            or not self.cache_config.enable_prefix_caching
        )
        internals.logger.info("kvcore manages the KV cache: %r", self.kv_cache_manager.manager)

    def _update_waiting_for_remote_kv(self, request: Request) -> None:
        super()._update_waiting_for_remote_kv(request)
        self.kv_cache_manager.continue_load(request)

    def _update_request_as_session(self, session: Request, update: Any) -> bool:
        kept = session.num_tokens - 1  # the turn's last token is dropped
        is_updated: bool = super()._update_request_as_session(session, update)
        if is_updated:
            self.kv_cache_manager.continue_session(session, kept)
        return is_updated


class _AsyncScheduler(Scheduler, AsyncScheduler):  # type: ignore[misc]
    pass

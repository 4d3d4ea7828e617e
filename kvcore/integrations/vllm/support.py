"""What the plug-in serves exactly. Everything else is refused when the engine starts."""

from __future__ import annotations

from typing import Any, NoReturn

from kvcore import ArgumentError, Group
from kvcore.integrations.vllm import internals
from kvcore.integrations.vllm.internals import FullAttentionManager, SlidingWindowManager

_MOST_GROUPS = 16


def _refuse(what: str, other_way: str = "") -> NoReturn:
    other_way = f"{other_way}, or leave" if other_way else "Leave"
    raise ArgumentError(
        f"kvcore cannot serve {what}. {other_way} out --scheduler-cls to use vLLM's own cache."
    )


def check_config(config: Any) -> None:
    """Takes a `VllmConfig`."""
    if config.diffusion_config is not None or config.model_config.is_diffusion:
        _refuse("a diffusion model, which needs a scheduler of its own")
    if config.num_hash_lookahead_tokens and config.cache_config.enable_prefix_caching:
        _refuse(
            "a drafter such as EAGLE or MTP, whose KV for a token depends on the next tokens",
            "Choose another drafter, pass --no-enable-prefix-caching",
        )
    if config.aux_output_config.enabled:
        _refuse("auxiliary outputs, which vLLM keeps by its own block hashes", "Switch them off")
    if config.parallel_config.enable_fault_tolerance:
        _refuse(
            "fault tolerance, whose recovery reads vLLM's own block tables",
            "Drop --enable-fault-tolerance",
        )


def layer_groups(
    cache_config: Any, block_size: int, hash_block_size: int, ranks: int
) -> list[Group]:
    """The groups of a `KVCacheConfig`. `ranks` share each block of a context-parallel group."""
    groups = cache_config.kv_cache_groups
    if not groups:
        _refuse("a model that has no KV cache")
    if len(groups) > _MOST_GROUPS:
        _refuse(
            f"{len(groups)} KV cache groups; the most is {_MOST_GROUPS}",
            "Pass --disable-hybrid-kv-cache-manager",
        )
    ours = [_layer_group(group) for group in groups]
    sizes = {group.block_size * (ranks if group.dcp_sharded else 1) for group in groups}
    if sizes != {block_size}:
        _refuse(f"KV cache groups with different block sizes, here {sorted(sizes)}")
    if hash_block_size != block_size:
        _refuse("hits inside a block", "Drop --prefix-match-unit")
    return ours


def _layer_group(group: Any) -> Group:
    kind, layers = group.manager_cls, f"layers such as {next(iter(group.layer_names), '?')}"
    if kind not in (FullAttentionManager, SlidingWindowManager):
        _refuse(f"{layers}, which need vLLM's {kind.__name__}")
    if group.host_resident:
        _refuse(f"{layers}, whose KV is kept on the host")
    if kind is FullAttentionManager:
        return Group()
    if not group.prefix_cacheable or not group.manager_config.params.same_step_hits:
        _refuse(f"{layers}, whose window cannot be shared as attention's can")
    return Group("window", window=group.sliding_window_reach + 1)


def check_windows(groups: list[Group], cache_config: Any, has_events: bool) -> None:
    kinds = {group.kind for group in groups}
    if has_events and "full" not in kinds:
        _refuse("KV events for a model that has only sliding windows", "Drop --kv-events-config")
    if "window" in kinds and cache_config.prefix_cache_retention_interval != 0:
        _refuse(
            "--prefix-cache-retention-interval, since it keeps windows only where turns end and "
            "where prompts part",
            "Drop that option",
        )


def check_connector(connector: Any) -> None:
    """Takes a connector before it is shown the manager."""
    if hasattr(connector, "sub_connectors"):
        for each in connector.sub_connectors:
            check_connector(each)
        return
    for method in ("bind_gpu_block_pool", "bind_kv_cache_manager"):
        owner = next(cls for cls in type(connector).__mro__ if method in vars(cls))
        if owner is internals.KVConnectorBase_V1 or owner.__name__ in internals.MODEST_CONNECTORS:
            continue
        _refuse(
            f"{type(connector).__name__}, which takes hold of vLLM's own block pool",
            "Use a connector such as OffloadingConnector or NixlConnector",
        )

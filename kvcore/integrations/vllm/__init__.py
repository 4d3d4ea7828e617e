"""vLLM on kvcore: `vllm serve MODEL --scheduler-cls kvcore.integrations.vllm.Scheduler`."""

from kvcore.integrations.vllm.scheduler import Scheduler

__all__ = ["Scheduler"]

"""Runs a Hugging Face causal model on the scheduler. Needs the `torch` extra."""

from kvcore.extras import require

require("torch", "torch", "transformers")

from kvcore.engine.torch.engine import Engine  # noqa: E402
from kvcore.engine.torch.handoff import HandoffEngine  # noqa: E402
from kvcore.engine.torch.identity import model_identity  # noqa: E402
from kvcore.engine.torch.models import ModelError  # noqa: E402
from kvcore.engine.torch.request import Composition, Decoding, Request  # noqa: E402
from kvcore.engine.torch.runner import Runner  # noqa: E402
from kvcore.engine.torch.worker import WorkerRunner  # noqa: E402

__all__ = [
    "Composition",
    "Decoding",
    "Engine",
    "HandoffEngine",
    "ModelError",
    "Request",
    "Runner",
    "WorkerRunner",
    "model_identity",
]

"""Lets SGLang's official wheel run on a CPU, and keeps it on the loopback interface."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pkgutil
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

KVCORE = ("--radix-cache-backend", "kvcore")
ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
# SGLang imports these, but calls none for a text model with PyTorch's attention.
_UNUSED = (
    "sgl_kernel",
    "soundfile",
    "torchvision",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",
)


def prepare() -> None:
    """To call in each process, before SGLang is imported."""
    os.environ.update(ENVIRONMENT)
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # it remembers the answer, which must not be about the stand-in
    sys.meta_path.insert(0, _StandIns())


def isolated(function: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a `MODULE:FUNCTION` in a fork of a process that has imported SGLang and nothing else.

    So each scheduler has its own settings, and the caller need not import SGLang.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.engines.sglang_scheduler"])
    # Frozen, or each collection would visit and so copy all that was imported.
    with ProcessPoolExecutor(1, mp_context=context, initializer=gc.freeze) as pool:
        return pool.submit(_call, function, args, kwargs).result()


def _call(function: str, args: Any, kwargs: Any) -> Any:
    return pkgutil.resolve_name(function)(*args, **kwargs)


def rendezvous(folder: Path) -> dict[str, str]:
    """The environment in which ranks meet in a file. SGLang's store listens on every interface."""
    return {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "ranks").as_uri()}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def cpu_flags() -> list[str]:
    return [
        *("--device", "cpu", "--attention-backend", "torch_native", "--dtype", "float32"),
        *("--host", "127.0.0.1", "--nccl-port", str(free_port()), "--mem-fraction-static", "0.3"),
    ]


class _Missing(type):
    """A class that has every attribute, and that raises when it is called."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Missing(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"{cls.__name__} was called, but is not installed")


class _StandIns(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_unused = name in _UNUSED or name.partition(".")[0] in _UNUSED
        return ModuleSpec(name, self, is_package=True) if is_unused else None

    def exec_module(self, module: ModuleType) -> None:
        stand_in = _Missing(module.__name__, (), {})
        vars(module)["__getattr__"] = lambda name: _Missing.__getattr__(stand_in, name)

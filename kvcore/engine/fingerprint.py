"""Notices that a PyTorch model has changed, by whatever means.

Version counters miss fused optimizers, writes through `.data` and tensors of inference mode, so
this reads the weights themselves. It guards against accidents, not against forgery.
"""

from __future__ import annotations

import copy
import hashlib
import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

_SCALARS = (bool, int, float, str, type(None), torch.dtype)
# The model's own book-keeping, and what is read by other means.
_UNREAD = frozenset(vars(torch.nn.Module()))
# These hooks only record what passes.
_OBSERVERS = ("kvcore.", "transformers.")
# Fields of a config that saving, training and generating set, and that no KV depends on.
_INCIDENTAL = re.compile(r"_.*|architectures|dtype|use_cache|.*_token_id|transformers_version")


class Fingerprint(NamedTuple):
    """Two of these are equal unless something that may decide the KV has changed."""

    weights: bytes
    declared: str
    """The config and the state of the adapters. With the weights, they are in `model_identity`."""
    other: str
    """The modules' classes and plain attributes. It means nothing in another process."""
    hooks: tuple[tuple[int, str], ...]
    """Each one's number, which is never used again, and its description."""

    @classmethod
    def of(cls, model: Any) -> Fingerprint:
        tensors: list[Tensor] = []
        other: list[tuple[Any, ...]] = []
        hooks: list[tuple[int, str]] = []
        for module in model.modules():
            own = (*module._parameters.values(), *module._buffers.values())
            tensors += [tensor for tensor in own if tensor is not None]
            attributes = None if _is_adapter(module) else _attributes(module, private=False)
            forward = vars(module).get("forward")
            other.append((type(module), attributes, forward and id(forward)))
            hooks += [(number, _describe(hook)) for number, hook in foreign_hooks(module).items()]
        other.append((*_global_forward_pre_hooks, *_global_forward_hooks))
        declared = (_config(model.config), adapter_state(model))
        return cls(checksum(tensors), repr(declared), repr(other), tuple(hooks))


@torch.inference_mode()
def checksum(tensors: Iterable[Tensor]) -> bytes:
    """Each tensor's bytes are laid out as a square of 64-bit integers. Its rows' and columns' sums
    are exact, so they change with any single bit, and also when values only change places."""
    digest = hashlib.sha256()
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in plain_tensors(dict.fromkeys(tensors)):
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        if tensor.is_meta or not tensor.numel():
            continue
        if not tensor.is_contiguous() or tensor.storage_offset() * tensor.element_size() % 8:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        data, parts = tensor.view(-1).view(torch.uint8), sums.setdefault(tensor.device, [])
        size = data.numel()
        width = math.isqrt(size // 8) | 1  # odd, or regular flips of a word's top bit would cancel
        if whole := size - size % (8 * width):
            square = (data if whole == size else data[:whole]).view(torch.int64).view(-1, width)
            parts += square.sum(0), square.sum(1)
        if whole < size:
            parts.append(torch.nn.functional.pad(data[whole:], (0, -size % 8)).view(torch.int64))
    for parts in sums.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.digest()


def plain_tensors(tensors: Iterable[Any]) -> Iterator[Tensor]:
    """A quantized or distributed tensor is replaced by those that have its data."""
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            yield from plain_tensors(each for each in inner if isinstance(each, Tensor))
        else:
            yield tensor


def adapter_state(model: Any) -> list[Any]:
    """Which PEFT adapters are active, merged or disabled, and their scales; empty without any."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    return [_attributes(each, private=True) for each in model.modules() if _is_adapter(each)]


def hook_names(model: Any) -> list[str]:
    """Where the model has hooks that may change its KV, and what they are called."""
    return [
        f"{name}:{_describe(hook)}"
        for name, module in model.named_modules()
        for hook in foreign_hooks(module).values()
    ]


def foreign_hooks(module: Any) -> dict[int, Any]:
    """A module's forward hooks by number, but for those of kvcore and transformers."""
    return {
        number: hook
        for number, hook in (module._forward_pre_hooks | module._forward_hooks).items()
        if not str(getattr(hook, "__module__", "")).startswith(_OBSERVERS)
    }


def departures(model: Any) -> list[str]:
    """The plain attributes and weightless modules that are not as its config would make them."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    with torch.device("meta"):
        fresh = dict(type(model)(copy.deepcopy(model.config)).named_modules())
    found = []
    for name, module in model.named_modules():
        if not name or (twin := fresh.get(name)) is None:
            continue
        if type(module) is not type(twin) and next(twin.parameters(), None) is None:
            found.append(f"{name}:{type(module).__qualname__}")
        found += [
            f"{name}.{key}={value}"
            for key, value in vars(module).items()
            if isinstance(value, int | float) and key not in _UNREAD and key[0] != "_"
            if type(module) is type(twin) and isinstance(other := vars(twin).get(key), int | float)
            if value != other and key != "padding_idx"
        ]
    return found


def _describe(hook: Any) -> str:
    """Its name and the tensors that it refers to, such as a steering vector."""
    function = getattr(hook, "func", getattr(hook, "__func__", hook))
    values = [*getattr(hook, "args", ()), *getattr(hook, "keywords", {}).values()]
    values += getattr(getattr(hook, "__self__", hook), "__dict__", {}).values()
    if inspect.isfunction(function):
        used = inspect.getclosurevars(function)
        values += [*used.nonlocals.values(), *used.globals.values(), *(function.__defaults__ or ())]
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{name}:{checksum(value for value in values if isinstance(value, Tensor)).hex()}"


def _is_adapter(module: Any) -> bool:
    return any(kind.__module__.startswith("peft.tuners.") for kind in type(module).__mro__) or (
        type(module).__module__.startswith("peft.utils.")
    )


def _attributes(module: Any, private: bool) -> list[tuple[str, Any]]:
    """PEFT keeps its switches in private attributes, and transformers only its book-keeping."""
    found = vars(module).copy()
    names = sorted(found.keys() - _UNREAD)
    return [(name, _plain(found[name])) for name in names if private or name[0] != "_"]


def _config(config: Any) -> list[tuple[str, Any]]:
    return [
        (name, _config(value) if hasattr(value, "model_type") else _plain(value))
        for name, value in vars(config).items()
        if not _INCIDENTAL.fullmatch(name)
    ]


def _plain(value: Any) -> Any:
    """What is the same in every process. An object of any other kind counts as None."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, Tensor):
        return checksum([value]).hex()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_plain(each)) for each in value)
    if isinstance(value, Mapping):
        return [(_plain(key), _plain(each)) for key, each in value.items()]
    return None

"""Tells the user's hooks that only look at a model's activations from those that change them."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from kvcore.engine.fingerprint import checksum, foreign_hooks


class HookWatch:
    """What a hook does may depend on anything, so it is observed in every pass of one thread.

    Attributes:
        changed: Has a hook changed a module's input or output?
    """

    def __init__(self) -> None:
        self.changed, self._thread, self._before = False, threading.get_ident(), b""

    @contextmanager
    def around(self, model: Any) -> Iterator[None]:
        """The model's own hooks are left out: the cache sees what those make of the inputs."""
        with ExitStack() as hooks:
            for module in model.modules():
                if module is not model and foreign_hooks(module):
                    for hook, is_first in ((self._note, True), (self._compare, False)):
                        for add in (module.register_forward_pre_hook, module.register_forward_hook):
                            hooks.enter_context(add(hook, prepend=is_first, with_kwargs=True))
            yield

    def _note(self, _: Any, *values: Any) -> None:
        if threading.get_ident() == self._thread and not self.changed:
            self._before = checksum(_tensors(values))

    def _compare(self, _: Any, *values: Any) -> None:
        if threading.get_ident() == self._thread and not self.changed:
            self.changed = self._before != checksum(_tensors(values))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)

"""The `--eviction` option: a built-in policy's name, or a Python class to load."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from kvcore.policy import Eviction
from kvcore.replay.belady import Belady

NATIVE = ("lru", "lfu", "slru", "adaptive")
_BOUND = "belady"
_OWN = "MODULE:CLASS or FILE.py:CLASS"


@dataclass(frozen=True)
class EvictionOption:
    """A policy as the user named it."""

    name: str
    python_class: type[Eviction] | None = None
    file: str | None = None
    """The Python file that the user's class was loaded from."""

    @property
    def foresees(self) -> bool:
        return self.python_class is not None and issubclass(self.python_class, Belady)

    def new(self) -> str | Eviction:
        """The `eviction` for one more manager. A policy has state, so no two share an object."""
        return self.name if self.python_class is None else self.python_class()


def eviction_option(*, sweep: bool) -> Callable[[Any], Any]:
    """With `sweep` it gives a list, which may have the bound in it. Without, one policy."""
    names = (*NATIVE, _BOUND) if sweep else NATIVE

    def parse(context: click.Context, parameter: click.Parameter, value: str) -> Any:
        items = list(dict.fromkeys(item.strip() for item in value.split(",")))
        if not sweep and len(items) > 1:
            raise click.BadParameter(
                f"{value!r} is a list, which only replay takes; give one policy"
            )
        options = [_parse(item, names) for item in items]
        if not sweep and options[0].foresees:
            raise click.BadParameter(f"{value} must know the requests to come; use kvcore replay")
        return options if sweep else options[0]

    return click.option(
        "--eviction",
        metavar="P[,P...]" if sweep else "POLICY",
        default="lru",
        show_default=True,
        callback=parse,
        help=f"Which cached blocks go first: {', '.join(names)}, {_OWN}."
        + " A list replays each pool size with each policy." * sweep,
    )


def _parse(item: str, names: Collection[str]) -> EvictionOption:
    if item.lower() in NATIVE:
        return EvictionOption(item.lower())
    if item.lower() == _BOUND:
        return EvictionOption(_BOUND, Belady)
    source, _, name = item.rpartition(":")
    if not source or not name:
        raise click.BadParameter(f"there is no policy {item!r}; use {', '.join(names)}, {_OWN}")
    module = _load(source)
    file = getattr(module, "__file__", None)
    option = EvictionOption(item, _find_class(module, source, name), file)
    try:
        option.new()
    except Exception as error:  # the user's code may raise anything
        raise click.BadParameter(
            f"{name}() raised {_described(error)}; a policy is made without arguments, so give "
            "each a default"
        ) from error
    return option


def _load(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    path = Path(os.path.expanduser(source))
    if is_file and not os.path.isfile(path):
        raise click.BadParameter(f"there is no file {source!r}; give the path of a Python file")
    # Last, so that nothing in that folder takes the place of an installed package.
    if (folder := os.path.abspath(path.parent if is_file else ".")) not in sys.path:
        sys.path.append(folder)
    try:
        return _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise click.BadParameter(
                f"there is no module {source!r}, installed or in the current folder; give a file "
                "as FILE.py:CLASS"
            ) from error
        raise click.BadParameter(f"importing {source!r} raised {_described(error)}") from error


def _run_file(path: Path) -> ModuleType:
    # Not its own name, which a module that is already imported may have.
    name = f"kvcore_eviction_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # every .py file has them
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find_class(module: ModuleType, source: str, name: str) -> type[Eviction]:
    policies = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Eviction) and value is not Eviction
    }
    if name not in policies:
        raise click.BadParameter(
            f"{getattr(module, '__file__', None) or source} has no subclass of "
            f"kvcore.policy.Eviction named {name!r}; it has {', '.join(policies) or 'none'}"
        )
    if "score" in policies[name].__abstractmethods__:
        raise click.BadParameter(f"{name} has no score method; define score(self, runs)")
    return policies[name]


def _described(error: BaseException) -> str:
    """The error on one line, with the place in the user's code that raised it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename not in (__file__, importlib.__file__) and frame.filename[0] != "<"
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"

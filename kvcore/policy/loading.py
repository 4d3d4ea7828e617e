"""An eviction policy as users name it: a built-in one, or a Python class to load."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

from kvcore.errors import ArgumentError
from kvcore.policy.eviction import Eviction

NATIVE = ("lru", "lfu", "slru", "adaptive")
OWN = "MODULE:CLASS or FILE.py:CLASS"


def new_eviction(name: str) -> str | Eviction:
    """The `eviction` for one manager."""
    return name.lower() if name.lower() in NATIVE else load_class(name)[0]()


def load_class(item: str, names: Collection[str] = NATIVE) -> tuple[type[Eviction], str | None]:
    """The class that `item` names, and its file. An error lists `names` as the other choices."""
    source, _, name = item.rpartition(":")
    if not source or not name:
        raise ArgumentError(f"there is no policy {item!r}; use {', '.join(names)}, {OWN}")
    module = load_module(source)
    policy = _find_class(module, source, name)
    try:
        policy()
    except Exception as error:  # the user's code may raise anything
        raise ArgumentError(
            f"{name}() raised {described(error)}; a policy is made without arguments, so give "
            "each a default"
        ) from error
    return policy, getattr(module, "__file__", None)


def load_module(source: str) -> ModuleType:
    """The module that `source` names: a `.py` file, or what `import` would take."""
    is_file = source.endswith(".py")
    path = Path(os.path.expanduser(source))
    if is_file and not os.path.isfile(path):
        raise ArgumentError(f"there is no file {source!r}; give the path of a Python file")
    # Last, so that nothing in that folder takes the place of an installed package.
    if (folder := os.path.abspath(path.parent if is_file else ".")) not in sys.path:
        sys.path.append(folder)
    try:
        return _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ArgumentError(
                f"there is no module {source!r}, installed or in the current folder; give a file "
                "as FILE.py:CLASS"
            ) from error
        raise ArgumentError(f"importing {source!r} raised {described(error)}") from error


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
        raise ArgumentError(
            f"{getattr(module, '__file__', None) or source} has no subclass of "
            f"kvcore.policy.Eviction named {name!r}; it has {', '.join(policies) or 'none'}"
        )
    if "score" in policies[name].__abstractmethods__:
        raise ArgumentError(f"{name} has no score method; define score(self, runs)")
    return policies[name]


def described(error: BaseException) -> str:
    """The error on one line, with the place in the user's code that raised it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename not in (__file__, importlib.__file__) and frame.filename[0] != "<"
    ]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"

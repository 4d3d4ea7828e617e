"""The `--eviction` option: a built-in policy's name, or a Python class to load."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import click

from kvcore.errors import ArgumentError
from kvcore.policy import Eviction
from kvcore.policy.loading import NATIVE, OWN, load_class
from kvcore.replay.belady import Belady

_BOUND = "belady"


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
        help=f"Which cached blocks go first: {', '.join(names)}, {OWN}."
        + " A list replays each pool size with each policy." * sweep,
    )


def _parse(item: str, names: Collection[str]) -> EvictionOption:
    if item.lower() in NATIVE:
        return EvictionOption(item.lower())
    if item.lower() == _BOUND:
        return EvictionOption(_BOUND, Belady)
    try:
        return EvictionOption(item, *load_class(item, names))
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from error

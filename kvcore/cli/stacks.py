"""`kvcore replay --without`, and what else a profile with memory stacks decides."""

from __future__ import annotations

from collections.abc import Callable

import click
from click.core import ParameterSource

from kvcore.cli.eviction import EvictionOption
from kvcore.cli.exits import Refusal
from kvcore.engine.simulated import Roofline
from kvcore.engine.simulated.device import STACK_POLICIES


def stack_options(command: Callable[..., None]) -> Callable[..., None]:
    return click.option(
        "--without",
        metavar="P[,P...]",
        callback=_policies,
        help=f"Switch off some of TokenStack's policies: {', '.join(STACK_POLICIES)}, or all.",
    )(command)


def chosen_eviction(given: list[EvictionOption], roofline: Roofline) -> list[EvictionOption]:
    """The profile's own policy, unless the user has named some."""
    context = click.get_current_context()
    if context.get_parameter_source("eviction") is ParameterSource.DEFAULT:
        return [EvictionOption(roofline.eviction)]
    if "eviction" in context.params["without"]:
        raise Refusal("--without eviction means --eviction lru; give only one of them")
    return given


def _policies(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> tuple[str, ...]:
    choice = click.Choice([*STACK_POLICIES, "all"], case_sensitive=False)
    items = [] if value is None else value.split(",")
    named = {choice.convert(item.strip(), parameter, context) for item in items}
    return tuple(name for name in STACK_POLICIES if named & {name, "all"})

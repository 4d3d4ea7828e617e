"""What the commands that load a model share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from kvcore.cli.prompts import Prompt
from kvcore.errors import ArgumentError

MAX_COUNT = 2**31 - 1


def count_option(flag: str, default: int | None, text: str, least: int = 1) -> Callable[[Any], Any]:
    def check(context: click.Context, parameter: click.Parameter, value: int | None) -> int | None:
        if value is not None and not least <= value <= MAX_COUNT:
            raise click.BadParameter(f"{value} is not from {least} to {MAX_COUNT}")
        return value

    return click.option(flag, type=int, metavar="N", default=default, callback=check, help=text)


def quiet_transformers() -> None:
    import transformers

    logging: Any = transformers.logging
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


@contextmanager
def blame(prompt: Prompt) -> Iterator[None]:
    """Gives an `ArgumentError` the prompt's file and line."""
    try:
        yield
    except ArgumentError as error:
        raise prompt.refusal(error) from error

"""What the commands that load a model share."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvcore.cli.prompts import Prompt
from kvcore.errors import ArgumentError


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

"""What the commands that load a model share."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from kvcore.cli.exits import note
from kvcore.cli.prompts import Prompt
from kvcore.replay.traces.errors import quoted


def quiet_transformers() -> None:
    import transformers

    logging: Any = transformers.logging
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def note_unused(prompts: Iterable[Prompt], *used: str) -> None:
    if unused := sorted({field for prompt in prompts for field in prompt.unused} - {*used}):
        note(f"these fields are ignored: {', '.join(map(quoted, unused))}")

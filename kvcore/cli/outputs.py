"""Keeps a command from writing over what it reads, or writing two results to one file."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import TextIO

from kvcore.cli.exits import Refusal

_Path = str | os.PathLike[str]


def check_outputs(
    outputs: Mapping[str, _Path | None], inputs: Mapping[str, Iterable[_Path | None]]
) -> None:
    """Refuses an output that is an input or another output, by whatever link or spelling.

    The keys are the names for the message. `None` is an option that was not given, and an input of
    "-" is standard input.
    """
    taken: dict[Hashable, str] = {_stream(sys.stdout): "standard output"}
    for name, paths in inputs.items():
        for path in filter(None, paths):
            if path == "-":
                taken[_stream(sys.stdin)] = "standard input"
            else:
                taken[_file(path)] = taken[_file(os.path.expanduser(path))] = (
                    f"{name} {os.fspath(path)!r}"
                )
    for name, output in outputs.items():
        if output:
            file, described = _file(os.path.expanduser(output)), f"{name} {os.fspath(output)!r}"
            if file in taken:
                raise Refusal(f"{described} would overwrite {taken[file]}; give another path")
            taken[file] = described


def model_files(model: str) -> list[Path]:
    """What transformers may read in a model's folder. It prefers one file to shards, if it can."""
    folder = Path(os.path.expanduser(model))
    return [folder / "model.safetensors", *folder.glob("*")] if folder.is_dir() else []


def _file(path: _Path) -> Hashable:
    """Equal for two names of one file, also if it does not exist yet."""
    real = os.path.realpath(path)
    try:
        return _inode(os.stat(real))
    except OSError:
        return real


def _stream(stream: TextIO | None) -> Hashable:
    try:
        return stream and _inode(os.fstat(stream.fileno()))
    except (OSError, ValueError):  # it is closed, or only in memory
        return None


def _inode(status: os.stat_result) -> Hashable:
    """A terminal, a pipe or /dev/null holds nothing that could be lost, so it equals nothing."""
    is_stored = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    return (status.st_dev, status.st_ino) if is_stored else object()

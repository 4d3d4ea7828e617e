"""Safetensors files that name their format, and are checked when they are read."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvcore.errors import ArgumentError
from kvcore.output_file import replacing

_VERSION = "1"


def digest(tensors: Mapping[str, Tensor], fields: Mapping[str, str]) -> str:
    """Part of the stored format: see docs/extractor.md."""
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    state = hashlib.sha256(json.dumps([dict(fields), shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        array = tensors[name].detach().cpu().contiguous().numpy()
        state.update(array.astype("<f4", copy=False).data)
    return state.hexdigest()


def write(
    path: str | os.PathLike[str], kind: str, tensors: Mapping[str, Tensor], **fields: str
) -> None:
    """Leaves the old file as it was, unless all of the new one is written."""
    fields |= {"format": f"kvcore-{kind}", "version": _VERSION}
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with replacing(path) as part:
            save_file(plain, part, {**fields, "sha256": digest(plain, fields)})
    except (OSError, SafetensorError) as error:
        raise ArgumentError(
            f"cannot write the {kind} to {os.fspath(path)!r} ({_cause(error)}); give a file in a "
            "folder that you can write to, with room for it"
        ) from error


def read(
    path: str | os.PathLike[str], kind: str, fix: str
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the fields. `fix` ends the message of an error."""

    def refusal(cause: str) -> ArgumentError:
        return ArgumentError(f"cannot load the {kind} {os.fspath(path)!r}: {cause}; {fix}")

    source = Path(os.path.expanduser(path))
    try:
        source.open("rb").close()  # for the system's own words on a missing file or a folder
        with safe_open(source, "pt") as file:
            fields = dict(file.metadata() or {})
            if fields.get("format") != f"kvcore-{kind}":
                raise refusal("it is another kind of safetensors file")
            if (version := fields.get("version")) != _VERSION:
                raise refusal(f"its format has version {version!r}, which needs a newer kvcore")
            # Copies, so that nothing stays mapped to a file that may be overwritten.
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except OSError as error:
        raise refusal(_cause(error)) from error
    except SafetensorError as error:
        raise refusal("it is cut short, damaged or not a safetensors file") from error
    stated = fields.pop("sha256", None)
    if any(t.dtype != torch.float32 for t in tensors.values()) or stated != digest(tensors, fields):
        raise refusal("it is damaged, for its checksum does not match")
    return tensors, fields


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)

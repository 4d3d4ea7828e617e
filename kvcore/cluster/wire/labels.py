"""Typed labels as text, which is all that vLLM's and Dynamo's fields can hold."""

from __future__ import annotations

Label = str | bytes | int

_PREFIX = "kvcore:"


def spell(label: Label) -> str:
    """The text that stands for a salt, adapter or digest on the wire. No two labels share one.

    Ordinary text stands for itself, so that other routers' lookups find it.
    """
    if isinstance(label, bytes):
        return f"{_PREFIX}bytes:{label.hex()}"
    if not isinstance(label, str):
        return f"{_PREFIX}int:{label:d}"
    # Other consumers take empty text for no label, and msgpack cannot carry a lone surrogate.
    if label and not label.startswith(_PREFIX) and label.encode(errors="replace").decode() == label:
        return label
    return f"{_PREFIX}text:{label.encode(errors='surrogatepass').hex()}"


def unspell(text: str) -> Label:
    """The inverse of `spell`. Raises `ValueError` on a spelling that it does not know."""
    if not text.startswith(_PREFIX):
        return text
    kind, _, value = text.removeprefix(_PREFIX).partition(":")
    if kind == "bytes":
        return bytes.fromhex(value)
    if kind == "int":
        return int(value)
    if kind == "text":
        return bytes.fromhex(value).decode(errors="surrogatepass")
    raise ValueError(f"{text[:40]!r} is not the spelling of a label")

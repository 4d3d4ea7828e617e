"""HTML in which every plain string is escaped, so that no name can become markup."""

from __future__ import annotations

import html
from collections.abc import Iterable

from kvcore.replay.traces.errors import printable


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: str | float) -> Markup:
    """In an attribute's name, `_` stands for `-`, and is dropped from the end."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
    )
    items = (item for child in children for item in ([child] if isinstance(child, str) else child))
    inner = "".join(item if isinstance(item, Markup) else _escaped(item) for item in items)
    end = "" if name in ("meta", "input", "link") else f"</{name}>"
    return Markup(f"<{name}{written}>{inner}{end}")


def _attribute(value: str | float) -> str:
    return _escaped(value) if isinstance(value, str) else f"{round(value, 1):g}"


def _escaped(text: str) -> str:
    space = "\N{NO-BREAK SPACE}"
    return html.escape(space.join(map(printable, text.split(space))))

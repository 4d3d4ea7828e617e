"""`--tier` and `--disk-path`, which several commands share."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from urllib.parse import unquote

import click

from kvcore.cli.exits import Refusal
from kvcore.cli.options import Option, together
from kvcore.errors import ArgumentError
from kvcore.storage import CODECS
from kvcore.storage.shm_segment import pool_path
from kvcore.storage.valkey_url import parse_url

DISK = "disk"
"""The name of the tier that outlasts the process."""

_MAX_BLOCKS = 2**31 - 1
_MAX_BYTES = 2**56
_TIER = re.compile(r"([A-Za-z][\w-]*)=([^:]+)(?::(\S+))?", re.ASCII)
_SHARED = re.compile(r"([A-Za-z][\w-]*)=([A-Za-z]+://[^?]*)(?:\?(.*))?", re.ASCII)
_POOL = "shm://"
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{1,30})?) ?([a-z]*)", re.ASCII)
_UNITS = {
    "b": 1,
    **{f"{letter}b": 1000**power for power, letter in enumerate("kmgtp", 1)},
    **{f"{letter}ib": 1024**power for power, letter in enumerate("kmgtp", 1)},
}


@dataclass(frozen=True, slots=True)
class TierOption:
    """One `--tier`. One of `blocks` and `bytes` is set, unless it is shared."""

    name: str
    blocks: int | None = None
    """The least that it holds in its codec."""
    bytes: int | None = None
    codec: str = "none"
    url: str | None = field(default=None, repr=False)
    """Of a Valkey or Redis server. It may hold a password."""
    pool: str | None = None
    """The name of a pool in shared memory."""
    seconds: dict[str, float] = field(default_factory=dict)
    """A shared tier's `timeout` and `ttl`, if they are given."""

    @property
    def shared(self) -> bool:
        return self.url is not None or self.pool is not None

    @property
    def pool_file(self) -> Path | None:
        return None if self.pool is None else pool_path(self.pool)

    @property
    def persistent(self) -> bool:
        return self.name == DISK


def check_tiers(tiers: Sequence[TierOption], disk_path: str | None, *, needs_path: bool) -> None:
    """`needs_path` is for a command whose tiers hold real bytes."""
    for tier in tiers:
        if tier.shared and not needs_path:
            raise Refusal(
                f"a replay has no KV to put in a shared tier; model it as --tier {tier.name}=SIZE"
            )
        if tier.codec not in CODECS:
            raise Refusal(f"there is no codec {tier.codec!r}; use one of {', '.join(CODECS)}")
    on_disk = any(tier.persistent for tier in tiers)
    if disk_path is not None and not on_disk:
        raise Refusal("--disk-path is for the disk tier; add --tier disk=SIZE")
    if on_disk and needs_path and not disk_path:
        raise Refusal("the disk tier needs a folder; add --disk-path DIR")
    if disk_path == "":
        raise Refusal("--disk-path is empty; give a folder, or leave it out")


def _tiers(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> list[TierOption]:
    tiers = [_parse(value.strip()) for value in values]
    names = [tier.name for tier in tiers]
    for name in names:
        if name == "device":
            has_blocks = any("--blocks" in option.opts for option in context.command.params)
            way = "size it with --blocks" if has_blocks else "--hardware and --devices size it"
            raise click.BadParameter(f"device is the engine's own pool; {way}")
        if names.count(name) > 1:
            raise click.BadParameter(f"two tiers are named {name}; drop or rename one")
    return sorted(tiers, key=lambda tier: (tier.url is not None, tier.shared, tier.persistent))


def tier_option(text: str) -> Option:
    """Gives `tiers`, a list of `TierOption`s with the fastest first."""
    return click.option(
        "--tier", "tiers", metavar="NAME=SIZE[:CODEC]", multiple=True, callback=_tiers, help=text
    )


tier_options = together(
    tier_option(
        "A lower tier, such as host=64GiB or disk=150000:int8. SIZE is bytes, or blocks if it has "
        "no unit. Repeat it for more tiers, the fastest first. With generate, engines share one "
        "such as store=valkey://HOST:PORT or pool=shm://NAME?size=4GiB."
    ),
    click.option("--disk-path", metavar="DIR", help="The folder of the tier named disk."),
)


def _parse(value: str) -> TierOption:
    if any(sign in value for sign in ("//", "@")):
        return _parse_shared(value)
    if (parts := _TIER.fullmatch(value)) is None:
        raise click.BadParameter(f"{value!r} is not NAME=SIZE[:CODEC], such as host=64GiB:int8")
    return _sized(parts[1].lower(), parts[2], (parts[3] or "none").lower())


def _parse_shared(value: str) -> TierOption:
    """No error quotes a URL that may hold a password."""
    if (parts := _SHARED.fullmatch(value)) is None:
        raise click.BadParameter("a shared tier is NAME=URL, such as store=valkey://HOST:PORT")
    name, place = parts[1].lower(), parts[2]
    if name == DISK:
        raise click.BadParameter("the tier named disk is in --disk-path; name this one store")
    query = dict(item.partition("=")[::2] for item in (parts[3] or "").split("&") if item)
    if (codec := query.pop("codec", "none").lower()) not in CODECS:
        raise click.BadParameter(f"the codec of {name} must be one of {', '.join(CODECS)}")
    try:
        seconds = {key: float(query.pop(key)) for key in ("timeout", "ttl") if key in query}
    except ValueError:
        raise click.BadParameter(f"the timeout and ttl of {name} must be seconds") from None
    if place.lower().startswith(_POOL):
        if query.keys() - {"size"} or "@" in place:
            raise click.BadParameter("a pool is shm://NAME, with size, codec, timeout and ttl")
        sized = _sized(name, query["size"], codec) if query else TierOption(name, codec=codec)
        return replace(sized, pool=unquote(place[len(_POOL) :]) or "default", seconds=seconds)
    url = place + "?" * bool(query) + "&".join(map("=".join, query.items()))
    try:
        parse_url(url)
    except ArgumentError as error:
        raise click.BadParameter(str(error)) from None
    return TierOption(name, codec=codec, url=url, seconds=seconds)


def _sized(name: str, text: str, codec: str) -> TierOption:
    size = _SIZE.fullmatch(text.lower().replace("_", ""))
    if size and size[2] in _UNITS:
        if 1 <= (count := int(Fraction(size[1]) * _UNITS[size[2]])) <= _MAX_BYTES:
            return TierOption(name, bytes=count, codec=codec)
    elif size and size[0].isdigit() and 1 <= int(size[0]) <= _MAX_BLOCKS:
        return TierOption(name, blocks=int(size[0]), codec=codec)
    raise click.BadParameter(
        f"the size of {name} is {text!r}; give 1 to {_MAX_BLOCKS} blocks, as in 150000, or 1 "
        f"byte to {_MAX_BYTES // 2**50}PiB with a unit, as in 64GiB or 500MB"
    )

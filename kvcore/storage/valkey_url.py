"""A Valkey or Redis URL. No error quotes any of it: a password with a stray character in it can
end up in any part."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from kvcore.errors import ArgumentError, ArgumentTypeError

Address = tuple[str, int]

SCHEMES = {"valkey": False, "redis": False, "valkeys": True, "rediss": True}
"""Whether each uses TLS."""

_PORT = 6379
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_CHECK = "ssl_check_hostname"


@dataclass(frozen=True, slots=True)
class Endpoint:
    address: Address
    tls: bool
    options: dict[str, Any] = field(repr=False)
    """For valkey-py's connections, to this node and to the others of its cluster."""


def parse_url(url: str) -> Endpoint:
    if not isinstance(url, str):
        raise ArgumentTypeError(f"the store's URL must be a str, not {type(url).__name__}")
    if (endpoint := _split(url)) is None:
        raise ArgumentError(
            "the store's URL is not valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB], or the same with "
            "valkeys, redis or rediss; in a password, write / ? # and % as %2F %3F %23 and %25"
        )
    query = dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))
    if not query.keys() <= {*_FILES, _CHECK}:
        raise ArgumentError(
            f"the store's URL has an unknown option; those for TLS are {', '.join(_FILES)} and "
            f"{_CHECK}"
        )
    if not endpoint.tls:
        if query:
            raise ArgumentError("the store's URL has options for TLS; begin it with valkeys://")
        return endpoint
    if (check := query.pop(_CHECK, "true").lower()) not in ("true", "false"):
        raise ArgumentError(f"{_CHECK} in the store's URL must be true or false")
    for name, path in query.items():
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise ArgumentError(f"{name} in the store's URL is not a file that you can read")
    endpoint.options.update(query, ssl_cert_reqs="required", ssl_check_hostname=check == "true")
    return endpoint


def _split(url: str) -> Endpoint | None:
    try:
        parts = urlsplit(url)
        port, database = parts.port, int(parts.path.removeprefix("/") or 0)
        (parts.hostname or "").encode("idna")
        url.encode()
    except ValueError:
        return None
    if parts.scheme not in SCHEMES or not parts.hostname or "#" in url or port == 0 or database < 0:
        return None
    options = {
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
        "db": database,
    }
    return Endpoint((parts.hostname, port or _PORT), SCHEMES[parts.scheme], options)

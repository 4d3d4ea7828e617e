"""Pipelines to one Valkey or Redis server, or to the nodes of a cluster.

It uses valkey-py's connections but not its cluster client, which answers a pipeline's timeout by
trying each command again with a timeout of its own, and does not check TLS host names.
"""

from __future__ import annotations

import math
import ssl
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import valkey
from valkey.crc import VALKEY_CLUSTER_HASH_SLOTS, key_slot

from kvcore.storage.backend import Buffer
from kvcore.storage.valkey_url import Address, Endpoint

_Command = tuple[Any, ...]
"""Its name, its one key, and the rest."""

_PIPELINE = 1024
_OUTAGES = ("CLUSTERDOWN", "MASTERDOWN", "BUSY ")


class ValkeyBackend:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, float(timeout)
        self._pools: dict[Address, Any] = {}
        self._seeds = [endpoint.address]
        self._owners: list[Address | None] | None = None  # by hash slot; None until it is asked

    def has(self, keys: Sequence[bytes]) -> list[bool]:
        return [reply == 1 for reply in self._run([("TOUCH", key) for key in keys])]

    def read(self, keys: Sequence[bytes], take: Callable[[int, memoryview | None], None]) -> None:
        for index, reply in enumerate(self._run([("GET", key) for key in keys])):
            take(index, memoryview(reply) if isinstance(reply, bytes) else None)

    def write(
        self, items: Iterable[tuple[bytes, Sequence[Buffer]]], ttl: float | None = None
    ) -> None:
        expiry = () if ttl is None else ("PX", math.ceil(1000 * ttl))
        self._run([("SET", key, b"".join(parts), *expiry) for key, parts in items])

    def delete(self, keys: Sequence[bytes]) -> None:
        self._run([("DEL", key) for key in keys])

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.disconnect()

    def _run(self, commands: Sequence[_Command]) -> list[Any]:
        replies = []
        try:
            for start in range(0, len(commands), _PIPELINE):
                replies += self._route(commands[start : start + _PIPELINE])
        except (ConnectionError, TimeoutError):
            self._owners = None  # a replica may take over
            raise
        return replies

    def _route(self, commands: Sequence[_Command]) -> list[Any]:
        owners = self._owners = self._owners or self._discover()
        nodes = [owners[key_slot(command[1], len(owners))] for command in commands]
        if None in nodes:
            raise ConnectionError(f"the cluster at {_show(self._seeds[0])} has unserved slots")
        places = [node for node in nodes if node is not None]
        replies = self._exchange(places, commands)
        for index, reply in enumerate(replies):
            if _is_error(reply, "MOVED ", "ASK "):  # a slot has moved, or is moving
                self._owners = None if _is_error(reply, "MOVED ") else self._owners
                host, _, port = str(reply).split()[-1].rpartition(":")
                places[index] = node = (host or places[index][0], int(port))
                replies[index] = self._exchange([node] * 2, [("ASKING",), commands[index]])[1]
            if _is_error(replies[index], "WRONGTYPE "):  # a list, say: a value that is no record
                replies[index] = b""
        for node, reply in zip(places, replies, strict=True):
            if _is_error(reply, ""):
                kind = ConnectionError if _is_error(reply, *_OUTAGES) else OSError
                raise kind(f"{_show(node)} answers: {self._printable(reply)}")
        return replies

    def _discover(self) -> list[Address | None]:
        """Asks the node that answered last, and if that is down, the others that it has named."""
        failures = []
        for seed in self._seeds:
            try:
                [ranges] = self._exchange([seed], [("CLUSTER", "SLOTS")])
            except (ConnectionError, TimeoutError) as error:
                failures.append(error)
                continue
            if _is_error(ranges, ""):  # it is not in a cluster
                return [seed]
            owners: list[Address | None] = [None] * VALKEY_CLUSTER_HASH_SLOTS
            seeds = [seed, self._endpoint.address]
            for first, last, *copies in ranges:
                nodes = [((host or b"").decode() or seed[0], port) for host, port, *_ in copies]
                owners[first : last + 1] = nodes[:1] * (last + 1 - first)
                seeds += nodes
            self._seeds = list(dict.fromkeys(seeds))
            return owners
        raise failures[0]

    def _exchange(self, nodes: Sequence[Address], commands: Sequence[_Command]) -> list[Any]:
        """Sends to every node before it reads from any. An error reply is returned like others."""
        shares: Mapping[Address, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            shares[node].append(index)
        replies: list[Any] = [None] * len(commands)
        with ExitStack() as stack:
            links = {node: stack.enter_context(self._connection(node)) for node in shares}
            for node, link in links.items():
                with self._translated(node):
                    packed = link.pack_commands([commands[index] for index in shares[node]])
                    link.send_packed_command(packed)
            for node, link in links.items():
                with self._translated(node):
                    for index in shares[node]:
                        try:
                            replies[index] = link.read_response()
                        except valkey.ResponseError as error:
                            replies[index] = error.with_traceback(None)
        return replies

    @contextmanager
    def _connection(self, node: Address) -> Iterator[Any]:
        if node not in self._pools:
            self._pools.setdefault(node, self._new_pool(node))
        pool = self._pools[node]
        with self._translated(node):
            link = pool.get_connection("PING")
        try:
            yield link
        except BaseException:
            link.disconnect()  # or its next user would read this one's replies
            raise
        finally:
            pool.release(link)

    def _new_pool(self, node: Address) -> Any:
        return valkey.ConnectionPool(
            valkey.SSLConnection if self._endpoint.tls else valkey.Connection,
            host=node[0],
            port=node[1],
            socket_timeout=self._timeout,
            socket_connect_timeout=self._timeout,
            protocol=2,
            lib_name=None,
            lib_version=None,
            **self._endpoint.options,
        )

    @contextmanager
    def _translated(self, node: Address) -> Iterator[None]:
        """A server may repeat the password in its refusal, so that is never passed on."""
        where = _show(node)
        try:
            yield
        except (valkey.AuthenticationError, valkey.ResponseError):
            raise PermissionError(
                f"{where} refuses the user, password or database; check them in the URL"
            ) from None
        except valkey.TimeoutError:
            raise TimeoutError(f"{where} has not answered in {self._timeout:g} s") from None
        except (valkey.ValkeyError, OSError, ValueError) as error:
            cause = error.__context__
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise PermissionError(
                    f"the certificate of {where} is not trusted ({cause.verify_message}); check "
                    "the host and ssl_ca_certs in the URL"
                ) from None
            raise ConnectionError(f"cannot reach {where}: {self._printable(error)}") from None

    def _printable(self, error: Exception) -> str:
        text, password = str(error), self._endpoint.options["password"]
        return ascii((text.replace(password, "***") if password else text)[:200])[1:-1]


def _is_error(reply: object, *beginnings: str) -> bool:
    return isinstance(reply, valkey.ResponseError) and str(reply).startswith(beginnings)


def _show(node: Address) -> str:
    return f"{node[0]}:{node[1]}"

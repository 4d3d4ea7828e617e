"""What both ends of an event stream know about ZeroMQ: the framing, and opening sockets."""

from __future__ import annotations

import traceback

from kvcore.errors import ArgumentError, ArgumentTypeError
from kvcore.extras import require

require("events", "zmq")

import zmq as zmq  # noqa: E402

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

END = b"\xff" * 8
"""The sequence number, -1, that ends a replay."""


def to_frame(number: int) -> bytes:
    return number.to_bytes(8, "big")


def from_frame(frame: bytes) -> int:
    return int.from_bytes(frame, "big")


def new_socket(context: Context, kind: int) -> Socket:
    try:
        return context.socket(kind)
    except BaseException as error:
        # After Ctrl-C only the traceback may hold the new socket, and closing the context would
        # wait for it for ever.
        traceback.clear_frames(error.__traceback__)
        raise


def attach(socket: Socket, endpoint: str, *, bind: bool) -> str:
    """Binds or connects, and returns the address with its port. On failure it closes the socket."""
    try:
        if not isinstance(endpoint, str):
            raise ArgumentTypeError(
                f"endpoint is {endpoint!r} but must be a str such as 'tcp://127.0.0.1:5557'"
            )
        socket.ipv6 = "[" in endpoint
        (socket.bind if bind else socket.connect)(endpoint)
    except BaseException as error:
        socket.close(linger=0)
        if not isinstance(error, zmq.ZMQError | UnicodeError):
            raise
        reason = zmq.strerror(error.errno or 0) if isinstance(error, zmq.ZMQError) else "not UTF-8"
        raise ArgumentError(
            f"cannot {'bind' if bind else 'connect to'} {endpoint!r} "
            f"({reason}); give an address such as 'tcp://127.0.0.1:5557'"
        ) from error
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)


def receive(socket: Socket) -> list[bytes] | None:
    """The next message, if one is waiting."""
    try:
        return socket.recv_multipart(zmq.NOBLOCK)
    except zmq.Again:
        return None


def topic_frame(topic: str) -> bytes:
    if not isinstance(topic, str):
        raise ArgumentTypeError(f"topic is {topic!r} but must be a str")
    try:
        return topic.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"topic is {topic!r} but must be text that UTF-8 can encode") from None

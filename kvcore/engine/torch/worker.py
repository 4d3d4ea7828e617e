"""A runner in a process of its own."""

from __future__ import annotations

import multiprocessing
import pickle
import signal
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from kvcore.engine.torch.runner import Runner
from kvcore.errors import StateError
from kvcore.forks import ProcessGuard
from kvcore.results import Tables


class WorkerRunner:
    """Like `Runner`, but the model and the pool live in a child process that sees no manager.

    `load` returns the model. It runs in the child, so it must be picklable, and a script needs its
    `if __name__ == "__main__"` guard. Call `close`, or use a `with` block. After a call that
    failed or was interrupted, and in a forked child, calls raise `StateError`.
    """

    def __init__(
        self,
        load: Callable[[], Any],
        num_blocks: int,
        block_size: int = 16,
        *,
        checkpoint: int | None = None,
    ) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._guard = ProcessGuard("WorkerRunner")
        # Held from a request until its reply, and for good if anything comes between them.
        self._exchange = threading.Lock()
        self._stop = partial(_stop, process, self._pipe, self._guard)
        weakref.finalize(self, self._stop)
        try:
            with theirs:
                process.start()
            # At its exit, a forked child would terminate every process in its copy of this set.
            multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
            self.spec, self.groups, self.end_tokens = self._ask(
                load, num_blocks, block_size, checkpoint
            )
        except BaseException:
            self.close()
            raise

    def forward(self, tables: Tables | Sequence[Tables], wanted: ArrayLike | None = None) -> Tensor:
        """As `Runner.forward`, with the logits on the CPU."""
        return torch.from_numpy(self._ask("forward", tables, wanted))

    def repack(self, copies: Sequence[NDArray[np.int32]]) -> None:
        self._ask("repack", copies)

    def close(self) -> None:
        """Ends the worker. In a forked child, it leaves the worker to the parent."""
        self._stop()

    def __enter__(self) -> WorkerRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, *message: object) -> Any:
        """Any failure ends the worker, so that a late reply is never taken for the next one."""
        self._guard.check()
        if self._pipe.closed or not self._exchange.acquire(blocking=False):
            raise StateError(
                "the worker is closed, or an earlier call has not had its reply; make a new "
                "WorkerRunner"
            )
        try:
            # Pipe.send would move tensors to shared memory, under the caller's feet.
            request = pickle.dumps(message)
            try:
                self._pipe.send_bytes(request)
                reply = self._pipe.recv()
            except (EOFError, OSError) as error:
                raise StateError("the worker process has ended; make a new WorkerRunner") from error
            if isinstance(reply, Exception):
                raise reply
        except BaseException:
            self.close()
            raise
        self._exchange.release()
        return reply


def _stop(process: BaseProcess, pipe: Connection, guard: ProcessGuard) -> None:
    """May be called again after an interruption."""
    if process.pid is not None and not guard.forked:
        process.kill()  # the model's code may have a handler for a gentler signal
        process.join()
    pipe.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    try:
        load, num_blocks, block_size, checkpoint = pipe.recv()
        runner = Runner(load(), num_blocks, block_size, checkpoint=checkpoint)
        pipe.send((runner.spec, runner.groups, runner.end_tokens))
        while True:
            method, *arguments = pipe.recv()
            logits = getattr(runner, method)(*arguments)
            pipe.send(None if logits is None else logits.cpu().numpy())
    except Exception as error:
        with suppress(OSError):  # the parent has gone
            pipe.send(error)

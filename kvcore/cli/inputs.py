"""Reads the trace and the model that a command names, and prints their notes."""

from __future__ import annotations

import click

from kvcore.cli.exits import Refusal
from kvcore.engine.simulated import ModelShape, load_model
from kvcore.replay import WORKLOADS, Trace, read_trace
from kvcore.replay.traces.columns import RECORDED


def named_model(name: str) -> ModelShape:
    model = load_model(name)
    for note in model.notes:
        click.echo(f"Note: the model: {note}", err=True)
    return model


def check_one_trace(path: str | None, workload: str | None) -> None:
    if path is not None and workload is not None:
        raise Refusal("--workload takes the place of a trace; give one or the other")


def named_trace(path: str | None, workload: str | None, block_size: int) -> Trace:
    trace = WORKLOADS[workload or "chat"]() if path is None else read_trace(path)
    notes, span = list(trace.notes), trace.requests[0].span
    if trace.format == RECORDED and block_size % span:
        notes.append(
            f"recorded in blocks of {span} tokens; for the same hits, give --block-size {span}"
        )
    for note in notes:
        click.echo(f"Note: {trace.name}: {note}", err=True)
    return trace

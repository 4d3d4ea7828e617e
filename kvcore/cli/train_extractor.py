"""`kvcore train-extractor`. PyTorch takes seconds to import, so that waits for the examples."""

from __future__ import annotations

import os
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kvcore.cli.model_commands import note_unused, quiet_transformers
from kvcore.cli.options import count_option
from kvcore.cli.outputs import check_outputs, model_files
from kvcore.cli.prompts import Prompt, blame, read_prompts
from kvcore.cli.row_values import check_text, named_fields
from kvcore.cli.tokenizing import tokenize
from kvcore.errors import ArgumentError
from kvcore.extras import require
from kvcore.output_file import writable

if TYPE_CHECKING:
    from kvcore.engine.torch.extractor import Example, Training

_ROW = '{"documents": ["..."], "prompt": "...", "answer": "..."}'
_REPORT_SECONDS = 10


@click.command("train-extractor", context_settings={"show_default": True})
@click.option("--model", metavar="NAME", required=True, help="A Hugging Face model, or its folder.")
@click.option("--examples", "path", metavar="FILE", required=True, help="- is standard input.")
@click.option("--output", metavar="FILE", required=True, help="The safetensors file to make.")
@click.option("--ratio", type=click.Choice(["4", "8", "16"]), default="4", help="Tokens to a slot.")
@count_option("--steps", 1000, "Updates of the weights.")
@count_option("--batch-size", 8, "Rows in a step.")
@click.option("--learning-rate", type=float, metavar="RATE", default=3e-4, help="At its peak.")
@click.option(
    "--optimizer", type=click.Choice(["adam", "muon"]), default="adam", help="Of the projections."
)
@count_option("--seed", 0, "The seed for the order of the rows.", least=0)
@count_option("--save-every", 100, "Steps between checkpoints.")
@click.option("--device", metavar="DEVICE", default="cpu", help="cpu, cuda or cuda:N.")
@click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32", help="Of the model."
)
def train_extractor_command(
    model: str,
    path: str,
    output: str,
    ratio: str,
    save_every: int,
    device: str,
    dtype: str,
    **options: Any,
) -> None:
    """Train the sidecar that compresses documents for `generate --extractor`.

    The examples are JSONL whose rows have a list of "documents", a "prompt", an "answer" and
    perhaps a "prefix" and "follow_ups". If the run is stopped, the same command resumes it.
    """
    checkpoint_path = f"{output}.checkpoint"
    # A run that resumes may find its own checkpoint in the model's folder.
    of_model = [file for file in model_files(model) if file.suffix != ".checkpoint"]
    check_outputs(
        {"--output": output, "the checkpoint": checkpoint_path},
        {"the examples": [path], "the model": of_model},
    )
    if os.path.lexists(os.path.expanduser(output)):
        raise ArgumentError(f"{output!r} exists; delete it, or give another --output")
    result, checkpoint = writable(output, "extractor"), writable(checkpoint_path, "checkpoint")
    rows = read_prompts(path)
    texts = [_texts(row) for row in rows]
    note_unused(rows, "answer", "follow_ups")

    require("torch", "torch", "transformers")
    import torch

    from kvcore.engine.torch import loading
    from kvcore.engine.torch.extractor import Extractor, Recipe, Training
    from kvcore.engine.torch.extractor.decoder import check_model

    quiet_transformers()
    recipe, target = Recipe(**options), loading.find_device(device)
    spec = loading.load_spec(model)
    check_model(spec)
    tokenizer, examples = loading.load_tokenizer(model), []
    for row, rest in zip(rows, texts, strict=True):
        with blame(row.file, row.line):
            examples.append(_example(row, rest, tokenizer))
            examples[-1].check(spec)

    extractor = Extractor(loading.load_model(model, dtype, target), int(ratio))
    try:
        training = Training(extractor, examples, recipe)
        if checkpoint.exists():
            training.resume(checkpoint)
            click.echo(f"Resuming from {checkpoint}, after step {training.done:,}", err=True)
        _train(training, checkpoint, save_every)
    except torch.OutOfMemoryError as error:
        raise ArgumentError(
            f"{device} is out of memory; lower --batch-size, or use --dtype bfloat16"
        ) from error
    extractor.save(result)
    checkpoint.unlink(missing_ok=True)
    click.echo(f"Wrote {result}")


def _texts(row: Prompt) -> list[str]:
    """The answer, and then the prompt and the answer of each follow-up."""
    answer, more = row.unused.get("answer"), row.unused.get("follow_ups")
    more = [] if more is None else more
    with blame(row.file, row.line):
        if not row.documents or answer is None:
            missing = "answer" if row.documents else "documents"
            raise ArgumentError(f'the row has no "{missing}"; write JSONL rows like {_ROW}')
        if not isinstance(more, list) or not all(isinstance(turn, dict) for turn in more):
            raise ArgumentError('"follow_ups" must be a list of objects with "prompt" and "answer"')
        return [check_text(answer, '"answer"')] + [
            check_text(turn.get(key), f'"{key}" of follow-up {number}')
            for number, turn in enumerate(map(named_fields, more), 1)
            for key in ("prompt", "answer")
        ]


def _example(row: Prompt, texts: list[str], tokenizer: Any) -> Example:
    from kvcore.engine.torch.extractor import Example

    ids, end = tokenizer(texts, add_special_tokens=False).input_ids, tokenizer.eos_token_id
    for answer in ids[::2]:
        if answer and end not in (None, answer[-1]):
            answer.append(end)
    return Example(*tokenize(row, tokenizer), ids[0], list(zip(ids[1::2], ids[2::2], strict=True)))


def _train(training: Training, checkpoint: Path, save_every: int) -> None:
    steps, losses = training.recipe.steps, []
    first, started, reported = training.done, time.monotonic(), -float("inf")
    with _deferred_stop() as stops:
        while training.done < steps:
            losses.append(training.step())
            done, now = training.done, time.monotonic()
            if now - reported >= _REPORT_SECONDS or done == steps:
                loss = statistics.fmean(losses)
                left = (now - started) / (done - first) * (steps - done)
                click.echo(
                    f"step {done:,} of {steps:,}: loss {loss:.3f}, {left / 60:,.1f} min left",
                    err=True,
                )
                losses, reported = [], now
            if done % save_every == 0 and not stops:
                training.save(checkpoint)
            if stops:
                training.save(checkpoint)
                click.echo(f"Saved {checkpoint}; the same command resumes from it", err=True)
                raise KeyboardInterrupt


@contextmanager
def _deferred_stop() -> Iterator[list[int]]:
    """Lets a step end, so that no checkpoint holds half an update. A second signal acts at once."""
    stops: list[int] = []
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def defer(number: int, frame: object) -> None:
        stops.append(number)
        restore()

    for number, handler in before.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, defer)
    try:
        yield stops
    finally:
        restore()

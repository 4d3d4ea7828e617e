"""On a real model: what a shared prefix saves, what noticing a change of the model costs, and how
much of a step the manager takes."""

from __future__ import annotations

import json
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import click
import numpy as np
import torch

from bench.compare.machine import describe
from kvcore.engine import Batch
from kvcore.engine.fingerprint import Fingerprint
from kvcore.engine.hf import CachedGenerator
from kvcore.engine.torch import Decoding, Engine, Runner
from kvcore.engine.torch.loading import load_model

BLOCK_SIZE = 16
QUESTION = 20
"""Tokens after the prefix; few enough for GPT-2's 1,024 positions."""
DECODE_CONTEXT = 32
SHORT_PROMPT, SHORT_ANSWER = 64, 16

Tokens = Callable[[int], list[int]]


def first_token(model: Any, tokens: Tokens, prefix: int, repeats: int) -> dict[str, float]:
    """Each round sends a prompt with a new prefix, and then another with the same."""
    engine = Engine(Runner(model, 2 * (prefix + QUESTION) // BLOCK_SIZE + 2, BLOCK_SIZE))

    def ask(prompt: list[int]) -> tuple[float, int]:
        start = time.perf_counter()
        [request] = engine.generate([prompt], Decoding(max_tokens=1))
        return time.perf_counter() - start, request.hit_tokens

    ask(tokens(QUESTION))  # the first pass pages the weights in
    cold, warm = [], []
    for _ in range(repeats):
        shared = tokens(prefix)
        cold.append(ask(shared + tokens(QUESTION))[0])
        seconds, hit = ask(shared + tokens(QUESTION))
        warm.append(seconds)
    return {
        "prefix": prefix,
        "hit_tokens": hit,
        "miss_ms": 1e3 * statistics.median(cold),
        "hit_ms": 1e3 * statistics.median(warm),
        "speedup": statistics.median(cold) / statistics.median(warm),
    }


def noticing(model: Any, tokens: Tokens, repeats: int) -> dict[str, float]:
    """What the look for a changed model takes of a short call, in turns with that call."""
    engine, cached = Engine(Runner(model, 64, BLOCK_SIZE)), CachedGenerator(model)
    short = Decoding(max_tokens=SHORT_ANSWER, stop=())
    options: dict[str, Any] = {
        "min_new_tokens": SHORT_ANSWER,
        "max_new_tokens": SHORT_ANSWER,
        "pad_token_id": 0,
    }
    options["attention_mask"] = torch.ones(1, SHORT_PROMPT, dtype=torch.long)
    calls: dict[str, Callable[[], object]] = {
        "look_ms": lambda: Fingerprint.of(model),
        "engine_ms": lambda: engine.generate([tokens(SHORT_PROMPT)], short),
        "cached_ms": lambda: cached.generate(torch.tensor([tokens(SHORT_PROMPT)]), **options),
    }
    rounds = [
        [timeit.timeit(call, number=1) for call in calls.values()] for _ in range(repeats + 1)
    ]
    return dict(zip(calls, 1e3 * np.median(rounds[1:], axis=0), strict=True))


def manager_share(model: Any, tokens: Tokens, batch: int, steps: int) -> dict[str, float]:
    """Times `plan`, `tables` and `commit`. That counts the Python scheduler too: an upper bound."""
    blocks = batch * -(-(DECODE_CONTEXT + steps + 1) // BLOCK_SIZE)
    engine = Engine(Runner(model, blocks, BLOCK_SIZE), token_budget=batch * DECODE_CONTEXT)
    for _ in range(batch):
        engine.submit(tokens(DECODE_CONTEXT), Decoding(max_tokens=steps + 1, stop=()))
    engine.step()
    spent: list[float] = []

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = call(*arguments)
            if isinstance(result, Batch):
                result.step.tables(patch=True)  # the engine's own call cannot be wrapped
            spent.append(time.perf_counter() - start)
            return result

        return wrapper

    scheduler, looks = engine.scheduler, [0.0]

    def follow_model(follow: Callable[[], None] = engine._follow_model) -> None:
        start = time.perf_counter()
        follow()
        looks[0] += time.perf_counter() - start

    engine._follow_model = follow_model
    scheduler.plan, scheduler.commit = timed(scheduler.plan), timed(scheduler.commit)
    start = time.perf_counter()
    engine.run()
    total = time.perf_counter() - start - looks[0]
    return {
        "batch": batch,
        "step_ms": 1e3 * total / steps,
        "manager_us": 1e6 * sum(spent) / steps,
        "share": sum(spent) / total,
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--prefix", type=click.IntRange(1), default=1000, help="Shared tokens.")
@click.option("--repeats", type=click.IntRange(1), default=5, help="Prompts, with and without.")
@click.option("--batch", "batches", type=click.IntRange(1, 256), multiple=True, default=(1, 8, 32))
@click.option("--steps", type=click.IntRange(1), default=32, help="Decode steps for each batch.")
@click.option("--json", "as_json", is_flag=True)
def main(
    name: str, prefix: int, repeats: int, batches: tuple[int, ...], steps: int, as_json: bool
) -> None:
    model, generator = load_model(name), np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return generator.integers(model.config.vocab_size, size=count).tolist()

    setup = {"model": name, "threads": torch.get_num_threads(), **describe()}
    first = first_token(model, tokens, prefix, repeats)
    shares = [manager_share(model, tokens, batch, steps) for batch in batches]
    look = noticing(model, tokens, repeats)
    if as_json:
        click.echo(json.dumps({**setup, "first_token": first, "decode": shares, "noticing": look}))
        return
    click.echo("{model}, float32, on {cpu}; threads: {threads}".format_map(setup))
    click.echo(
        "Time to first token, {prefix:,}-token prefix: {miss_ms:,.0f} ms on a miss, "
        "{hit_ms:,.0f} ms when {hit_tokens:,} tokens hit ({speedup:.1f}x)".format_map(first)
    )
    click.echo(
        f"Looking for a change of the model: {look['look_ms']:,.0f} ms. With {SHORT_PROMPT} tokens "
        f"in and {SHORT_ANSWER} out, that is {look['look_ms'] / look['engine_ms']:.1%} of "
        f"Engine.generate and {look['look_ms'] / look['cached_ms']:.1%} of CachedGenerator.generate"
    )
    for share in shares:
        click.echo(
            "Decode step, batch of {batch}: {step_ms:,.1f} ms, of which manager and scheduler "
            "{manager_us:,.0f} us ({share:.2%})".format_map(share)
        )


if __name__ == "__main__":
    main()

"""Perplexity against KV budget, for each context policy and for a full cache.

Each text goes through the scheduler, the manager and the runner as a prompt: once the budget is
full, a block of 16 tokens at a time, with a prune before each. Only the tokens beyond the largest
budget are scored, so every figure rests on the same tokens.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcore
from bench.compare.machine import describe
from bench.perplexity import BLOCK_SIZE, default_text
from kvcore.engine import Job, Scheduler
from kvcore.engine.torch import Runner
from kvcore.policy import ContextPolicy
from kvcore.policy.context import CONTEXT_POLICIES


def losses(
    model: Any, text: NDArray[np.int32], policies: list[ContextPolicy | None], unscored: int
) -> list[float]:
    """Each policy's mean loss on what follows `text[: unscored + 1]`. They share their steps."""
    jobs = [Job(text[:-1], max_tokens=1, context=policy) for policy in policies]
    blocks = sum(-(-(policy.budget if policy else len(text)) // BLOCK_SIZE) for policy in policies)
    runner = Runner(model, blocks, BLOCK_SIZE)
    manager = kvcore.BlockManager(blocks, BLOCK_SIZE)
    scheduler = Scheduler(manager, token_budget=512, prefix_cache=False, compact=runner.compact)
    for job in jobs:
        runner.spec.check_context(job.context)
        runner.spec.check_length(len(job.prompt), 1, job.context)
        scheduler.submit(job)
    totals = np.zeros(len(jobs))
    while batch := scheduler.plan():
        starts = [job.pruned_tokens + job.seq.computed for job in batch.jobs]
        places = np.concatenate(
            [start + np.arange(count) for start, count in zip(starts, batch.counts, strict=True)]
        )
        owners = np.repeat([jobs.index(job) for job in batch.jobs], batch.counts)
        wanted = np.flatnonzero(places >= unscored)
        logits = runner.forward(batch.step.tables(), wanted, batch.observers())
        following = torch.from_numpy(text[places[wanted] + 1]).long()
        loss = torch.nn.functional.cross_entropy(logits, following, reduction="none")
        np.add.at(totals, owners[wanted], loss.numpy())
        scheduler.commit(batch, [[0] if samples else [] for samples in batch.samples])
    return [total / (len(text) - 1 - unscored) for total in totals.tolist()]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M", help="It runs in float32.")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="By default, the language reference that comes with Python.",
)
@click.option("--texts", type=click.IntRange(1), default=2, help="Spread evenly over the text.")
@click.option("--length", type=click.IntRange(1), default=1024, help="Tokens in each.")
@click.option("--budget", "budgets", type=click.IntRange(64), multiple=True, default=(64, 128, 256))
@click.option("--json", "as_json", is_flag=True)
def main(
    name: str, text: Path | None, texts: int, length: int, budgets: tuple[int, ...], as_json: bool
) -> None:
    if length <= (unscored := max(budgets)):
        raise click.UsageError(f"a budget of {unscored} leaves no token to score; raise --length")
    words = text.read_text("utf-8", "replace") if text else default_text()
    tokens = np.array(AutoTokenizer.from_pretrained(name)(words, verbose=False).input_ids, np.int32)
    if (stride := len(tokens) // texts) <= length:
        raise click.UsageError(
            f"the text has {len(tokens)} tokens, but {texts} texts need {texts * (length + 1)}; "
            "lower --texts or give a longer --text"
        )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    cases = [(policy, budget) for policy in CONTEXT_POLICIES for budget in budgets]
    policies = [None, *(CONTEXT_POLICIES[policy](budget) for policy, budget in cases)]
    by_text = [
        losses(model, tokens[i * stride :][: length + 1], policies, unscored) for i in range(texts)
    ]
    rows = [
        {
            "policy": policy,
            "budget": budget,
            "perplexity": math.exp(seen.mean()),
            "by_text": np.exp(seen).tolist(),
        }
        for (policy, budget), seen in zip(
            [("full", length), *cases], np.array(by_text).T, strict=True
        )
    ]
    setting = {"model": name, "length": length, "scored": texts * (length - unscored)}
    if as_json:
        click.echo(json.dumps({**describe(), **setting, "rows": rows}, indent=2))
        return
    click.echo(", ".join(f"{key} {value}" for key, value in setting.items()))
    for row in rows:
        each = ", ".join(f"{value:.2f}" for value in row["by_text"])
        click.echo(
            "{policy:7}{budget:6}  perplexity {perplexity:8.2f}".format(**row) + f"  ({each})"
        )


if __name__ == "__main__":
    main()

"""Trains extractors with `kvcore train-extractor`, and compares the ways to reuse documents.

What is trained stays in the work folder, so the same command resumes.
"""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
import torch

from bench.extractor import cities, lookup, methods
from kvcore.cli import main as kvcore
from kvcore.cli.model_commands import quiet_transformers
from kvcore.cli.prompts import Prompt
from kvcore.cli.tokenizing import tokenize
from kvcore.engine.torch import loading
from kvcore.engine.torch.extractor import Example, Extractor, Recipe

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHORT = Recipe(1500, 8, 2e-3)
TASKS: dict[str, tuple[Any, dict[int, Recipe], int]] = {
    "lookup": (lookup, {4: Recipe(8000, 8, 6e-3, optimizer="muon"), 8: _SHORT, 16: _SHORT}, 2000),
    "cities": (cities, {4: Recipe(300, 4, 1e-3)}, 100),
}
"""Each with its recipe at each ratio, and its number of questions."""
BOUNDARY, TARGET = 4, 0.9


def train(model: str, rows: list[dict[str, Any]], ratio: int, recipe: Recipe, work: Path) -> Path:
    output, examples = work / f"{ratio}x-{recipe.steps}.safetensors", work / "examples.jsonl"
    if not output.exists():
        used = rows[: recipe.steps * recipe.batch_size]
        examples.write_text("".join(f"{json.dumps(row)}\n" for row in used))
        options = {"model": model, "examples": examples, "output": output, "ratio": ratio}
        flags = [f"--{k.replace('_', '-')}={v}" for k, v in (options | asdict(recipe)).items()]
        if status := kvcore(["train-extractor", *flags], standalone_mode=False):
            raise SystemExit(status)
    return output


def questions(
    task: Any, count: int, trained_on: list[dict[str, Any]], tokenizer: Any
) -> list[Example]:
    seen = {document for row in trained_on for document in row["documents"]}
    rng, examples = random.Random("test"), []
    while len(examples) < count:
        row = task.row(rng, dense=False)
        if seen.isdisjoint(row["documents"]):
            prompt = Prompt("", 0, row["prompt"], {}, row.get("prefix", ""), row["documents"])
            (answer,) = tokenizer(row["answer"], add_special_tokens=False).input_ids
            examples.append(Example(*tokenize(prompt, tokenizer), [answer]))
    return examples


def contenders(model: Any, files: list[Path]) -> Iterator[tuple[str, methods.Method]]:
    extractors = [Extractor.load(path, model) for path in files]
    alone = extractors[0].decoder.alone
    yield "full recompute", methods.Method(alone, methods.EVERY_TOKEN)
    yield "naive reuse", methods.Method(alone)
    yield f"boundary recompute, {BOUNDARY} tokens", methods.Method(alone, BOUNDARY)
    for trained in extractors:
        name, untrained = f"{trained.ratio}x", Extractor(model, trained.ratio)
        yield f"{name} mean pooling", methods.Method(methods.pooling(trained), in_engine=False)
        yield f"{name} extractor, untrained", methods.Method(untrained.compress, in_engine=False)
        yield f"{name} extractor", methods.Method(trained.compress, extractor=trained)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--task", "name", type=click.Choice(list(TASKS)), default="lookup")
@click.option("--work", type=click.Path(file_okay=False, path_type=Path), default="build/extractor")
@click.option("--base-steps", type=click.IntRange(1), default=900, help="Of the lookup model.")
@click.option("--steps", type=click.IntRange(1), help="Of each extractor.  [default: by task]")
@click.option("--questions", "count", type=click.IntRange(1), help="[default: by task]")
@click.option("--threads", type=click.IntRange(1), default=1)
def main(
    name: str, work: Path, base_steps: int, steps: int | None, count: int | None, threads: int
) -> None:
    torch.set_num_threads(threads)
    quiet_transformers()
    task, plan, default_count = TASKS[name]
    recipes = {ratio: replace(each, steps=steps or each.steps) for ratio, each in plan.items()}
    count = count or default_count
    work /= f"lookup-{base_steps}" if task is lookup else name
    work.mkdir(parents=True, exist_ok=True)
    source = str(work / "base") if task is lookup else SMOLLM
    if task is lookup and not Path(source).exists():
        lookup.train_base(work / "base.part", base_steps)
        (work / "base.part").rename(source)

    rng = random.Random("train")
    rows = [task.row(rng, dense=True) for _ in range(recipes[4].steps * recipes[4].batch_size)]
    files = [train(source, rows, ratio, each, work) for ratio, each in recipes.items()]
    model = loading.load_model(source)
    examples = questions(task, count, rows, loading.load_tokenizer(source))

    checked, accuracy = examples[: -(-count // 10)], {}
    click.echo(f"{count:,} questions on unseen documents; chance is {1 / len(task.VALUES):.3f}")
    click.echo(f"{'method':32}{'accuracy':>9}{'loss':>8}  the Engine answers the same")
    for title, method in contenders(model, files):
        tokens, loss = method.answer(model, examples)
        accuracy[title] = _same(tokens, [example.answer[0] for example in examples]) / count
        line = f"{title:32}{accuracy[title]:9.3f}{loss:8.3f}"
        if method.in_engine:
            line += f"  {_same(tokens, method.generate(model, checked))} of {len(checked)}"
        click.echo(line)
    if accuracy["full recompute"]:
        share = accuracy["4x extractor"] / accuracy["full recompute"]
        verdict = "meets" if share >= TARGET else "misses"
        click.echo(f"4x extractor: {share:.1%} of full recompute ({verdict} {TARGET:.0%})")


def _same(ours: list[int], theirs: list[int]) -> int:
    return sum(a == b for a, b in zip(ours, theirs, strict=False))


if __name__ == "__main__":
    main()

"""Trains an extractor a step at a time. A run that is resumed equals an unbroken one."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from kvcore.engine.torch.extractor import tensor_file
from kvcore.engine.torch.extractor.examples import Example, answer_logits
from kvcore.engine.torch.extractor.extractor import Extractor
from kvcore.errors import ArgumentError, StateError

_WARM_UP, _COOL_DOWN = 0.05, 0.5
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True, slots=True)
class Recipe:
    steps: int = 1000
    batch_size: int = 8
    learning_rate: float = 3e-4
    """At its peak. It rises over the first 5% of the steps and falls over the last half."""
    seed: int = 0
    """For the order of the examples, which is all that is random."""
    optimizer: str = "adam"
    """With "muon", Adam is left only the token and the biases."""

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("batch_size", 1), ("seed", 0)):
            if (value := getattr(self, name)) < least:
                raise ArgumentError(f"{name} is {value}; use at least {least}")
        if self.optimizer not in ("adam", "muon"):
            raise ArgumentError(f"the optimizer is {self.optimizer!r}; use adam or muon")
        if not 0 < self.learning_rate <= 1:
            raise ArgumentError(
                f"the learning rate is {self.learning_rate}; use more than 0 and at most 1"
            )


class Training:
    """Changes the extractor in place.

    Attributes:
        done: The steps taken so far.
    """

    def __init__(self, extractor: Extractor, examples: Sequence[Example], recipe: Recipe) -> None:
        if not examples:
            raise ArgumentError("there are no examples; give at least one")
        data = hashlib.sha256()
        for example in examples:
            example.check(extractor.decoder.spec)
            parts = (example.prefix, *example.documents, (), *chain(*example.turns), ())
            data.update(np.array([n for part in parts for n in (len(part), *part)], "<i4").data)
        self.extractor, self.recipe, self.done = extractor, recipe, 0
        self._examples, self._weights = examples, extractor.weights
        self._settings = {
            "ratio": str(extractor.ratio),
            "number of steps": str(recipe.steps),
            "batch size": str(recipe.batch_size),
            "learning rate": str(recipe.learning_rate),
            "seed": str(recipe.seed),
            "optimizer": recipe.optimizer,
            "dtype": str(extractor.decoder.dtype).removeprefix("torch."),
        }
        # Not the RoPE frequencies in the first row, whose last bit may depend on the machine.
        model = tensor_file.digest({"base": extractor.fingerprint()[1:]}, {})
        self._sources = {"model": model, "set of examples": data.hexdigest()}
        self._momenta, others = {}, []
        for name, weight in self._weights.items():
            if weight.requires_grad_().ndim == 2 and recipe.optimizer == "muon":
                self._momenta[name] = torch.zeros_like(weight)
            else:
                others.append(weight)
        self._adam = torch.optim.Adam(others, betas=(0.9, 0.98), fused=True)
        self._optimizers: list[torch.optim.Optimizer] = [self._adam]
        if matrices := {self._weights[name]: each for name, each in self._momenta.items()}:
            muon = torch.optim.Muon(list(matrices), weight_decay=0, adjust_lr_fn="match_rms_adamw")
            muon.state.update({w: {"momentum_buffer": each} for w, each in matrices.items()})
            self._optimizers.append(muon)
        for weight in others:
            moments = {name: torch.zeros_like(weight) for name in _MOMENTS}
            self._adam.state[weight] = {"step": weight.new_zeros(()), **moments}

    @torch.enable_grad()
    def step(self) -> float:
        """Returns the batch's mean loss on an answer token, before the update."""
        recipe, extractor = self.recipe, self.extractor
        if self.done >= recipe.steps:
            raise StateError(f"all {recipe.steps} steps are taken; start another Training")
        logits, targets = answer_logits(extractor.decoder, self._batch(), extractor.compress)
        loss = torch.nn.functional.cross_entropy(logits, targets)
        for weight in self._weights.values():
            weight.grad = None
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0)
        if not math.isfinite(loss.item() + norm.item()):
            raise StateError(
                f"the loss or its gradient is not finite at step {self.done + 1}; start again "
                "with a lower learning rate, or in float32"
            )
        rise = (self.done + 1) / (_WARM_UP * recipe.steps)
        fall = (recipe.steps - self.done) / (_COOL_DOWN * recipe.steps)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * min(rise, 1, fall)
            optimizer.step()
        extractor.changed()
        self.done += 1
        return loss.item()

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = {**self._settings, **self._sources, "done": str(self.done)}
        tensor_file.write(path, "checkpoint", self._state(), **fields)

    @torch.no_grad()
    def resume(self, path: str | os.PathLike[str]) -> None:
        """Refuses the checkpoint of any other run."""
        tensors, fields = tensor_file.read(path, "checkpoint", "delete it to start again")
        for name, ours in (self._settings | self._sources).items():
            if (theirs := fields.get(name)) != ours:
                values = f" ({theirs}, not {ours})" * (name in self._settings)
                raise ArgumentError(
                    f"the checkpoint {os.fspath(path)!r} is of a run with another {name}{values}; "
                    "repeat that run's command to resume it, or delete the file to start again"
                )
        for name, tensor in self._state().items():
            tensor.copy_(tensors[name])
        self.extractor.changed()
        self.done = int(fields["done"])

    def _state(self) -> dict[str, Tensor]:
        state = self._weights | {f"{name}.momentum": m for name, m in self._momenta.items()}
        for name, weight in self._weights.items():
            parts = self._adam.state.get(weight, {})
            state |= {f"{name}.{part}": value for part, value in parts.items()}
        return state

    def _batch(self) -> list[Example]:
        """Each pass over the examples has its own order, which follows from the seed."""
        count, size = len(self._examples), self.recipe.batch_size
        first, skip = divmod(self.done * size, count)
        epochs = range(first, first + (skip + size - 1) // count + 1)
        orders = [np.random.default_rng([self.recipe.seed, e]).permutation(count) for e in epochs]
        return [self._examples[i] for i in np.concatenate(orders)[skip : skip + size]]

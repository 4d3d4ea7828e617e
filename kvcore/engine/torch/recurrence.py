"""Recurrent layers on a flattened batch, with their states in the pool.

The arithmetic stays that of transformers' own mixers. A row is cut wherever the tables ask for a
state, and each mixer is called on the pieces, with a cache that holds only their states.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcore.engine.torch.attention import to_device
from kvcore.engine.torch.models import ModelError
from kvcore.results import Tables


@dataclass(slots=True)
class _Pieces:
    """Equally long parts of different rows, which take one call."""

    rows: Tensor
    slots: Tensor
    """[rows, count]: where they are in the flattened batch."""
    targets: Tensor
    """The blocks for the states after them."""


class _StateCache:
    """What a mixer asks of transformers' `Cache`. A state of zeros stands for no past."""

    def __init__(self, parts: dict[str, Tensor]) -> None:
        self.parts = parts

    def get_conv_state(self, *_: Any, **__: Any) -> Tensor:
        return self.parts["conv"]

    def update_conv_state(self, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        past = self.parts["conv"]
        joined = torch.cat([past, inputs], dim=-1)
        past.copy_(joined[..., -past.shape[-1] :])
        return joined

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor:
        return self.parts["recurrent"]

    def update_recurrent_state(self, state: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.parts["recurrent"].copy_(state)

    def is_recording_past(self, *_: Any) -> bool:
        return False

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def increase_count(self, *_: Any) -> None:
        """The manager counts the tokens."""


class Recurrence:
    """Takes over the mixers of `model`. Call `prepare` before each pass.

    `served` lists the layers that have run since then.
    """

    def __init__(self, model: Any, layers: Sequence[int], states: Mapping[str, Tensor]) -> None:
        mixers = [
            module
            for module in model.modules()
            if hasattr(module, "layer_idx")
            and any(isinstance(child, torch.nn.Conv1d) for child in module.children())
        ]
        if [mixer.layer_idx for mixer in mixers] != list(layers):
            raise ModelError(
                f"its config makes the layers {list(layers)} recurrent, but its modules do not; "
                "use another model"
            )
        self._device = model.device
        self.served: list[int] = []
        for place, mixer in enumerate(mixers):
            self._take_over(mixer, {name: part[:, place] for name, part in states.items()}, model)

    def prepare(self, tables: Tables) -> None:
        starts, targets = np.asarray(tables.query_start_loc), np.asarray(tables.slot_mapping)
        counts, self.served = np.diff(starts), []
        rows = np.flatnonzero(counts)
        resumed = np.flatnonzero(np.asarray(tables.seq_lens)[rows] > counts[rows])
        self._rows, self._resumed = len(rows), to_device(resumed, self._device)
        self._sources = to_device(np.asarray(tables.block_table)[rows[resumed], 0], self._device)

        alike: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for place, row in enumerate(rows):
            start = int(starts[row])
            ends = start + 1 + np.flatnonzero(targets[start : starts[row + 1]] >= 0)
            for turn, end in enumerate(ends.tolist()):
                alike[turn, end - start].append((place, start))
                start = end
        self._pieces = []
        for (_, count), pieces in sorted(alike.items()):
            places, firsts = np.array(pieces).T
            indices = places, firsts[:, None] + np.arange(count), targets[firsts + count - 1]
            self._pieces.append(_Pieces(*(to_device(each, self._device) for each in indices)))

    def _take_over(self, mixer: Any, pool: dict[str, Tensor], model: Any) -> None:
        own = mixer.forward
        keyword = "cache" if "cache" in inspect.signature(own).parameters else "cache_params"

        def mix(hidden: Tensor, parts: dict[str, Tensor]) -> Tensor:
            output: Tensor = own(hidden, **{keyword: _StateCache(parts)})
            return output

        def forward(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
            self.served.append(mixer.layer_idx)
            # All are read first: one row may overwrite the state that its fork starts from.
            states = _zeros(pool, self._rows)
            for name, part in states.items():
                part[self._resumed] = pool[name][self._sources]
            output = torch.empty_like(hidden_states)
            for pieces in self._pieces:
                parts = {name: part[pieces.rows] for name, part in states.items()}
                output[0, pieces.slots] = mix(hidden_states[0, pieces.slots], parts)
                for name, part in parts.items():
                    states[name][pieces.rows] = pool[name][pieces.targets] = part
            return output

        _check_mixer(own, mix, _zeros(pool, 1), model)
        mixer.forward = forward


def _zeros(pool: Mapping[str, Tensor], rows: int) -> dict[str, Tensor]:
    return {name: part.new_zeros((rows, *part.shape[1:])) for name, part in pool.items()}


@torch.inference_mode()
def _check_mixer(own: Any, mix: Any, parts: dict[str, Tensor], model: Any) -> None:
    """The cache's interface changes between releases, and a mixer may pass over one silently."""
    width = model.get_input_embeddings().embedding_dim
    hidden = torch.randn(1, 5, width, generator=torch.Generator().manual_seed(0), device="cpu")
    hidden = hidden.to(model.device, model.dtype)
    try:
        whole = own(hidden).float()
        pieces = torch.cat(
            [mix(piece, parts) for piece in torch.split(hidden, [2, 1, 2], 1)], 1
        ).float()
        if (pieces - whole).norm() > whole.norm() * torch.finfo(model.dtype).eps ** 0.5:
            raise ValueError("its outputs differ")
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"a recurrent layer does not go on from a state in the pool ({error}); use "
            "transformers 5.27"
        ) from error

"""Answers over concatenated documents, laid out as the engine lays them out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvcore.engine.torch.extractor.decoder import KV, Decoder
from kvcore.engine.torch.models import ModelSpec
from kvcore.errors import ArgumentError

Compress = Callable[[Sequence[Sequence[int]]], tuple[KV, Tensor]]
"""Like `Extractor.compress`."""

_NOWHERE = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Example:
    """Token ids, in the order in which they stand."""

    prefix: Sequence[int]
    documents: Sequence[Sequence[int]]
    prompt: Sequence[int]
    answer: Sequence[int]
    follow_ups: Sequence[tuple[Sequence[int], Sequence[int]]] = ()
    """More prompts, each with its answer."""

    @property
    def turns(self) -> list[tuple[Sequence[int], Sequence[int]]]:
        return [(self.prompt, self.answer), *self.follow_ups]

    def check(self, spec: ModelSpec) -> None:
        if not self.documents:
            raise ArgumentError("there are no documents to learn from; give at least one")
        parts = {f"document {i}": each for i, each in enumerate(self.documents, 1)}
        for number, (prompt, answer) in enumerate(self.turns):
            whose = f" of follow-up {number}" * bool(number)
            parts |= {f"the prompt{whose}": prompt, f"the answer{whose}": answer}
        for name, tokens in parts.items():
            if not len(tokens):
                raise ArgumentError(f"{name} has no tokens; give it some text")
        tokens = [token for part in (self.prefix, *parts.values()) for token in part]
        if min(tokens) < 0 or max(tokens) >= spec.vocab_size:
            raise ArgumentError(
                f"a token is not an id from 0 to {spec.vocab_size - 1}; use the model's tokenizer"
            )
        if len(tokens) - 1 > spec.max_positions:
            raise ArgumentError(
                f"its {len(tokens)} tokens exceed the model's {spec.max_positions} positions; use "
                "fewer or shorter documents"
            )


def answer_logits(
    decoder: Decoder, examples: Sequence[Example], compress: Compress, boundary: int = 0
) -> tuple[Tensor, Tensor]:
    """The logits for all tokens of all answers, in order, and those tokens.

    A document's first `boundary` tokens are computed in place, and its slots there are dropped.
    """
    # Rows that ask about the same document share its compression.
    distinct = dict.fromkeys(tuple(each) for example in examples for each in example.documents)
    numbers = {document: number for number, document in enumerate(distinct)}
    kv, local = compress(list(distinct))
    offsets, width = local.tolist(), local.shape[1]

    tokens, places, targets, slots, slot_places = [], [], [], [], []
    for example in examples:
        fresh, cursor = dict(enumerate(example.prefix)), len(example.prefix)
        kept = {}
        for document in example.documents:
            number = numbers[tuple(document)]
            fresh |= enumerate(document[:boundary], cursor)
            for slot, offset in enumerate(offsets[number], number * width):
                if boundary <= offset < len(document):
                    kept[cursor + offset] = slot
            cursor += len(document)
        talk: list[int] = []
        scored: list[int] = []
        for prompt, answer in example.turns:
            talk += [*prompt, *answer]
            scored += [*[-1] * len(prompt), *answer]
        targets.append([-1] * len(fresh) + scored[1:])
        fresh |= enumerate(talk[:-1], cursor)
        tokens.append(list(fresh.values()))
        places.append(list(fresh))
        slots.append(list(kept.values()))
        slot_places.append(list(kept))

    index, wanted = decoder.pad(slots), decoder.pad(targets, -1)
    past = [(_gather(keys, index), _gather(values, index)) for keys, values in kv]
    order = decoder.pad(places, _NOWHERE)
    mask = torch.cat([decoder.pad(slot_places, _NOWHERE), order], 1)[:, None] <= order[:, :, None]
    embedded, positions = decoder.embed(decoder.pad(tokens)), decoder.pad(places)
    hidden, _ = decoder.run(embedded, positions, (past, decoder.pad(slot_places)), mask)
    return decoder.head(hidden[wanted >= 0]).float(), wanted[wanted >= 0]


def _gather(heads: Tensor, index: Tensor) -> Tensor:
    picked = heads.flatten(0, 1).index_select(0, index.flatten())
    return picked.view(*index.shape, *heads.shape[2:])

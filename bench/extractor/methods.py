"""The ways to reuse documents, and what each answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvcore.engine.torch import Composition, Decoding, Engine, Runner
from kvcore.engine.torch.extractor import Example, Extractor
from kvcore.engine.torch.extractor.decoder import KV, Decoder
from kvcore.engine.torch.extractor.examples import Compress, answer_logits

EVERY_TOKEN = 2**31 - 1
_BATCH = 16


@dataclass(frozen=True, slots=True)
class Method:
    compress: Compress
    boundary: int = 0
    extractor: Extractor | None = None
    in_engine: bool = True

    @torch.no_grad()
    def answer(self, model: Any, examples: Sequence[Example]) -> tuple[list[int], float]:
        """The greedy token for each answer, which has one, and the mean loss on the right one."""
        decoder, tokens, loss = Decoder(model), [], 0.0
        for start in range(0, len(examples), _BATCH):
            batch = examples[start : start + _BATCH]
            logits, targets = answer_logits(decoder, batch, self.compress, self.boundary)
            tokens += logits.argmax(1).tolist()
            loss += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
        return tokens, loss / len(examples)

    def generate(self, model: Any, examples: Sequence[Example]) -> list[int]:
        """The same tokens, from segments in the `Engine`'s pool."""
        prompts = [
            Composition(prefix=each.prefix, documents=each.documents, prompt=each.prompt)
            for each in examples
        ]
        recompute = "all" if self.boundary == EVERY_TOKEN else self.boundary
        with Engine(Runner(model, 256, extractor=self.extractor)) as engine:
            requests = engine.generate(prompts, Decoding(max_tokens=1, recompute=recompute))
        return [request.answers[0][0] for request in requests]


def pooling(like: Extractor) -> Compress:
    """Means of `like.ratio` keys, before RoPE, and values, at the positions of its slots."""
    return partial(_pool, like)


def _pool(like: Extractor, documents: Sequence[Sequence[int]]) -> tuple[KV, Tensor]:
    kv, tokens = like.decoder.alone(documents)
    positions = like.decoder.pad([like.positions(len(each)).tolist() for each in documents], -1)
    token, last = tokens[:, None], positions[:, :, None]
    member = ((token // like.ratio == last // like.ratio) & (token <= last)).float()
    share = member / member.sum(2, keepdim=True).clamp(min=1)
    mean = partial(torch.einsum, "rst,rthd->rshd", share)
    return [(mean(keys), mean(values)) for keys, values in kv], positions

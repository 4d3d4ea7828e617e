"""Composition in plain transformers, without a pool or a rotation of cached keys."""

import numpy as np
import torch
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvcore.engine.hf.models import cache_argument
from kvcore.engine.torch import Decoding, Engine


@torch.inference_mode()
def run(model, tokens, start, cache):
    positions = start + torch.arange(len(tokens))[None]
    given = {cache_argument(model): cache}
    return model(torch.tensor([tokens]), position_ids=positions, **given).logits[0]


def alone(model, tokens, start):
    """Each layer's keys and values for a document that stands at `start` with nothing before it."""
    run(model, tokens, start, cache := DynamicCache())
    return [(layer.keys, layer.values) for layer in cache.layers], torch.arange(len(tokens))


@torch.no_grad()
def compressed(model, extractor, tokens, start):
    kv, positions = extractor.compress([tokens])
    angles = model.base_model.rotary_emb(kv[0][0], start + positions)
    kv = [(keys.transpose(1, 2), values.transpose(1, 2)) for keys, values in kv]
    return [(apply_rotary_pos_emb(k, k, *angles)[1], v) for k, v in kv], positions[0]


def dense_logits(model, parts, after=(), recompute=0, extractor=None):
    """At the prompt's last token, and at each of those after it."""
    cache, start = DynamicCache(), len(parts.prefix)
    if start:
        run(model, parts.prefix, 0, cache)
    for tokens in parts.documents:
        if recompute:
            run(model, tokens[:recompute], start, cache)
        if extractor is None:
            kv, positions = alone(model, tokens, start)
        else:
            kv, positions = compressed(model, extractor, tokens, start)
        for layer, (keys, values) in enumerate(kv):
            kept = positions >= recompute
            cache.update(keys[:, :, kept], values[:, :, kept], layer)
        start += len(tokens)
    return run(model, [*parts.prompt, *after], start, cache)[len(parts.prompt) - 1 :]


class Recorded(Engine):
    def __init__(self, runner, **options):
        super().__init__(runner, **options)
        self.logits = []

    def submit(self, prompt, decoding):
        request = super().submit(prompt, decoding)
        choose = request.choose

        def record(job, logits, drafts):
            self.logits.append((prompt, decoding.recompute, [*job.output, *drafts], logits))
            self.manager.check()
            return choose(job, logits, drafts)

        request.choose = record
        return request

    def check_logits(self, model, tolerance, extractor=None):
        assert self.logits
        passes = {}
        for parts, recompute, after, logits in sorted(self.logits, key=lambda seen: -len(seen[2])):
            if (parts, recompute, *after) not in passes:
                dense = dense_logits(model, parts, after, recompute, extractor)
                for end in range(len(after) + 1):
                    passes[(parts, recompute, *after[:end])] = dense[: end + 1]
            expected = passes[(parts, recompute, *after)][-len(logits) :]
            torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
        assert self.manager.stats().sequences == 0


def check_moved_kv(engine, model, parts, tolerance):
    """Each document's slots hold what the model computes for it alone, where it now stands."""
    request = engine.submit(parts, Decoding(max_tokens=2, stop=()))
    while not request.jobs[0].output:
        assert engine.step()
    seq, start = request.jobs[0].seq, len(parts.prefix)
    held = engine.runner.pool[:, :, seq.block_table.astype(np.int64)].flatten(2, 3)
    for tokens in parts.documents:
        kv, _ = alone(model, tokens, start)
        expected = torch.stack([torch.cat(layer) for layer in kv]).transpose(2, 3)
        moved, start = held[:, :, start : start + len(tokens)], start + len(tokens)
        torch.testing.assert_close(moved, expected, atol=tolerance, rtol=0)
    engine.cancel(request)
    return request

"""A prompt as a job for one model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import kvcore
from kvcore.engine.job import Job
from kvcore.engine.torch.models import ModelSpec
from kvcore.engine.torch.request import Composition, Decoding

if TYPE_CHECKING:
    from kvcore.engine.torch.extractor import Extractor


def make_job(
    spec: ModelSpec,
    prompt: ArrayLike | Composition,
    decoding: Decoding,
    extractor: Extractor | None = None,
) -> Job:
    """Raises if the model could not answer it. The job has no stop tokens yet."""
    parts = prompt if isinstance(prompt, Composition) else Composition(documents=(), prompt=prompt)
    given: object = parts.documents
    if not isinstance(given, Iterable):
        raise kvcore.ArgumentTypeError(f"documents is {given!r} but must be a list of token lists")
    prefix = _tokens(spec, parts.prefix, "the prefix", least=0)
    documents = [_tokens(spec, each, f"document {i}") for i, each in enumerate(given, 1)]
    tokens = _tokens(spec, parts.prompt, "the prompt")
    job = Job(tokens, decoding.max_tokens, exact=decoding.exact, context=decoding.context)
    if documents and decoding.recompute != "all":
        spec.check_documents()
        job.prefix, job.recompute = prefix, decoding.recompute
        job.documents = [_segment(each, extractor) for each in documents]
        job.validate()
    elif documents or len(prefix):
        job.prompt = np.concatenate([prefix, *documents, tokens])
    spec.check_context(decoding.context)
    spec.check_length(job.prompt_tokens, decoding.max_tokens, decoding.context)
    return job


def _tokens(spec: ModelSpec, given: ArrayLike, name: str, least: int = 1) -> NDArray[Any]:
    tokens = np.array(given)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise kvcore.ArgumentTypeError(f"{name} must be a flat list of token ids; tokenize it")
    if tokens.size < least:
        raise kvcore.ArgumentError(f"{name} has no tokens")
    if tokens.size and tokens.max() >= spec.vocab_size:
        raise kvcore.ArgumentError(
            f"token {tokens.max()} is beyond the model's {spec.vocab_size}; use its tokenizer"
        )
    return tokens.astype(np.int64, copy=False)


def _segment(tokens: NDArray[Any], extractor: Extractor | None) -> kvcore.Segment:
    if extractor is None:
        return kvcore.Segment(tokens)
    positions = extractor.positions(len(tokens))
    return kvcore.Segment(tokens, positions=positions, extractor=extractor.identity)

"""A prompt on its way through the engine, and how its tokens are chosen."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal

from numpy.typing import ArrayLike
from torch import Tensor

from kvcore.engine.job import Job, check_context, check_stop, check_whole
from kvcore.engine.scheduler import Scheduler
from kvcore.errors import ArgumentError
from kvcore.policy.context import ContextPolicy


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Composition:
    """A prompt in parts, each a list of token ids. A document's KV is cached on its own, and reused
    wherever the document stands, so the answer is approximate."""

    prefix: ArrayLike = ()
    documents: Sequence[ArrayLike]
    prompt: ArrayLike


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoding:
    max_tokens: int = 64
    n: int = 1
    """Answers to each prompt: that many samples, or the best of the beams."""
    temperature: float = 0.0
    """0 is greedy."""
    seed: int = 0
    beams: int = 1
    draft_tokens: int = 0
    """The most that prompt lookup guesses in a step."""
    stop: Collection[int] | None = None
    """Tokens that end an answer; by default, the model's end tokens."""
    exact: bool = False
    """Use no KV that has been through a lossy codec, or was computed from any that has."""
    context: ContextPolicy | None = None
    """Keeps the KV within a budget of tokens. Beyond it, the answer is approximate."""
    recompute: int | Literal["all"] = 0
    """The first tokens of each document that are computed in place. With "all", the parts of a
    `Composition` are joined into an ordinary prompt."""

    def __post_init__(self) -> None:
        for name in ("max_tokens", "n", "beams"):
            check_whole(name, getattr(self, name), least=1)
        for name in ("seed", "draft_tokens"):
            check_whole(name, getattr(self, name), least=0)
        if self.recompute != "all":
            check_whole("recompute", self.recompute, least=0)
        check_stop(() if self.stop is None else self.stop)
        heat: object = self.temperature
        if not isinstance(heat, Real) or not 0 <= float(heat) < math.inf:
            raise ArgumentError(f"temperature is {heat!r} but must be finite and at least 0")
        if self.beams > 1 and (self.temperature or self.draft_tokens):
            raise ArgumentError("beam search takes no temperature and no draft tokens; drop one")
        if 1 < self.beams < self.n:
            raise ArgumentError(f"{self.beams} beams cannot give {self.n} answers; use more beams")
        check_context(self.context)
        if self.context is not None and max(self.n, self.beams) > 1:
            raise ArgumentError(
                "a context policy changes KV in place, but beams and several answers share theirs; "
                "ask for one answer without beams, or drop the policy"
            )
        if self.context is not None and self.draft_tokens:
            raise ArgumentError(
                "a context policy would count rejected drafts in its budget and its scores; drop "
                "the draft tokens or the policy"
            )


class Request(ABC):
    """What `Engine.submit` returns.

    Attributes:
        answers: Once it is `done`, the tokens of each answer, an end token among them.
        scores: For beam search, each answer's mean log-probability, best first.
        lossy: Whether any of its tokens was chosen with lossy KV.
        jobs: Its answers or beams, as the scheduler sees them.
    """

    def __init__(self, scheduler: Scheduler, job: Job, decoding: Decoding) -> None:
        self._scheduler, self._first, self.decoding = scheduler, job, decoding
        self.jobs = [job]
        self.answers: list[list[int]] = []
        self.scores: list[float] = []
        self.drafted_tokens = self.accepted_tokens = 0
        self.lossy = False

    @property
    def prompt_tokens(self) -> int:
        return self._first.prompt_tokens

    @property
    def hit_tokens(self) -> int:
        return self._first.hit_tokens

    @property
    def hit_tokens_by_tier(self) -> dict[str, int]:
        return dict(self._first.hit_tokens_by_tier)

    @property
    def pruned_tokens(self) -> int:
        return self._first.pruned_tokens

    @property
    def approximate(self) -> bool:
        """Has its context policy evicted any token, or is any document's KV copied?"""
        return self.pruned_tokens > 0 or bool(self._first.copied)

    @property
    def rebuilt(self) -> bool:
        """Was it preempted after that? Its answer then depends on the schedule too."""
        return self._first.rebuilt

    @property
    def done(self) -> bool:
        return all(job.done for job in self.jobs)

    @abstractmethod
    def choose(self, job: Job, logits: Tensor, drafts: list[int]) -> list[int]:
        """A job's new tokens, from the logits at its last known token and at each draft.

        With no token the job is paused, and `settle` must go on with it.
        """

    @abstractmethod
    def settle(self) -> None:
        """Called once the step in which it chose is committed, when its jobs can be forked."""

"""Follows a model that may change while an engine holds it."""

from __future__ import annotations

import hashlib
import re
import uuid
from collections.abc import Sequence
from dataclasses import replace

from kvcore.engine.fingerprint import Fingerprint, checksum
from kvcore.engine.torch.identity import model_identity, names_model
from kvcore.engine.torch.runner import Runner
from kvcore.storage import DiskTier, SharedTier, TierSpec


class ModelWatch:
    """It keeps the runner up to date, and derives identities for the changed model from those that
    the user has given.

    Attributes:
        seen: The model as it was at the last `look`.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._extractor = runner, b""
        self.seen: Fingerprint | None = None
        self._given: dict[str, tuple[str, Fingerprint]] = {}  # by each identity that is in use
        self._digest = ""  # `model_identity` of what it has seen, once that is needed
        self._secret = uuid.uuid4().hex

    def look(self) -> Fingerprint:
        runner = self._runner
        if (now := Fingerprint.of(runner.model)) != self.seen:
            self.seen, self._digest = None, ""  # until the runner has followed
            runner.refresh()
            self.seen = now
        extractor = runner.extractor
        if extractor and (weights := checksum(extractor.weights.values())) != self._extractor:
            extractor.changed()
            self._extractor = weights
        return now

    def rename(self, identity: str) -> str:
        """The identity for the model as it was last seen, in place of this one.

        One that is new here is the user's, and names that very model, unless it has a
        `model_identity` in it that is out of date.
        """
        assert self.seen is not None
        given, then = self._given.setdefault(identity, (identity, self.seen))
        pattern = re.escape(self._runner.model.config.model_type) + ":[0-9a-f]{64}"
        if found := re.search(pattern, given):
            name = (
                given if names_model(found[0], self.seen) else given.replace(found[0], self._name())
            )
        else:
            name = given if then == self.seen else f"{given}+{self._name()}"
        # No other process can tell whether it has the same attributes and hooks.
        if (private := (self.seen.other, self.seen.hooks)) != (then.other, then.hooks):
            name += "+" + hashlib.sha256(f"{self._secret}{private}".encode()).hexdigest()[:16]
        self._given[name] = given, then
        return name

    def rename_tiers(self, tiers: Sequence[TierSpec]) -> Sequence[TierSpec]:
        """The same for tiers that are yet to be opened. `Storage` refuses bad ones."""
        if not isinstance(tiers, list | tuple):
            return tiers
        return [
            replace(tier, identity=name)
            if isinstance(tier, DiskTier | SharedTier)
            and isinstance(tier.identity, str)
            and (name := self.rename(tier.identity)) != tier.identity
            else tier
            for tier in tiers
        ]

    def _name(self) -> str:
        self._digest = self._digest or model_identity(self._runner.model)
        return self._digest

"""The least engine with real bytes, as either side of a hand-off."""

import numpy as np
from kv_rig import Rig

from kvcore.cluster import Exporter, Importer

LEASE = 600


class Side(Rig):
    def __init__(self, tiers=(), **options):
        super().__init__(tiers, **options)
        self.now, given = 0.0, (self.manager, "model", self.storage.device.shape)
        self.exporter = Exporter(*given, lease=LEASE, clock=lambda: self.now)
        self.importer = Importer(*given, advance=self.mover.advance, clock=lambda: self.now)

    def offer(self, tokens, **scope):
        seq = self.admit(tokens, **scope)
        self.compute(seq, **scope)
        offer = self.exporter.export(seq)
        self.manager.release(seq)
        return offer

    def finish(self, seq, **scope):
        """Computes the rest, checks every number, and returns the tokens that it came with."""
        came = seq.computed
        self.compute(seq, **scope)
        assert np.array_equal(self.read(seq), self.truth(seq.tokens, scope))
        self.manager.release(seq)
        return came


def planes(kv):
    return np.asarray(kv).reshape(kv.shape[0] * 2, -1).view(np.uint8)


def pull(source, side, incoming):
    """A transport of the engine's own, which reads the exporter's memory by the plan's ranges."""
    with incoming.writing() as allowed:
        for origin, target, length in incoming.plan.ranges(source[0, 0, 0].nbytes) * allowed:
            for theirs, ours in zip(planes(source), planes(side.kv), strict=True):
                ours[target : target + length] = theirs[origin : origin + length]

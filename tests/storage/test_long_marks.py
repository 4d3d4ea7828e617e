"""A compressed segment's first record carries its whole document."""

import pytest
from kv_rig import Rig, ids

import kvcore
from kvcore.storage import DiskTier, SharedMemoryTier, ValkeyTier


def segment(length, start=0):
    return kvcore.Segment(ids(length, start), positions=range(15, length, 16), extractor="16x")


class SegmentRig(Rig):
    def truth(self, tokens, scope):
        if isinstance(tokens, kvcore.Segment):
            tokens = self.manager.prefix(tokens)[0]
        return super().truth(tokens, scope)

    def compute(self, seq):
        step = self.manager.step()
        while step.add(seq, seq.pending):
            assert self.mover.wait()
        self.mover.advance()
        for i, values in list(enumerate(self.truth(seq.tokens, {})))[seq.computed :]:
            self.kv[:, :, seq.block_table[i // self.size], i % self.size] = values
        step.commit()


def pages(path):
    return sum(-(-file.stat().st_size // 4096) for file in path.glob("*/*"))


@pytest.mark.parametrize("kind", ["disk", "pool", "valkey"])
def test_it_outlasts_its_engine(kind, tmp_path, request):
    options = {"identity": "model", "blocks": 80}
    if kind == "disk":
        tier = DiskTier(tmp_path, **options)
    elif kind == "pool":
        tier = SharedMemoryTier(tmp_path / "pool", timeout=60, **options)
    else:
        tier = ValkeyTier(request.getfixturevalue("valkey_server").url, timeout=60, **options)
    for hit in (0, 256):
        with SegmentRig([tier], blocks=64) as rig:
            assert rig.serve(segment(4096)) == hit
        assert rig.mover.failures == 0


def test_a_full_disk_tier_keeps_taking_them_within_its_size(tmp_path):
    with SegmentRig([DiskTier(tmp_path, identity="model", nbytes=400_000)], blocks=24) as rig:
        for start in range(8):
            rig.serve(segment(1536, start))
            rig.mover.save()
            assert pages(tmp_path) <= 400_000 / 4096
        assert rig.stats("disk").evicted_blocks > 0 and rig.mover.failures == 0
        assert rig.manager.lookup(segment(1536, 7)).by_tier["device"] == 96


@pytest.mark.parametrize("earlier", [100_000, 10**7], ids=["written", "restored"])
def test_marks_beyond_the_room_for_them_never_break_the_size(tmp_path, earlier):
    for nbytes in (earlier, 100_000):
        with Rig([DiskTier(tmp_path, identity="model", nbytes=nbytes)]) as rig:
            assert pages(tmp_path) <= nbytes / 4096
            for start in range(24):
                rig.serve(ids(5, start), salt="x" * 3000)
                rig.mover.save()
                assert pages(tmp_path) <= nbytes / 4096

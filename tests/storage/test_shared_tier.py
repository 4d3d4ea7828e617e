from dict_tier import DictBackend, DictTier
from kv_rig import Rig, ids


def test_an_engine_hits_what_another_has_computed():
    backend = DictBackend()
    with Rig([DictTier(backend=backend)]) as a, Rig([DictTier(backend=backend)]) as b:
        assert a.serve(ids(13)) == 0
        a.mover.drain()
        assert b.serve(ids(22)) == 12
        b.mover.drain()
        assert a.serve(ids(23)) == 20
        assert (a.stats("store").hit_tokens, b.stats("store").hit_tokens) == (8, 12)
    assert backend.written == len(backend.values) == 5

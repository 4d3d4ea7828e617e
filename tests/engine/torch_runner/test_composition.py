"""Documents in any order give the KV and the logits of a dense reference."""

import numpy as np
import pytest
import torch
from dense_composition import Recorded, check_moved_kv, dense_logits
from dict_tier import DictBackend, DictTier
from watched_engine import VOCAB, padded_buffers, plain, poisoned, tiny

import kvcore
from kvcore.engine.torch import Composition, Decoding, Engine, HandoffEngine, ModelError, Runner
from kvcore.engine.torch.extractor import Extractor
from kvcore.engine.torch.rotation import SlotMover, move_with_torch
from kvcore.policy import SinkWindow
from kvcore.storage import DiskTier, MemoryTier, Rope, SharedMemoryTier

ROUNDING = 2e-4
RANDOM = np.random.default_rng(0)
A, B, C = (RANDOM.integers(VOCAB, size=length).tolist() for length in (21, 16, 7))
FIRST = Composition(prefix=[1, 2, 3, 4, 5], documents=[A, B, C], prompt=[6, 7])
SECOND = Composition(prefix=[1, 2, 3, 4, 5], documents=[C, A, B], prompt=[8, 6, 7, 8])
BARE = Composition(documents=[B, B, A], prompt=[9])
ONE, FOUR = Decoding(max_tokens=1), Decoding(max_tokens=4)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0} | parameters}


SHORT = {"original_max_position_embeddings": 64}
LLAMA3 = rope("llama3", **SHORT, low_freq_factor=1.0, high_freq_factor=4.0)


@pytest.fixture(scope="module")
def model():
    return tiny(**LLAMA3)


@pytest.fixture(scope="module")
def extractor(model):
    return Extractor(model, 4)


@pytest.fixture(params=[False, True], ids=["ordinary", "compressed"])
def either(request, extractor):
    return extractor if request.param else None


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", LLAMA3),
        ("llama", rope("yarn", **SHORT)),
        ("qwen3", {}),
        ("phi", {"partial_rotary_factor": 0.5}),
        ("glm", {}),  # interleaved, and partial too
    ],
)
def test_a_moved_segment_has_the_kv_of_the_document_alone_at_that_position(kind, options):
    model = tiny(kind, **options)
    engine = Engine(poisoned(model, 64, 4))
    assert check_moved_kv(engine, model, FIRST, ROUNDING).hit_tokens == 0
    assert check_moved_kv(engine, model, SECOND, ROUNDING).hit_tokens == 4 + 44


@pytest.mark.parametrize("recompute", [0, 3, 8])
def test_the_logits_are_those_of_a_dense_reference(model, either, recompute):
    engine = Recorded(poisoned(model, 64, 4, extractor=either), token_budget=9)
    requests = engine.generate([FIRST, SECOND, BARE], Decoding(max_tokens=4, recompute=recompute))
    engine.check_logits(model, ROUNDING, either)
    assert [(r.prompt_tokens, r.approximate) for r in requests] == [(n, True) for n in (51, 53, 54)]
    # The reference tells the methods apart.
    exact, composed = (dense_logits(model, FIRST, (), n, either) for n in (99, recompute))
    assert (exact - composed).abs().max() > 100 * ROUNDING


@pytest.mark.parametrize("recompute", [21, "all"])
def test_recomputing_whole_documents_is_the_ordinary_prompt(model, either, recompute):
    engine, joined = (
        Engine(poisoned(model, 16, 4, extractor=either)),
        [1, 2, 3, 4, 5, *A, *B, *C, 6, 7],
    )
    [request] = engine.generate([FIRST], Decoding(max_tokens=8, recompute=recompute))
    assert request.answers == plain(model, joined, 8) and not request.approximate
    assert engine.generate([joined], ONE)[0].hit_tokens == 48


def test_composed_kv_is_never_hit_by_the_same_tokens_as_a_prompt(model):
    engine, joined = Engine(poisoned(model, 64, 4)), [1, 2, 3, 4, 5, *A, *B, *C, 6, 7]
    engine.generate([FIRST], FOUR)
    [request] = engine.generate([joined], FOUR)
    assert request.hit_tokens == 4 and request.answers == plain(model, joined, 4)


@pytest.mark.parametrize(
    "options", [{"n": 2, "temperature": 1.0}, {"beams": 2}, {"draft_tokens": 2}], ids=str
)
def test_forks_drafts_and_overlap_in_the_smallest_pool_with_padded_buffers(model, either, options):
    buffers = padded_buffers(rows=16, slots=16, width=16) | {"moves": np.empty((99, 3), np.int32)}
    runner = poisoned(model, 21 if either is None else 9, 4, extractor=either)
    engine = Recorded(runner, overlap=True, buffers=buffers, token_budget=16)
    engine.generate([FIRST, SECOND, BARE], Decoding(max_tokens=6, **options))
    engine.check_logits(model, ROUNDING, either)
    assert engine.manager.available == engine.manager.capacity


def test_segments_at_4x_take_a_quarter_of_the_blocks(model, extractor):
    documents = RANDOM.integers(VOCAB, size=(3, 64)).tolist()
    blocks = []
    for each in (None, extractor):
        engine = Engine(Runner(model, 128, 4, extractor=each))
        engine.generate([Composition(documents=documents, prompt=[1])], ONE)
        blocks.append(engine.manager.stats().cached)
    assert blocks == [48, 12]


@pytest.mark.parametrize("tier", ["disk", "store", "pool"])
def test_another_engine_loads_the_documents_in_another_order(model, either, tier, tmp_path):
    spec = {
        "disk": DiskTier(tmp_path, identity="model", blocks=32),
        "store": DictTier(backend=DictBackend()),
        "pool": SharedMemoryTier(tmp_path / "pool", identity="model", blocks=32, timeout=60),
    }[tier]
    for parts, hit in [(FIRST, 0), (SECOND, 4 + 44)]:
        with Recorded(poisoned(model, 32, 4, extractor=either), tiers=[spec]) as engine:
            [request] = engine.generate([parts], FOUR)
            engine.check_logits(model, ROUNDING, either)
        assert request.hit_tokens_by_tier == {"device": 0, tier: hit}
        assert engine.mover.failures == 0


def test_a_document_that_a_store_has_lost_is_computed(model):
    spec = DictTier(backend=(backend := DictBackend()))
    with Engine(Runner(model, 32, 4), tiers=[spec]) as engine:
        engine.generate([BARE], ONE)
    backend.before = lambda call: call == "read" and backend.values.clear()
    with Recorded(poisoned(model, 32, 4), tiers=[spec]) as engine:
        assert engine.generate([BARE], ONE)[0].hit_tokens == len(B)  # its second time
        engine.check_logits(model, ROUNDING)
    assert engine.mover.failures


def test_a_quantized_segment_is_reported_and_can_be_refused(model, either):
    runner = poisoned(model, 24, 4, extractor=either)
    with Recorded(runner, tiers=[MemoryTier(blocks=99, codec="int8")]) as engine:
        engine.generate([BARE], ONE)
        engine.generate([[3] * 96], ONE)  # which pushes the documents out
        engine.logits.clear()
        [lossy] = engine.generate([BARE], ONE)
        assert lossy.lossy and lossy.hit_tokens_by_tier["host"] == 53
        engine.check_logits(model, 0.3, either)
        engine.logits.clear()
        assert not engine.generate([BARE], Decoding(max_tokens=1, exact=True))[0].lossy
        engine.check_logits(model, ROUNDING, either)


def test_another_extractor_misses(model, extractor, tmp_path):
    other = Extractor(model, 4)
    other.weights["token"] += 1
    hits = []
    for each in (extractor, other, None, extractor):
        tiers = [DiskTier(tmp_path, identity="model", blocks=32)]
        with Engine(Runner(model, 32, 4, extractor=each), tiers=tiers) as engine:
            hits.append(
                engine.generate([Composition(documents=[A], prompt=[1])], ONE)[0].hit_tokens
            )
    assert hits == [0, 0, 0, 21]


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
        ),
    ],
)
@pytest.mark.parametrize("interleaved", [False, True])
def test_pytorch_moves_slots_as_the_kernel_does(device, interleaved):
    pool = torch.randn((2, 2, 4, 4, 2, 8), generator=torch.Generator().manual_seed(0))
    moves, rope = (
        np.array([(0, 9, 70000), (1, 10, -3), (5, 5, 2)]),
        Rope([1, 0.1, 0.01], interleaved),
    )
    theirs = pool.to(device, copy=True)
    move_with_torch(theirs, moves, rope)
    SlotMover(pool, rope)(moves)
    torch.testing.assert_close(theirs.cpu(), pool, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gpt2", {}, "gpt2 model adds its positions to the input, so they cannot be moved"),
        ("llama", rope("dynamic"), "dynamic RoPE, whose frequencies depend on the length"),
        ("mistral", {"sliding_window": 5}, "has window layers"),
    ],
)
def test_a_model_whose_positions_cannot_be_moved_is_refused(kind, options, reason):
    engine = Engine(Runner(tiny(kind, **options), 64, 4))
    with pytest.raises(ModelError, match=reason):
        engine.submit(FIRST)
    assert engine.generate([FIRST], Decoding(max_tokens=1, recompute="all"))[0].answers


@pytest.mark.parametrize(
    ("parts", "options", "message"),
    [
        ({"documents": [A, []]}, {}, "document 2 has no tokens"),
        ({"documents": A}, {}, "document 1 must be a flat list"),
        ({"documents": None}, {}, "must be a list of token lists"),
        ({"documents": [[VOCAB]]}, {}, "beyond the model's"),
        ({"documents": [A] * 13}, {}, "274 tokens and an answer of up to 64 exceed"),
        ({"documents": [A] * 9}, {}, "but the pool has 64"),
        ({"documents": [A]}, {"context": SinkWindow(16)}, "context policy cannot prune"),
        ({"documents": [A]}, {"recompute": "some"}, "recompute is 'some'"),
    ],
)
def test_a_bad_composition_is_refused(model, parts, options, message):
    engine = Engine(Runner(model, 64, 4))
    with pytest.raises(kvcore.Error, match=message):
        engine.generate([FIRST, Composition(**parts, prompt=[1])], Decoding(**options))
    assert not engine.step()


def test_another_models_extractor_and_a_hand_off_are_refused(model, extractor):
    with pytest.raises(ModelError, match="another model's"):
        Runner(tiny(), 64, extractor=extractor)
    with HandoffEngine(Runner(model, 64, 4), DictBackend(), identity="model") as engine:
        with pytest.raises(kvcore.Error, match="a job with documents"):
            engine.prefill([FIRST])
        assert not engine.step()

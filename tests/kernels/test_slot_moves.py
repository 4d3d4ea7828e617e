"""Slots that move within a pool, against complex numbers in NumPy and against transformers."""

import importlib

import numpy as np
import pytest
from codec_model import DTYPES, bits, normal
from test_moves import LAYOUTS, arrange

from kvcore import ArgumentError, ArgumentTypeError
from kvcore.storage import Pool, Rope, move_slots
from kvcore.storage.moves import paths

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
ROUNDING = {"float32": 2**-22, "float16": 2**-11, "bfloat16": 2**-8}
# Stretches across blocks, one source twice, a plain copy, a turn in place, and padding.
MOVES = [
    *((1 + i, 14 + i, 1000) for i in range(7)),
    (2, 9, -3),
    (3, 10, 0),
    (-1, -1, -1),
    (11, 11, 10**9),
    (23, 12, 5),
]


def rope_of(pairs, interleaved):
    return Rope(10000.0 ** -(np.arange(pairs) / pairs), interleaved)


def moved(blocks, moves, rope):
    """In float64. `blocks` has the axes BLKNHD."""
    before, pairs = blocks.astype(np.float64), np.arange(len(rope.frequencies))
    after, size = before.copy(), blocks.shape[3]
    real, imaginary = (
        (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, len(pairs) + pairs)
    )
    for source, target, shift in moves:
        if source >= 0:
            slot = before[source // size, :, :, source % size].copy()
            keys, turn = slot[:, 0], np.exp(1j * shift * np.array(rope.frequencies))
            turned = (keys[..., real] + 1j * keys[..., imaginary]) * turn
            keys[..., real], keys[..., imaginary] = turned.real, turned.imag
            after[target // size, :, :, target % size] = slot
    return after


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "pairs"), [(2, 1), (7, 3), (64, 32), (80, 16), (131, 45)])
def test_keys_turn_and_all_else_keeps_its_bits_on_every_path(dtype, interleaved, dim, pairs):
    blocks, rope = normal((6, 2, 2, 4, 3, dim), dtype), rope_of(pairs, interleaved)
    expected, results = moved(blocks, MOVES, rope), []
    for path in paths():
        kv = blocks.copy()
        move_slots(Pool(kv, "BLKNHD"), MOVES, rope, path=path)
        results.append(bits(kv))
    assert all(np.array_equal(result, results[0]) for result in results)
    error, turns = np.abs(kv.astype(np.float64) - expected), np.zeros(kv.shape, bool)
    for _, target, shift in MOVES:
        turns[target // 4, :, 0, target % 4, :, : 2 * pairs] |= shift != 0 and target >= 0
    assert not error[~turns].any()
    assert (error <= ROUNDING[dtype] * np.abs(expected) + 2**-22 * np.abs(expected).max()).all()


def test_the_result_does_not_depend_on_the_layout():
    blocks, rope = normal((6, 2, 2, 4, 3, 40)), rope_of(16, False)
    expected = blocks.copy()
    move_slots(Pool(expected, "BLKNHD"), MOVES, rope)
    for axes in LAYOUTS:
        pool, read = arrange(blocks, axes)
        move_slots(pool, MOVES, rope)
        assert np.array_equal(bits(read()), bits(expected)), axes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("axes", "pairs", "interleaved"),
    [("LKBNHD", 32, False), ("LBKHND", 16, True), ("BLKNHD", 16, False), ("LKBNHD", 18, False)],
)
def test_large_moves_which_bypass_the_cache_give_the_same_bytes(dtype, axes, pairs, interleaved):
    blocks, rope = (
        normal((3, 2, 2, 16, 4, 64), dtype)[np.arange(300) % 3],
        rope_of(pairs, interleaved),
    )
    slots = np.arange(2300)
    moves = np.stack([slots, 2403 + slots, slots // 1000 * 77], axis=1)
    (whole, read_whole), (pieces, read_pieces) = arrange(blocks, axes), arrange(blocks, axes)
    move_slots(whole, moves, rope)
    for piece in np.split(moves, 10):
        move_slots(pieces, piece, rope)
    assert np.array_equal(bits(read_whole()), bits(read_pieces()))


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("llama", LLAMA3),
        ("llama", {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}),
        ("gpt_neox", {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}),
        ("glm", {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}),
    ],
)
def test_a_moved_key_is_the_key_that_transformers_makes_there(kind, parameters):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    name = {"llama": "Llama", "gpt_neox": "GPTNeoX", "glm": "Glm"}[kind]
    embedding = getattr(module, f"{name}RotaryEmbedding")
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "max_position_embeddings": 2**17}
    config = transformers.AutoConfig.for_model(kind, **sizes, rope_parameters=dict(parameters))
    rotary, keys = embedding(config), torch.from_numpy(normal((1, 2, 8, 128), "float32"))
    rope = Rope.from_parameters(128, config.rope_parameters, interleaved=kind == "glm")
    np.testing.assert_allclose(rope.frequencies, rotary.inv_freq, rtol=1e-6)

    def keys_from(start):
        angles = rotary(keys, start + torch.arange(8)[None])
        return module.apply_rotary_pos_emb(keys, keys, *angles)[1][0]

    kv = torch.zeros(1, 2, 2, 2, 8, 128)
    kv[0, 0, 0] = keys_from(0)
    move_slots(Pool(kv, "LKBHND"), [(i, 8 + i, 500) for i in range(8)], rope)
    # transformers' angles are float32, which steps by 3e-5 near 500.
    torch.testing.assert_close(kv[0, 0, 1], keys_from(500), rtol=0, atol=1e-4 * keys.abs().max())


@pytest.mark.parametrize(
    ("bad", "rope", "error", "message"),
    [
        ((0, 24, 1), None, ArgumentError, r"moves\[1\] has the slot 24 but slots are from 0 to 23"),
        ((-1, 3, 0), None, ArgumentError, "has the slot -1"),
        ((2, 1, 0), None, ArgumentError, "slot 1 would be written twice"),
        ((1, 2, 0), None, ArgumentError, "slot 1 is the source of one move and the target of"),
        ((2, 3, 4), None, ArgumentError, "shift 4 but there is no rope"),
        ((2, 3, 4), rope_of(5, True), ArgumentError, "turns 10 numbers of a key but head_dim is 8"),
        ((2, 3, 4), Rope([1e300]), ArgumentError, "frequency that is not finite"),
        ((2, 3, 4), [1.0], ArgumentTypeError, "must be a Rope"),
        ((2, 3, 0.5), None, ArgumentTypeError, "not float64 of shape"),
        ((2, 3), None, ArgumentTypeError, "rows of .source, target, shift"),
    ],
)
def test_a_bad_move_writes_nothing(bad, rope, error, message):
    blocks = normal((6, 2, 2, 4, 3, 8))
    kv = blocks.copy()
    with pytest.raises(error, match=message):
        move_slots(Pool(kv, "BLKNHD"), [(0, 1, 0), bad], rope)
    move_slots(Pool(kv, "BLKNHD"), [], None)
    assert np.array_equal(bits(kv), bits(blocks))


def test_a_read_only_pool_is_refused():
    kv = normal((6, 2, 2, 4, 3, 8))
    kv.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        move_slots(Pool(kv, "BLKNHD"), [(0, 1, 0)], None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_type": "dynamic"}, "depend on the sequence's length"),
        ({"rope_type": "yarn"}, "give Rope the model's own frequencies"),
        ({"rope_theta": None}, "rope_theta is None but must be a number above 0"),
        ({"partial_rotary_factor": 0.3}, "turn 19 of 64 numbers"),
        ({"high_freq_factor": 1}, "high_freq_factor is 1.0 but must be above 1.0"),
    ],
)
def test_parameters_without_fixed_frequencies_are_refused(changes, message):
    with pytest.raises(ArgumentError, match=message):
        Rope.from_parameters(64, LLAMA3 | changes)

"""Gather, scatter and recode, over every layout."""

import itertools
import mmap
import threading
import time

import numpy as np
import pytest
from codec_model import DTYPES, bits, code_block, encode, normal

from kvcore import ArgumentError, ArgumentTypeError
from kvcore.storage.codecs import CODECS
from kvcore.storage.moves import gather, paths, recode, scatter
from kvcore.storage.pool import Pool

each_codec = pytest.mark.parametrize("codec", CODECS)
LAYOUTS = ["".join(order) + "D" for order in itertools.permutations("LKBNH")][::7]
LAYOUTS += ["BLKNHD", "KBNHD", "BKNHD", "BKHND", "BNHD", "BHND"]


def arrange(blocks, axes):
    """A Pool with these axes and the contents of a BLKNHD array, and a way to read it back."""
    outer = [axis for axis in "LK" if axis not in axes]
    order = ["BLKNHD".index(axis) for axis in [*outer, *axes]]
    kv = blocks.transpose(order).copy()
    if outer:
        kv = [[half.copy() for half in layer] if "K" in outer else layer.copy() for layer in kv]
    return Pool(kv, axes), lambda: np.array(kv).transpose(np.argsort(order))


@each_codec
@pytest.mark.parametrize("dim", [5, 32])
def test_the_bytes_do_not_depend_on_the_layout_or_the_offsets(codec, dim):
    blocks = normal((6, 2, 2, 4, 3, dim))
    ids, targets = [4, 1, 2, 1], [0, 1, 5, 3]
    coded = [code_block(blocks[i], codec, n) for i, n in zip(ids, [4, 4, 4, 3], strict=True)]
    size = len(coded[0][0])
    offsets = [2 * size + 7, 1, size + 1, 3 * size + 8]
    expected, after = bytearray(b"\xa5" * (4 * size + 9)), blocks.copy()
    for offset, target, (data, back) in zip(offsets, targets, coded, strict=True):
        expected[offset : offset + size], after[target] = data, back
    for axes in LAYOUTS:
        pool, read = arrange(blocks, axes)
        out = bytearray(b"\xa5" * len(expected))
        gather(pool, ids, codec, out, offsets, filled=3)
        assert out == expected, axes
        scatter(bytes(out), offsets, codec, pool, targets)
        assert np.array_equal(bits(read()), bits(after)), axes


@each_codec
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("axes", "shift", "dim"),
    [("LKBNHD", 0, 64), ("BLKNHD", 3, 64), ("LBKHND", 16, 64), ("LKBNHD", 0, 48)],
)
def test_large_moves_which_bypass_the_cache_give_the_same_bytes(codec, dtype, axes, shift, dim):
    few = normal((3, 2, 2, 16, 4, dim), dtype)
    few[0, 0, :, 1, 2, 3] = np.inf
    ids = np.random.default_rng(0).permutation(300)
    ids[:100].sort()
    order = ["BLKNHD".index(axis) for axis in axes]
    source = few[np.arange(300) % 3].transpose(order).copy()
    coded = [code_block(block, codec) for block in few]
    size = len(coded[0][0])
    offsets = shift + size * np.arange(300)
    for path in paths():
        out = np.zeros(shift + 300 * size, np.uint8)
        gather(Pool(source, axes), ids, codec, out, offsets, path=path)
        assert out[shift:].tobytes() == b"".join(coded[i % 3][0] for i in ids)
        target = np.zeros(shift + source.nbytes, np.uint8)[shift:].view(source.dtype)
        scatter(out, offsets, codec, Pool(target.reshape(source.shape), axes), ids, path=path)
        back = bits(target).reshape(source.shape).transpose(np.argsort(order))
        assert all((back[i::3] == bits(coded[i][1])).all() for i in range(3))


def test_a_view_with_gaps_or_negative_strides_is_moved_in_place():
    whole = normal((2, 2, 6, 4, 4, 40))
    before, view = whole.copy(), whole[:, :, ::2, ::-1, 1:3, :32]
    for codec in CODECS:
        data, back = code_block(view[:, :, 1], codec)
        out = bytearray(len(data))
        gather(Pool(view), [1], codec, out, [0])
        assert out == data
        scatter(out, [0], codec, Pool(view), [2])
        before[:, :, 4, ::-1, 1:3, :32] = back
        assert np.array_equal(whole, before)


@each_codec
def test_recode_encodes_copies_and_decodes(codec):
    block = normal((2, 2, 4, 3, 16))
    shape = Pool(block[None], "BLKNHD").shape
    data, back = code_block(block, codec, 2)
    size, plain = len(data), bytearray(shape.nbytes + 1)
    tier = bytearray(2 * size + 3)
    recode(shape, b"x" + block.tobytes(), [1], "none", tier, [3], codec, filled=2)
    recode(shape, tier, [3], codec, tier, [size + 3], codec)
    assert tier[3:] == 2 * data
    recode(shape, tier, [size + 3], codec, plain, [1], "none")
    assert plain[1:] == back.tobytes()
    recode(shape, tier, [3], codec, plain, [1], "none", filled=1)
    assert plain[1:] == code_block(back, "none", 1)[0]


def test_a_block_is_never_quantized_twice():
    block = normal((1, 2, 4, 1, 16))
    shape = Pool(block[None], "BLKNHD").shape
    with pytest.raises(ArgumentError, match="never quantized twice"):
        recode(shape, encode(block, "int8"), [0], "int8", bytearray(999), [0], "int4")


@pytest.mark.parametrize("target", [129, 256, 383])
def test_recode_refuses_a_target_that_overlaps_a_source(target):
    shape, tier = Pool(normal((1, 2, 1, 4, 1, 8))).shape, np.zeros(1024, np.uint8)
    for apart in 128, 384:
        recode(shape, tier[200:], [56], "none", tier, [apart], "none")
    with pytest.raises(ArgumentError, match="overlaps the target"):
        recode(shape, tier[200:], [56], "none", tier, [target], "none")


def test_any_contiguous_buffer_will_do():
    kv = normal((1, 2, 1, 4, 1, 8))
    with mmap.mmap(-1, 128) as mapped:
        for out in mapped, memoryview(bytearray(128)), np.zeros((4, 8), np.float32):
            gather(Pool(kv), np.zeros(1, np.uint8), "none", out, np.zeros(1, np.int32))
            assert bytes(out) == kv.tobytes()


@each_codec
def test_moving_no_blocks_does_nothing(codec):
    pool = Pool(normal((1, 2, 1, 4, 1, 8)))
    gather(pool, [], codec, bytearray(), [], filled=1)
    scatter(b"", [], codec, pool, [])
    recode(pool.shape, b"", [], codec, bytearray(), [], "none")


class Same:
    def encode(self, block):
        return block

    def decode(self, data, shape):
        return data.view(shape.dtype).reshape(shape.dims)


@pytest.mark.parametrize("codec", ["none", "int4", Same()], ids=["none", "int4", "python"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"blocks": [0, 3]}, ArgumentError, r"blocks\[1\] is 3 but must be from 0 to 2"),
        ({"blocks": [0, -1]}, ArgumentError, r"blocks\[1\] is -1"),
        ({"blocks": [0, 2**40]}, ArgumentError, r"blocks\[1\]"),
        ({"blocks": [0.0, 1.0]}, ArgumentTypeError, "must be an integer"),
        ({"blocks": [0]}, ArgumentError, "one offset for each block"),
        ({"offsets": [0, 299]}, ArgumentError, "offset 299 lies outside .* 300 bytes"),
        ({"offsets": [0, -1]}, ArgumentError, "offset -1 lies outside"),
        ({"offsets": [0, 2**63 - 1]}, ArgumentError, "lies outside"),
        ({"offsets": [0, 128.0]}, ArgumentTypeError, "integers"),
        ({"offsets": [[0], 128]}, ArgumentTypeError, "integers"),
        ({"buffer": np.zeros(600, np.uint8)[::2]}, ArgumentError, "must be contiguous"),
        ({"buffer": [0] * 300}, ArgumentTypeError, "bytes-like, not list"),
        ({"buffer": np.zeros(300, object)}, ArgumentTypeError, "Python objects"),
        ({"pool": "kv"}, ArgumentTypeError, "must be a Pool"),
        ({"path": "mmx"}, ArgumentError, "this CPU has only .*portable"),
    ],
)
def test_a_bad_argument_raises_before_a_byte_is_written(codec, change, error, message):
    kv, buffer = np.ones((1, 2, 3, 4, 1, 8), np.float16), bytearray(300)
    call = {"pool": Pool(kv), "blocks": [0, 1], "buffer": buffer, "offsets": [0, 128], "path": None}
    pool, blocks, given, offsets, path = (call | change).values()
    with pytest.raises(error, match=message):
        gather(pool, blocks, codec, given, offsets, path=path)
    with pytest.raises(error, match=message):
        scatter(given, offsets, codec, pool, blocks, path=path)
    assert not any(buffer) and (kv == 1).all()


@pytest.mark.parametrize("codec", ["none", "fp8", Same()], ids=["none", "fp8", "python"])
def test_targets_must_be_writable_and_distinct(codec):
    kv, out = np.ones((1, 2, 3, 4, 1, 8), np.float16), bytearray(300)
    with pytest.raises(ArgumentError, match="read-only"):
        gather(Pool(kv), [0], codec, bytes(300), [0])
    with pytest.raises(ArgumentError, match="offsets 0 and 50 overlap"):
        gather(Pool(kv), [0, 1], codec, out, [50, 0])
    with pytest.raises(ArgumentError, match=r"filled is 5 .* block size, 4"):
        gather(Pool(kv), [0], codec, out, [0], filled=5)
    with pytest.raises(ArgumentError, match="block 1 would be written twice"):
        scatter(out, [0, 128], codec, Pool(kv), [1, 1])
    kv.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        scatter(out, [0], codec, Pool(kv), [0])
    assert not any(out) and (kv == 1).all()
    gather(Pool(kv), [0], codec, out, [0])


def test_python_runs_while_a_move_does():
    pool = Pool(np.ones((4, 2, 1, 16, 4, 64), np.float16))
    size = CODECS["int8"].nbytes(pool.shape)
    out = np.zeros((1000, size), np.uint8)
    move = (pool, [0] * 1000, "int8", out, size * np.arange(1000))
    deadline, seen_midway = time.monotonic() + 30, False
    while not seen_midway and time.monotonic() < deadline:
        out[:, -1] = 0
        thread = threading.Thread(target=gather, args=move)
        thread.start()
        while thread.is_alive() and not seen_midway:
            seen_midway = out[0, -1] != 0 and out[-1, -1] == 0
        thread.join()
    assert seen_midway

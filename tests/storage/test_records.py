"""The format of a block's file, and the reader under damage."""

import hashlib
import io
import zlib
from dataclasses import replace

import pytest

from kvcore.storage import keys, recovery
from kvcore.storage.record import Header, RecordError, read_header, read_payload

PAYLOAD = bytes(range(40))
ROOT = bytes(32)


def header(parent=ROOT, depth=0, token=1, serial=7, fidelity="exact", hash_of=keys.sha256):
    [tokens] = keys.split_tokens([token, 258], 2)
    key = keys.block_key(hash_of, parent, b"mark", tokens)
    return Header(
        key, parent, serial, depth, b"mark", tokens, "none", fidelity, 40, zlib.crc32(PAYLOAD)
    )


def read(data, name):
    file, out = io.BytesIO(data), bytearray(len(PAYLOAD))
    found = read_header(file, name, len(data))
    read_payload(file, found, memoryview(out))
    return found, out


def test_the_bytes_are_those_of_the_manual():
    def number(value, size):
        return value.to_bytes(size, "little")

    tokens = b"\1\0\0\0\2\1\0\0"
    key = hashlib.sha256(ROOT + b"\4\0\0\0mark" + tokens).digest()
    body = b"kvcblock\2\0\5\1\4" + number(4, 4) + number(8, 4) + number(3, 4) + number(40, 8)
    body += number(7, 8) + key + ROOT + number(zlib.crc32(PAYLOAD), 4) + b"nonemark" + tokens
    data = body + number(zlib.crc32(body), 4) + PAYLOAD
    written = replace(header(depth=3, fidelity="derived"), group=5)
    assert written.pack() + PAYLOAD == data
    assert read(data, f"{key.hex()}-0000000000000007.kv") == (written, PAYLOAD)


def test_every_flipped_bit_cut_insertion_and_zeroed_range_is_refused():
    name, data = header().name, header().pack() + PAYLOAD
    damaged = [data + b"\0", data * 2, data.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + data]
    for i in range(len(data)):
        head, tail = data[:i], data[i + 1 :]
        damaged += [head, head + tail, head + b"\0" + data[i:], head.ljust(len(data), b"\0")]
        damaged += [head + bytes([data[i] ^ 1 << bit]) + tail for bit in range(8)]
    for variant in damaged:
        with pytest.raises(RecordError):
            read(variant, name)


def test_a_whole_record_under_another_name_is_refused():
    with pytest.raises(RecordError, match="holds the record"):
        read(header(token=2).pack() + PAYLOAD, header().name)


def linked(*headers, hash_of=keys.sha256):
    found = recovery.link([recovery.Found(h, 0) for h in headers], hash_of, ROOT)
    return [record.header for record in found]


def test_of_two_copies_the_more_exact_stands():
    exact, later = header(serial=1), header(serial=2, fidelity="derived")
    assert linked(exact, later) == linked(later, exact) == [exact]


def test_a_block_needs_its_whole_prefix_and_its_own_key():
    first = header()
    second = header(first.key, 1)
    third = header(second.key, 2)
    assert linked(third, second, first) == [first, second, third]
    assert linked(first, third) == [first]
    assert linked(first, replace(second, tokens=bytes(8)), third) == [first]
    assert linked(first, replace(second, depth=2)) == [first]
    assert linked(header(parent=b"x" * 32)) == []


def test_blocks_whose_keys_collide_are_absent_with_all_below_them():
    def weak(data):
        return b"k" * 32 if data.startswith(ROOT) else keys.sha256(data)

    one, other = header(token=1, hash_of=weak), header(token=2, hash_of=weak)
    child = header(one.key, 1, hash_of=weak)
    assert linked(one, child, hash_of=weak) == [one, child]
    assert linked(one, other, child, hash_of=weak) == []


def test_another_group_keeps_its_best_copy_of_each_linked_block():
    first = header()
    second, stray = header(first.key, 1), header(token=9)
    copies = [replace(first, serial=8, fidelity="derived"), first, stray, replace(second, depth=2)]
    found = recovery.companions(
        [recovery.Found(h, 0) for h in copies], [recovery.Found(h, 0) for h in (first, second)]
    )
    assert found == {first.key: first}

"""`make microbench` takes the user's own classes, and lets no wrong one win."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvcore

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/microbench.md").read_text("utf-8")
EXAMPLES = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", PAGE))
FAULTY = """
from itertools import takewhile
import kvcore

class Doubles(FreeList):
    def free(self, block):
        self.blocks += [block, block]

class Leaks(kvcore.BlockAllocator):
    def free(self, block):
        pass

class Loses(FreeList):
    def free(self, block):
        pass

class Overflows(FreeList):
    def __init__(self, num_blocks):
        super().__init__(num_blocks + 1)

class Careless(FreeList):
    supports = ("sizes", "domains", "batches")
    def __init__(self, num_blocks, **shape):
        self.blocks = list(range(num_blocks))[::-1]
    def allocate_one(self, **options):
        return self.blocks.pop()
    def allocate(self, count):
        return [self.blocks.pop()]

class Drips(kvcore.BlockAllocator):
    supports = ("sizes", "domains")
    def free(self, block, **options):
        if block % 100:
            super().free(block, **options)

class Large(FreeList):
    def __init__(self, num_blocks):
        assert num_blocks >= 64
        super().__init__(num_blocks)

class Lazy(Trie):
    def match(self, tokens):
        yield from super().match(tokens)

class Forgets(Trie):
    def insert(self, tokens, blocks):
        pass

class Unchained(Trie):
    def insert(self, tokens, blocks):
        self.root.update(zip(map(bytes, tokens.reshape(-1, 16)), blocks))
    def match(self, tokens):
        keys = map(bytes, tokens.reshape(-1, 16))
        return [self.root[key] for key in takewhile(self.root.__contains__, keys)]

class Rounds(kvcore.PrefixIndex):
    def insert(self, tokens, blocks):
        super().insert(tokens // 2, blocks)
    def match(self, tokens):
        return super().match(tokens // 2)

class Hoards(Trie):
    supports = ("eviction",)
    def evict(self, count):
        return []

class Orphans(Hoards):
    def evict(self, count):
        return range(count)

class Boasts(Trie):
    supports = ("eviction",)

class Misspells(FreeList):
    supports = ("thread",)

class Bare:
    pass
"""


@pytest.fixture(autouse=True)
def _mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(EXAMPLES + FAULTY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)


def microbench(*options):
    command = [sys.executable, "-m", "pytest", ROOT / "bench/micro/test_compared.py", *options]
    done = subprocess.run([*command, "-pno:cacheprovider"], capture_output=True, encoding="utf-8")
    return done.returncode, done.stdout + done.stderr


def test_the_manuals_classes_pass_and_skip_what_they_lack():
    options = re.search(r'ARGS="(.*--allocator.*)"', PAGE)[1].split()
    status, output = microbench(*options, "--benchmark-disable")
    assert status == 0, output
    assert "22 passed, 4 skipped" in output
    assert "mine.py:FreeList does not list 'sizes' in its `supports`" in output


def test_the_table_and_the_json_have_the_tails_of_each_call():
    _, output = microbench(
        "-k", "empty and mine", "--allocator=mine:FreeList", "--benchmark-json=out"
    )
    [saved] = json.loads(Path("out").read_text())["benchmarks"]
    assert list(saved["extra_info"]["calls"]) == ["allocate_one", "free"]
    for call, times in saved["extra_info"]["calls"].items():
        assert re.search(" +".join([call, *(f"{time:,}" for time in times.values())]), output)


def test_percentiles_are_of_calls_that_happened_less_the_clock():
    from bench.micro.latency import percentiles

    times = percentiles(list(range(2000, 0, -1)), clock=30)
    assert times == {"P50": 970, "P99": 1950, "P99.9": 1968, "max": 1970}


def test_wrong_answers_fail_with_their_reason():
    faults = {
        ("allocator", "empty", "Doubles"): r"handed out block \d+ twice",
        ("allocator", "half", "Leaks"): "answered allocate_one with None while a block was free",
        ("allocator", "empty", "Loses"): r"raised IndexError: .*mine.py, line \d+\) while a block",
        ("allocator", "empty", "Overflows"): "handed out block 4000, outside a pool of 4000",
        ("allocator", "sizes", "Careless"): r"handed out block \d+ twice",
        ("allocator", "domains", "Careless"): "handed out block 1, which is not in domain 1",
        ("allocator", "batches", "Careless"): r"answered allocate\(16\) with 1 blocks",
        ("allocator", "sizes", "Drips"): "answered allocate_one with None while a block was free",
        ("allocator", "domains", "Drips"): "answered allocate_one with None while a block was free",
        ("index", "hit", "Lazy"): "answered match with <generator .*, and not with a list of ids",
        ("index", "grow", "Forgets"): r"reported a wrong hit: blocks \[\], where",
        ("index", "hit", "Unchained"): r"reported a wrong hit: .* the cached prefix is \[\]",
        ("index", "hit", "Rounds"): "reported a wrong hit",
        ("index", "turnover", "Hoards"): r"answered evict\(24\) with 0 blocks",
        ("index", "turnover", "Orphans"): "evicted block 7 but kept a block that follows it",
    }
    options = {f"--{kind}=mine:{name}" for kind, _, name in faults}
    chosen = " or ".join(f"{case}-mine:{name}" for _, case, name in faults)
    _, output = microbench(*options, "-k", chosen, "--benchmark-disable")
    assert f"{len(faults)} failed" in output
    for (_, case, name), message in faults.items():
        assert re.search(rf"\[{case}-mine:{name}\] _+\nmine:{name} {message}", output), output


@pytest.mark.parametrize(
    ("kind", "item", "message"),
    [
        ("allocator", "mine.py", "that names no class; give MODULE:CLASS or FILE.py:CLASS"),
        ("allocator", "absent.py:A", "there is no file 'absent.py'"),
        ("allocator", "mine.py:Absent", "mine.py has no class 'Absent'; it has FreeList, Trie,"),
        ("allocator", "mine.py:Trie", "Trie has no allocate_one and no free"),
        ("allocator", "mine.py:Misspells", "must be a tuple with some of 'batches', 'sizes',"),
        ("index", "mine.py:Boasts", "Boasts has no evict; it needs match, insert, evict"),
        ("index", "mine.py:Bare", "it must take block_size as its first argument"),
    ],
)
def test_a_class_that_cannot_be_used_is_explained(kind, item, message):
    from bench.micro.contenders import INTERFACES

    with pytest.raises(kvcore.ArgumentError, match=re.escape(message)):
        INTERFACES[kind].load(item)


def test_an_allocator_need_not_take_a_smaller_pool_than_the_benchmarks():
    from bench.micro.contenders import INTERFACES

    assert INTERFACES["allocator"].load("mine.py:Large").cls.__name__ == "Large"


def test_a_bad_name_stops_the_run_before_it_starts():
    status, output = microbench("--index", "absent:A")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert output.startswith("ERROR: --index absent:A: there is no module 'absent'")

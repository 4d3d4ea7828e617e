"""Fuzzes one parser under atheris: `python tests/fuzz/run_fuzzer.py traces`, or `make fuzz`.

A harness is a module `fuzz_NAME` with `PARSER`, the modules that guide the search; `WORDS`, for
the mutators; `seeds()`; `mutate(data, rng)`, which knows the format, and takes turns with
libFuzzer's own; and `run(data)`, which raises on a fault. The corpus grows in `build/fuzz`.

A fault does not end the run: the first input of each kind is kept. Once it is fixed, move that file
to `tests/fuzz/findings/NAME`, where `test_fuzz_harnesses.py` runs it.
"""

import argparse
import gc
import hashlib
import importlib
import os
import random
import resource
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import atheris

ROOT = Path(__file__).resolve().parents[2]
SECONDS_AN_INPUT = 5
MEMORY = 512 * 2**20  # beyond what the process has at the start
LONGEST_INPUT = 6000


class TooSlow(BaseException):
    pass


def too_slow(*_):
    raise TooSlow


class Campaign:
    """Its times are the processor's, so a busy machine changes nothing."""

    def __init__(self, name, seconds):
        self.name, self.harness = name, importlib.import_module(f"fuzz_{name}")
        self.folder = ROOT / "build" / "fuzz" / name
        self.seconds, self.executions, self.kinds = seconds, 0, set()
        self.rng = random.Random()

    def start(self):
        corpus, words = self.folder / "corpus", self.folder / "words"
        corpus.mkdir(parents=True, exist_ok=True)
        for seed in self.harness.seeds():
            (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
        escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in self.harness.WORDS)
        words.write_text("".join(f'"{word}"\n' for word in escaped))
        # By function, since atheris can select only whole packages as they are imported.
        for item in gc.get_objects():
            if type(item) is FunctionType and str(item.__module__).startswith(self.harness.PARSER):
                atheris.instrument_func(item)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY,) * 2)
        signal.signal(signal.SIGPROF, too_slow)
        self.end = time.process_time() + self.seconds
        options = [
            f"-dict={words}",
            f"-max_len={LONGEST_INPUT}",
            f"-artifact_prefix={self.folder}/",
        ]
        atheris.Setup(
            [sys.argv[0], *options, str(corpus)], self.execute, custom_mutator=self.mutate
        )
        atheris.Fuzz()

    def mutate(self, data, most, seed):
        if seed % 2:
            with suppress(Exception):  # it is no longer in the format
                return self.harness.mutate(data, self.rng)[:most]
        return atheris.Mutate(data, most)

    def execute(self, data):
        self.executions += 1
        signal.setitimer(signal.ITIMER_PROF, SECONDS_AN_INPUT)
        try:
            self.harness.run(data)
        except (Exception, TooSlow) as error:
            signal.setitimer(signal.ITIMER_PROF, 0)
            self.keep(data, error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if time.process_time() >= self.end:
            counts = f"{self.executions:,} executions, {len(self.kinds)} kinds of fault"
            print(f"{self.name}: {self.seconds} s, {counts}", flush=True)
            os._exit(bool(self.kinds))

    def keep(self, data, error):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if (kind := (type(error), frame.filename, frame.lineno)) not in self.kinds:
            self.kinds.add(kind)
            path = self.folder / f"{type(error).__name__}-{hashlib.sha1(data).hexdigest()[:8]}"
            path.write_bytes(data)
            print(f"FAULT in {path}", *traceback.format_exception(error), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["traces", "records", "events", "handoff"])
    parser.add_argument("--seconds", type=int, default=600, help="of processor time")
    sys.path += [str(ROOT / "tests" / name) for name in ("storage", "cluster", "fixtures")]
    Campaign(**vars(parser.parse_args())).start()

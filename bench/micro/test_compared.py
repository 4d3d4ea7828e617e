"""Each contender on each case: first audited, then timed in a loop, then timed call by call."""

import sys

import pytest

from bench.micro.allocator_cases import BLOCKS
from bench.micro.audits import AuditedAllocator, AuditedIndex, WrongAnswerError
from bench.micro.index_cases import BLOCK_SIZE
from bench.micro.latency import Clocked, Result, clock_cost, percentiles

ROUNDS = 7
# A class that fails its audit is never timed.
pytestmark = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")


def audit(case, contender, audited, size, steps):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)  # so that threads meet inside a call
    try:
        case.prepare(audited, size, steps)()
        audited.finish()
    except WrongAnswerError as error:
        raise pytest.fail.Exception(f"{contender.name} {error}", pytrace=False) from None
    finally:
        sys.setswitchinterval(interval)


@pytest.fixture
def compare(benchmark, results, case, contender):
    def run(auditor, argument, size, steps):
        def new():
            return contender.cls(argument, **case.options)

        audit(case, contender, auditor(new(), argument, **case.options), size, steps)
        benchmark.group = case.name
        benchmark.pedantic(
            lambda work: work(),
            setup=lambda: ([case.prepare(new(), size, steps)], {}),
            rounds=ROUNDS,
        )
        clocked = Clocked(new())
        work = case.prepare(clocked, size, steps)
        clocked.samples.clear()
        work()
        clock = clock_cost()
        calls = {name: percentiles(times, clock) for name, times in clocked.samples.items()}
        if benchmark.stats:
            benchmark.extra_info.update(steps=steps, clock=clock, calls=calls)
            step = benchmark.stats["min"] * 1e9 / steps
            results.append(Result(case.name, contender.name, step, calls, clock))

    return run


def test_allocator(compare, benchmark):
    blocks, steps = (4000, 2000) if benchmark.disabled else (BLOCKS, 50_000)
    compare(AuditedAllocator, blocks, blocks, steps)


def test_index(compare, benchmark):
    prompts, steps = (50, 100) if benchmark.disabled else (1000, 5000)
    compare(AuditedIndex, BLOCK_SIZE, prompts, steps)

"""`python -m bench.compare` runs, on a small trace and without its peers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    rows = ({"input_length": 1000, "hash_ids": [0, 1 + n % 3]} for n in range(20))
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "trace"


def test_each_kind_of_request_hits_what_the_trace_shares(trace):
    saved = trace.with_name("saved")
    names = ["admit-cold", "admit-64", "admit-window", "admit-state"]
    options = ["--trace", trace, "--json", saved, "--repeat", "1", "--contenders", "kvcore"]
    command = [sys.executable, "-m", "bench.compare", *options, "--only", *names]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    runs = json.loads(saved.read_text())["runs"]["kvcore"]
    assert runs["admit-cold"][0]["hit_tokens"] == 2 * 512 + 17 * 992
    assert runs["admit-64"][0]["hit_tokens"] == 2 * 512 + 17 * 960


def test_the_first_requests_are_made_before_the_rehearsal_warms_the_heap(trace, monkeypatch):
    from bench.compare import heap
    from bench.compare.trace import Trace
    from bench.compare.worker import measure
    from bench.compare.workloads import Workload

    monkeypatch.setattr(heap, "settle", lambda: None)
    given = []
    workload = Workload(
        lambda _, part: given.append(len(vars(part).get("prompts", ()))), True, requests=5
    )
    measure(workload, None, Trace(trace, None), Trace(trace, 2))
    assert given == [0, 5]


def test_a_time_has_leads_and_a_ratio_of_two_times_has_none(trace):
    from bench.compare.results import Results
    from bench.compare.verdicts import judge

    results = Results()
    for name, plain, window in ("kvcore", 2, 6), ("vllm", 100, 150):
        results.add(name, "decode", {"mean_us": plain})
        results.add(name, "decode-window", {"mean_us": window})
    rows = {row.title: row for row in judge(results, whole_trace=True)}
    assert rows["decode step with a window, mean µs"].leads == {"vllm": 25}
    ratio = rows["decode step with a window / plain"]
    assert (ratio.medians, ratio.leads, ratio.verdicts[0].met) == ({"kvcore": 3}, {}, False)

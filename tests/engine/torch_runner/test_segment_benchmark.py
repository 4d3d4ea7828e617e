import json
import math
from pathlib import Path

import torch
from click.testing import CliRunner
from watched_engine import tiny


def test_it_counts_hits_and_blocks_and_reports_a_missed_target(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    from bench import segments

    monkeypatch.setattr(segments, "load_model", lambda name: tiny())
    monkeypatch.setattr(segments, "SPEEDUP_TARGET", math.inf)
    monkeypatch.setattr(segments, "LAYERS", 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    flags = "--documents 2 --length 64 --repeats 1 --mib 1 --json --check"
    result = CliRunner().invoke(segments.main, flags)
    assert result.exit_code == 1 and "full recompute" in result.stderr
    report = json.loads(result.stdout)
    counts = [(row["hit_tokens"], row["segment_blocks"]) for row in report["first_token"]]
    assert counts == [(32, 0), (160, 8), (160, 8), (160, 2)]
    assert len(report["rotation"]) == 6

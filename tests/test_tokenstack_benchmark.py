"""`python -m bench.tokenstack` runs, on a small trace."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_it_prints_the_paper_beside_ours_and_shares_that_multiply_up(tmp_path):
    rows = (
        {"timestamp": 100 * n, "input_length": 900, "output_length": 3, "hash_ids": [0, 1 + n]}
        for n in range(6)
    )
    trace = tmp_path / "trace"
    trace.write_text("\n".join(map(json.dumps, rows)))
    options = ["--mooncake", trace, "--azure", trace, "--limit", "4"]
    done = subprocess.run(
        [sys.executable, "-m", "bench.tokenstack", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("(modelled)") == 5
    assert "| the paper |  | 1.62x | 1.70x |" in done.stdout
    rows = re.findall(r"^\| (?:the layers alone|\+ \w+) \| (\S+)x \((\S+)%\)", done.stdout, re.M)
    product = math.prod(1 + float(change) / 100 for _, change in rows)
    assert (len(rows), product) == (5, pytest.approx(float(rows[-1][0]), rel=0.005))

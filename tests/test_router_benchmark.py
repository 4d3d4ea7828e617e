"""`python -m bench.router` runs, on a small trace and without its peer."""

import json
import subprocess
import sys
from pathlib import Path


def test_it_checks_every_overlap_and_prints_a_row_for_each_figure(tmp_path):
    rows = ({"input_length": 1400, "hash_ids": [0, 1 + n % 3, 9 + n]} for n in range(20))
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    options = ["--trace", tmp_path / "trace", "--no-peer", "--repeat", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "bench.router", *options],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("| growing: "), done.stdout.count("| evicting: ")) == (4, 4)

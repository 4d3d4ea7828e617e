"""`kvcore replay --workers`."""

import json
import shlex

import pytest
from click.testing import CliRunner

from kvcore.cli import main


@pytest.fixture
def run(tmp_path):
    """Replays six conversations of five turns, which all begin with one system prompt."""
    prompts = [[0] * 320 + [chat] * 48 * turn for turn in range(1, 6) for chat in range(1, 7)]
    rows = ({"timestamp": n, "tokens": p, "output_length": 1} for n, p in enumerate(prompts))
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    return lambda line: CliRunner().invoke(
        main, ["replay", str(tmp_path / "trace"), *shlex.split(line)]
    )


def test_a_sweep_prints_an_object_for_each_fleet(run):
    done = run("--blocks 80 --workers 1,4 --routing cache-aware,round-robin --json")
    rows = {(r["workers"], r["routing"]): r for r in map(json.loads, done.output.splitlines())}
    assert len(rows) == 4
    alone = json.loads(run("--blocks 80 --json").output)
    assert rows[1, "cache-aware"]["hit_tokens"] == alone["hit_tokens"]
    aware, blind = rows[4, "cache-aware"], rows[4, "round-robin"]
    assert aware["hit_tokens"] > blind["hit_tokens"]
    assert blind["requests_by_worker"] == [8, 8, 7, 7]
    computed = aware["computed_tokens_by_worker"]
    assert sum(computed) == aware["prompt_tokens"] - aware["hit_tokens"]
    assert aware["max_load_ratio"] == pytest.approx(4 * max(computed) / sum(computed))


def test_the_routers_options_reach_it(run):
    def fleet(options):
        return json.loads(run(f"--blocks 200 --workers 4 --json {options}").output)

    loose = fleet("--max-load-ratio 100 --max-copies 0")
    assert loose["router"] == {"max_load_ratio": 100, "max_copies": 0}
    assert (loose["requests_by_worker"], loose["replications"]) == ([30, 0, 0, 0], 0)
    assert min(fleet("")["requests_by_worker"]) > 0


def test_the_table_shows_tiers_load_and_what_was_skipped(run):
    output = run("--blocks 32 --workers 2,3 --tier host=100").output
    heading = next(line for line in output.splitlines() if line.startswith("workers"))
    assert "from host" in heading and "max load" in heading
    assert output.count("cache-aware") == 2
    assert output.count("Skipped 6 requests too big") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--blocks 9 --workers 0", "1<=x<=1024"),
        ("--blocks 9 --workers 2,", "not a valid integer"),
        ("--blocks 9 --workers 2 --routing random", "round-robin"),
        ("--blocks 9 --routing round-robin", "add --workers"),
        ("--workers 2", "give --blocks"),
        ("--blocks 9 --workers 2 --routing round-robin --max-copies 2", "cache-aware"),
        ("--blocks 9 --workers 2 --max-load-ratio nan", "max_load_ratio is nan"),
        ("--blocks 9 --workers 2 --eviction belady", "requests to come"),
        ("--workers 2 --model llama-3.1-8b --hardware h100", "--hardware is for one engine"),
        ("--blocks 9 --workers 2 --rate 2", "drop it or --workers"),
        ("--blocks 9 --workers 2 --plot a.png", "--plot is for one engine"),
    ],
)
def test_what_a_fleet_cannot_do_is_refused(run, options, message):
    done = run(options)
    assert (done.exit_code, message in done.output) == (2, True), done.output

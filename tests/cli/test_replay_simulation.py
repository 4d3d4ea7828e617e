"""`kvcore replay --model --hardware`."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvcore.cli import main

LLAMA = "--model", "llama-3.1-8b", "--hardware", "h100"
# Every step takes 100 ms, and a few microseconds.
PROFILE = "memory_gib = 20\nbandwidth_gb_per_s = 1e7\ntflops = 1e6\nstep_overhead_ms = 100\n"
TRACE = "".join(
    json.dumps({"timestamp": time, "tokens": [token] * length, "output_length": 3}) + "\n"
    for time, token, length in [(0, 1, 48), (0, 2, 32), (0, 3, 64), (10, 1, 48)]
)


@pytest.fixture
def replay(tmp_path):
    (tmp_path / "even.toml").write_text(PROFILE)
    hardware = "--model", "llama-3.1-8b", "--hardware", str(tmp_path / "even.toml")

    def replay(*arguments):
        result = CliRunner().invoke(main, ["replay", "-", *hardware, *arguments], input=TRACE)
        assert result.exit_code == 0, result.output
        return result.stdout

    return replay


def test_the_hardware_implies_the_pool_and_the_json_says_that_times_are_modelled(replay):
    result = json.loads(replay("--json"))
    assert result["blocks"] == (18 * 2**30 - 2 * 8_029_995_008) // (16 * 131_072)
    keys = "requests", "too_big", "prompt_tokens", "hit_tokens", "preemptions", "times"
    assert [result[key] for key in keys] == [4, 0, 192, 32, 0, "modelled"]
    assert result["duration_s"] == pytest.approx(10.3, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        ("--rate 2", "duration_s", 5.3),
        ("--limit 3", "duration_s", 0.3),
        ("--no-prefix-cache", "hit_tokens", 0),
        ("--block-size 1", "hit_tokens", 47),
        ("--max-running 1", "steps", 12),
        ("--token-budget 1", "steps", 144 + 16 + 4 * 2),
        ("--slo-tpot 110ms", "slo_attainment", 1),
        ("--slo-tpot 0.09", "slo_attainment", 0),
        ("--slo-tpot 1s --slo-ttft 0.2 --max-running 1", "slo_attainment", 0.5),
        # The first three prompts fill nine blocks, and then each needs another.
        ("--blocks 9", "over_evicted_blocks", 0),
        ("--blocks 9 --preemption whole", "over_evicted_blocks", 3),
        ("--blocks 9 --preemption whole --victim-policy cheapest", "over_evicted_blocks", 1),
    ],
)
def test_each_option_has_its_effect(replay, arguments, key, value):
    assert json.loads(replay("--json", *arguments.split()))[key] == pytest.approx(value, abs=1e-3)


def test_a_sweep_has_a_column_for_each_pool(replay):
    lines = [" ".join(line.split()) for line in replay("--blocks", "1000,1").splitlines()]
    assert lines[1] == "llama-3.1-8b on even, arrival rate x1, partial preemption"
    assert {"blocks 1,000 1", "first token, median ms 100.0 -", "hit tokens 32 0"} <= {*lines}
    assert lines[-3:] == [
        "Times are modelled from a roofline, not measured.",
        "The SLO is a first token within 2,000 ms, then 50 ms a token on average.",
        "Skipped 4 requests too big for a pool of 1 block.",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --blocks for a hit rate, or --model and --hardware"),
        ("--model llama-3.1-8b", "--model is for a simulation; add --hardware"),
        ("--blocks 9 --hardware h100", "--hardware is for a simulation; add --model"),
        ("--blocks 9 --rate 1", "--rate is for a simulation; add --model and --hardware"),
        ("--blocks 9 --no-prefix-cache", "--no-prefix-cache is for a simulation"),
        ("--model nope --hardware h100", "unknown model 'nope'; give the path of a config.json"),
        ("--model llama-3.1-8b --hardware nope", "or one of a100, amma, attacc, b200, h100, h200"),
        ("--model llama-3.1-8b --hardware .", "cannot be read"),
        ("--model llama-3.1-70b --hardware h100", "use --devices 2"),
        ("--model llama-3.1-70b --hardware h100 --devices 3", "cannot share the 64 heads"),
        ("- --model llama-3.1-8b --hardware h100 --rate nan", "rate is nan"),
    ],
)
def test_a_refusal_is_one_line(arguments, message):
    result = CliRunner().invoke(main, ["replay", *arguments.split()], input=TRACE)
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert message in result.output


@pytest.mark.parametrize("time", ["0", "-1s", "fast", "nan", "inf"])
def test_a_bad_slo(time):
    result = CliRunner().invoke(main, ["replay", *LLAMA, f"--slo-ttft={time}"])
    assert result.exit_code == 2
    assert "is not a time above 0" in result.output


def test_a_simulation_needs_no_extra():
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None, matplotlib=None);"
        "from kvcore.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "replay", "-", *LLAMA, "--json"]
    done = subprocess.run(command, input=TRACE, text=True, capture_output=True, timeout=120)
    assert (done.stderr, json.loads(done.stdout)["requests"]) == ("", 4)


def gemma(*arguments):
    rows = [{"timestamp": 60 * i, "tokens": [1] * 8000, "output_length": 3} for i in range(2)]
    command = ["replay", "-", "--model", "gemma-3-12b", *arguments]
    return CliRunner().invoke(main, command, input="\n".join(map(json.dumps, rows)))


def test_window_layers_let_a_prompt_fit_that_full_layers_would_not():
    # With every layer in full, a prompt would take 3,000 of these units.
    arguments = "--hardware", "h100", "--blocks", "2000", "--tier", "host=8GiB:int8"
    result = json.loads(gemma(*arguments, "--json").stdout)
    assert (result["too_big"], result["hit_tokens"], result["block_bytes"]) == (0, 7984, 2**20)
    assert [(g["kind"], g["size"]) for g in result["groups"]] == [("full", 1), ("window", 5)]
    assert "MiB; a group's block takes 1 for 8 full layers, 5 for 40" in gemma(*arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--hardware h100 --blocks 4", 2, "num_blocks is 4 but a slab"),
        ("--hardware h100 --tier disk=1GiB --disk-path cache", 2, "only full-attention blocks"),
        ("--blocks 600 --tier host=1GiB", 0, "every layer is counted as full attention"),
    ],
)
def test_the_limits_of_layer_groups_are_named(arguments, status, message):
    result = gemma(*arguments.split())
    assert result.exit_code == status
    assert message in result.stderr


def test_a_mesh_s_energy_is_marked_as_modelled():
    arguments = ["replay", "-", "--model", "llama-3.1-8b", "--hardware", "amma"]
    text = CliRunner().invoke(main, arguments, input=TRACE).stdout
    assert "energy per output token" in text and "energy is modelled" in text


def test_a_pool_that_the_device_has_no_room_for_gets_a_note():
    def notes(blocks):
        return CliRunner().invoke(main, ["replay", "-", *LLAMA, "--blocks", blocks], TRACE).stderr

    assert notes("29206") == ""
    assert "h100 has room for 29,206 blocks" in notes("100,29207")

"""No output takes the place of an input or of another output."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvcore.cli import main
from kvcore.engine.simulated.model_presets import MODEL_PRESETS

FILES = {
    "trace.html": '{"timestamp": 0, "tokens": [1, 2, 3], "output_length": 1}\n',
    "earlier.json": "{}",
    "card.toml": "memory_gib = 80",
    "policy.py": "from kvcore.policy import S3Fifo as Mine",
    "model/config.json": json.dumps(MODEL_PRESETS["llama-3.1-8b"]),
    "model/model-1.safetensors": "weights",
    "disk/replay-0.jsonl.gz": "record",
    "rows.jsonl": '{"documents": ["a"], "prompt": "b", "answer": "c"}',
}
REPLAY = (
    "replay trace.html --blocks 8 --model model --hardware card.toml --eviction policy.py:Mine "
    "--tier disk=8 --disk-path disk --compare earlier.json"
)
READ_BY_REPLAY = [name for name in FILES if not name.endswith(("safetensors", "rows.jsonl"))]
TRAIN = "train-extractor --model model --examples rows.jsonl"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    yield
    assert {name: Path(name).read_text() for name in FILES} == FILES


def refused(command):
    before = set(Path().rglob("*"))
    result = CliRunner().invoke(main, command.split())
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert set(Path().rglob("*")) == before
    return "would overwrite" in result.stderr


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", READ_BY_REPLAY)
def test_a_report_or_a_plot_replaces_nothing_that_a_replay_reads(name, link):
    link(name, "out.html")
    link(name, "out.svg")
    assert refused(f"{REPLAY} --report out.html")
    assert refused(f"{REPLAY} --report new.html --plot out.svg")


@pytest.mark.parametrize("spelling", ["", "./", "model/../", "~/", "here/"])
def test_a_path_is_recognised_in_any_spelling(spelling, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    os.symlink(".", "here")
    assert refused(f"replay trace.html --blocks 8 --report {spelling}trace.html")


def test_the_disk_tiers_record_is_not_the_trace():
    assert refused("replay disk/replay-0.jsonl.gz --blocks 8 --tier disk=8 --disk-path disk")


def test_two_outputs_may_not_be_one_file_even_before_it_exists():
    os.symlink("out.html", "out.svg")
    assert refused("replay trace.html --blocks 8 --report out.html --plot out.svg")
    assert refused("replay trace.html --blocks 8 --report a.html --tier disk=8 --disk-path a.html")


@pytest.mark.parametrize(("stream", "mode"), [("stdin", "r"), ("stdout", "a")])
def test_a_redirected_stream_counts_as_its_file(stream, mode):
    command = [sys.executable, "-m", "kvcore", "replay", "-", "--blocks", "8"]
    with open("trace.html", mode) as file:
        streams = {"stdin": subprocess.DEVNULL, stream: file, "stderr": subprocess.PIPE}
        done = subprocess.run([*command, "--report", "trace.html"], **streams)
    assert done.returncode == 2 and b"would overwrite standard" in done.stderr


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["rows.jsonl", "model/config.json", "model/model-1.safetensors"])
def test_training_writes_over_neither_the_examples_nor_the_model(name, link):
    link(name, "out.checkpoint")
    assert refused(f"{TRAIN} --output out") and refused(f"{TRAIN} --output ./{name}")


def test_an_extractor_does_not_hide_the_models_shards():
    assert refused(f"{TRAIN} --output model/model.safetensors")


def test_the_tiers_of_generate_are_not_its_inputs():
    command = "generate --model model --prompts rows.jsonl --tier"
    assert refused(f"{command} disk=8 --disk-path ./rows.jsonl")
    if sys.platform == "linux":
        assert refused(f"{command} pool=shm://model/config.json?size=1MiB")


def test_an_earlier_report_is_replaced_even_in_the_models_folder():
    command = "replay trace.html --blocks 8 --tier host=8 --model model --report model/out.html"
    for _ in range(2):
        assert CliRunner().invoke(main, command.split()).exit_code == 0

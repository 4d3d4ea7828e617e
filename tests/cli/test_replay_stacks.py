"""`kvcore replay --hardware tokenstack`, and each of its policies switched off."""

import json

import pytest
from click.testing import CliRunner

from kvcore.cli import main

# Forty requests at once, each on one of two system prompts.
TRACE = "".join(
    json.dumps({"timestamp": 0, "tokens": [n % 2] * 64 + [n + 2] * 192, "output_length": 8}) + "\n"
    for n in range(40)
)


def replay(arguments):
    command = ["replay", "-", "--model", "llama-3.1-8b", *arguments.split()]
    return CliRunner().invoke(main, command, input=TRACE)


def result_of(arguments=""):
    result = replay(f"--hardware tokenstack --blocks 800 --json {arguments}")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_profile_brings_its_own_eviction_and_codec():
    full, bare = result_of(), result_of("--without all")
    assert (full["eviction"], full["tiers"]["dense"]["codec"]) == ("adaptive", "k8v4")
    assert (bare["eviction"], bare["tiers"]["dense"]["codec"]) == ("lru", "none")
    assert full["tiers"]["dense"]["blocks"] > 2 * bare["tiers"]["dense"]["blocks"]
    assert bare["without"] == ["placement", "eviction", "replication", "quantization"]
    assert result_of("--without eviction")["eviction"] == "lru"
    assert result_of("--without quantization")["tiers"] == bare["tiers"]
    assert result_of("--eviction lfu")["eviction"] == "lfu"


def test_placement_and_replication_each_keep_attention_at_home():
    def remote(without):
        return result_of(f"--max-running 5 --without {without}")["attended_bytes"]["other stack"]

    neither = remote("placement,replication")
    assert remote("placement") < neither > remote("replication")


@pytest.mark.parametrize("hardware", ["tokenstack", "attacc"])
def test_the_text_gives_energy_and_says_that_it_is_modelled(hardware):
    text = replay(f"--hardware {hardware} --blocks 5,800").stdout
    assert "energy is modelled" in text
    (row,) = (line for line in text.splitlines() if line.startswith("energy per output token"))
    assert float(row.split()[-1].replace(",", "")) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hardware tokenstack --without luck", "'luck' is not one of 'placement'"),
        ("--hardware attacc --without eviction", "attacc has no eviction policy to switch off"),
        ("--hardware h100 --without all", "h100 has no placement policy"),
        ("--hardware tokenstack --without eviction --eviction lfu", "give only one of them"),
        ("--hardware tokenstack --tier host=1GiB", "its own layers; drop --tier"),
        ("--hardware tokenstack --blocks 4", "give it at least 5"),
        ("--hardware tokenstack --block-size 1000000", "in each stack; use smaller blocks"),
        ("--hardware tokenstack --model gemma-3-12b", "only for full attention"),
    ],
)
def test_what_the_stacks_cannot_do_is_refused(arguments, message):
    result = replay(arguments)
    assert result.exit_code == 2
    assert message in result.output

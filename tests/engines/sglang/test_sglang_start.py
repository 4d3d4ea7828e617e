"""The entry point, the choice of a policy, and what is refused at start-up."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from bench.engines.sglang_cpu import isolated
from kvcore import ArgumentError
from kvcore.integrations.sglang.pages import Pages
from kvcore.integrations.sglang.policy import Policy, choose_policy
from kvcore.policy import S3Fifo


def test_adaptive_is_the_default_although_sglang_calls_that_lru():
    assert isolated("sglang_probes:policy_of") == Policy("adaptive", False)
    assert isolated("sglang_probes:policy_of", "--radix-eviction-policy", "lru") == Policy(
        "lru", False
    )


def test_a_policy_of_ones_own_can_go_with_priorities():
    policy = choose_policy("priority", {"eviction": "kvcore.policy:S3Fifo"})
    assert isinstance(policy.new(), S3Fifo) and policy.new() is not policy.new()
    assert [policy.retention(each).decode_priority for each in (-99, 1, 99)] == [0, 36, 100]


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("tlru", None, "no --radix-eviction-policy tlru; choose lru"),
        ("slru", {"protected_threshold": 4}, "takes only"),
        (None, ["lru"], "takes only"),
        ("lfu", {"eviction": "lru"}, "give only one"),
        (None, {"eviction": "nowhere:Policy"}, "nowhere"),
    ],
)
def test_an_impossible_policy_is_refused(name, config, message):
    with pytest.raises(ArgumentError, match=message):
        choose_policy(name, config).new()


def test_a_flag_that_needs_the_stock_tree_stops_the_start():
    with pytest.raises(ArgumentError, match="cannot serve --enable-streaming-session, which"):
        isolated("sglang_probes:policy_of", "--enable-streaming-session")


def test_each_setting_and_model_that_needs_more_is_refused():
    isolated("sglang_probes:check_refusals")


def test_another_version_is_refused_with_the_way_out():
    with pytest.raises(ArgumentError, match=r"this is 1\.0\.2; install sglang==1\.0\.1, or leave"):
        isolated("sglang_probes:start_as_version", "1.0.2")


def test_the_entry_point_imports_nothing_more_and_survives_a_version_without_backends():
    program = """
import sys, types
registry = sys.modules["sglang.srt.mem_cache.registry"] = types.ModuleType("registry")
from importlib.metadata import entry_points
register = entry_points(group="sglang.srt.plugins")["kvcore"].load()
register()
registry.register_radix_cache_backend = lambda name, build: print(name)
register()
print(*(name for name in sys.modules if name.startswith(("torch", "kvcore.integrations."))))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["kvcore", "kvcore.integrations.sglang"]


@pytest.mark.parametrize("page_size", [1, 4])
def test_pages_are_never_read_back_from_the_device(page_size):
    row = torch.empty(64, dtype=torch.int32, device="meta")  # which has no values to read
    pages = Pages(16, page_size, like=row)
    blocks = pages.ids.allocate(3)
    pages.assign(blocks, row[: 3 * page_size])
    slots, numbers = pages.slots(blocks), pages.remove(np.flip(blocks))
    assert (slots.shape, numbers.shape) == ((3 * page_size,), (3,))
    assert slots.is_meta and numbers.is_meta and slots.dtype == numbers.dtype == torch.int64

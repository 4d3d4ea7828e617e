"""The entry point, the choice of a policy, and what is refused at start-up."""

import dataclasses
import importlib
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from bench.engines.sglang_scheduler import KVCORE, Engine, isolated

# isort: split
import sglang
import torch
from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.runtime_context import get_context

from kvcore import ArgumentError
from kvcore.integrations.sglang import internals
from kvcore.integrations.sglang.pages import Pages
from kvcore.integrations.sglang.policy import Policy, choose_policy
from kvcore.policy import S3Fifo


def policy_of(*flags):
    return Engine([*KVCORE, "--max-total-tokens", 64, *flags], None).scheduler.tree_cache.policy


def test_adaptive_is_the_default_although_sglang_calls_that_lru():
    assert isolated(policy_of) == Policy("adaptive", False)
    assert isolated(policy_of, "--radix-eviction-policy", "lru") == Policy("lru", False)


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
        (None, {"eviction": "nowhere:Policy"}, "could not be made.*No module named 'nowhere'"),
    ],
)
def test_an_impossible_policy_is_refused(name, config, message):
    with pytest.raises(ArgumentError, match=message):
        choose_policy(name, config).new()


def test_a_flag_that_needs_the_stock_tree_stops_the_start():
    with pytest.raises(ArgumentError, match="cannot serve --enable-streaming-session.*leave it out"):
        isolated(policy_of, "--enable-streaming-session")


def refusals():
    create, contexts = kv_cache_builder.create_tree_cache, []
    kv_cache_builder.create_tree_cache = lambda given: contexts.append(given) or create(given)
    policy_of()

    def refusal(**changes):
        with pytest.raises(ArgumentError, match="leave out --radix-cache-backend kvcore") as raised:
            internals.check_support(dataclasses.replace(contexts[0], **changes))
        return str(raised.value)

    for settings in internals.REFUSED_SETTINGS.values():
        for name, off in settings.items():
            get_context().override("test", **{name: "on"})
            assert name.replace("_", "-") in refusal()
            get_context().override("test", **{name: off})
    params = dataclasses.replace(contexts[0].params, token_to_kv_pool_allocator=SimpleNamespace())
    assert "recurrent state" in refusal(is_hybrid_ssm=True)
    assert "sliding windows" in refusal(is_hybrid_swa=True)
    assert "no prefix cache" in refusal(disable_radix_cache=True)
    assert "compress" in refusal(model_config=SimpleNamespace(compress_ratios=[4, 128]))
    assert "SimpleNamespace" in refusal(params=params)


def test_each_setting_and_model_that_needs_more_is_refused():
    isolated(refusals)


def test_another_version_is_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.0.2")
    monkeypatch.delitem(sys.modules, internals.__name__)
    with pytest.raises(ArgumentError, match=r"this is 1\.0\.2; install sglang==1\.0\.1, or leave"):
        importlib.import_module(internals.__name__)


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

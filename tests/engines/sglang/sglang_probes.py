"""Questions that the tests ask of SGLang, each in a process of its own."""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import sglang
from sglang.srt.mem_cache import kv_cache_builder
from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache, PrefixCacheTrait
from sglang.srt.runtime_context import get_context

from bench.engines.sglang_cpu import KVCORE
from bench.engines.sglang_scheduler import Engine
from kvcore import ArgumentError


def policy_of(*flags):
    return Engine([*KVCORE, "--max-total-tokens", 64, *flags], None).scheduler.tree_cache.policy


def start_as_version(version):
    sglang.__version__ = version
    policy_of()


def check_refusals():
    from kvcore.integrations.sglang import internals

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


def missing_words(relied_on):
    missing = []
    for name, words in relied_on.items():
        try:
            source = inspect.getsource(pkgutil.resolve_name("sglang.srt." + name))
        except (ImportError, AttributeError):
            missing.append(name)
        else:
            missing += [f"{name}: {w}" for w in words.split() if not re.search(rf"\b{w}\b", source)]
    return missing


def asked_beyond_the_interface():
    root = Path(sglang.__file__).parent / "srt"
    files = [*root.glob("managers/**/*.py"), *root.glob("speculative/**/*.py")]
    files += [root / f"mem_cache/{name}.py" for name in ("common", "allocation", "prefill_budget")]
    source = "\n".join(path.read_text("utf-8") for path in files)
    asked = set(re.findall(r"tree_cache\.(\w+)", source))
    return sorted(asked - {*dir(BasePrefixCache), *PrefixCacheTrait.__annotations__})

"""No wrong slot and no leak, in SGLang's real scheduler and event loops."""

import pytest

from bench.engines.sglang_cpu import KVCORE, isolated

CHECK = "sglang_slots:check"
CHUNKS = ["--chunked-prefill-size", 64]
PYTHON_POLICY = '{"eviction": "kvcore.policy:S3Fifo"}'
CASES = {
    "pages of 16, no overlap": (["--page-size", 16, "--disable-overlap-schedule"], {}),
    "mixed chunks, pages of 3": (
        ["--page-size", 3, "--enable-mixed-chunk", "--chunked-prefill-size", 63],
        {},
    ),
    "aborts": (["--page-size", 4], {"aborts": True}),
    "media identities": (["--page-size", 4], {"enable_media_prefix": True}),
    "EAGLE's keys": ([], {"is_eagle": True, "enable_media_prefix": True}),
    "EAGLE's keys, pages of 4": (["--page-size", 4], {"is_eagle": True}),
    "longest prefix first, lfu": (
        ["--schedule-policy", "lpm", "--radix-eviction-policy", "lfu"],
        {},
    ),
    "dfs-weight, a Python policy": (
        ["--schedule-policy", "dfs-weight", "--radix-eviction-policy-config", PYTHON_POLICY],
        {},
    ),
    "priorities, metrics": (
        ["--enable-priority-scheduling", "--radix-eviction-policy", "priority", "--enable-metrics"],
        {},
    ),
}


def assert_sound(result):
    assert (result["wrong_rows"], result["leaks"]) == (0, False)
    assert result["hit_tokens"] > 4000 and result["retractions"] > 0 and result["chunks"] > 0


@pytest.mark.parametrize("page_size", [1, 8])
def test_it_is_as_sound_as_stock_and_hits_as_much(page_size):
    stock, own = (isolated(CHECK, [*CHUNKS, "--page-size", page_size, *b]) for b in ((), KVCORE))
    assert_sound(stock)
    assert_sound(own)
    assert stock["cache"].startswith("sglang.") and own["cache"].startswith("kvcore.")
    assert own["hit_tokens"] >= 0.97 * stock["hit_tokens"]


@pytest.mark.parametrize("case", CASES)
def test_every_slot_is_right(case):
    flags, options = CASES[case]
    result = isolated(CHECK, [*KVCORE, *CHUNKS, *flags], **options)
    assert_sound(result)
    assert (result["aborted"] > 0) == (case == "aborts")


def test_only_the_same_salt_adapter_and_image_hit():
    def prompt(image="cat", **fields):
        return [1] * 8 + [image] * 37 + [2] * 4, fields

    others = [prompt(cache_salt="a"), prompt(lora_id="a"), prompt("dog")]
    too_long = [prompt(cache_salt="a" * 2**21)] * 2
    prompts = [prompt(), *others, prompt(), *others, *too_long]
    hits = isolated("sglang_slots:hits_of", [*KVCORE, "--page-size", 4], prompts)
    assert hits == [0, 0, 0, 8, 48, 48, 48, 48, 0, 0]


def test_an_image_is_hit_although_another_follows_it_at_once():
    cat = [1] * 16 + ["cat"] * 37
    prompts = [([*cat, 2, 2], {}), (cat + ["dog"] * 37 + [2], {})]
    assert isolated("sglang_slots:hits_of", [*KVCORE, "--page-size", 1], prompts) == [0, 53]


def test_a_higher_priority_outlasts_later_requests():
    dear, plain = ([1] * 41, {"priority": 5}), ([2] * 41, {})
    flood = [([token] * 400, {}) for token in range(3, 9)]
    flags = [*KVCORE, "--radix-eviction-policy", "priority"]
    assert isolated("sglang_slots:hits_of", flags, [dear, plain, *flood, dear, plain])[-2:] == [
        40,
        0,
    ]


def test_the_waiting_are_ordered_by_their_branches_as_on_stock():
    left, right, other = [1] * 4 + [2] * 4, [1] * 4 + [3] * 4, [4] * 8
    waiting = [[9] * 4, other, left, right, [1] * 4, right]
    for flags in ((), KVCORE):
        order = isolated("sglang_slots:order_and_paths", flags, [left, right, other], waiting)
        assert order == [3, 5, 2, 4, 1, 0]


def test_the_check_notices_a_cache_that_ignores_salts():
    assert isolated("sglang_slots:wrong_rows_without_salts", KVCORE) > 0

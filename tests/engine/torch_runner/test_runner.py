import os
from functools import partial

import numpy as np
import pytest
import torch
from watched_engine import VOCAB, Watched, padded_buffers, plain, poisoned, tiny

import kvcore
from kvcore.engine.torch import Decoding, Engine, ModelError, Runner, WorkerRunner
from kvcore.engine.torch.extractor import Extractor
from kvcore.engine.torch.models import MODEL_TYPES, WRAPPER_TYPES

PROMPTS = [[1, 2, 3] * 47, [4, 5] * 35, [1, 2, 3, 4, 5, 6, 7]]
EIGHT = Decoding(max_tokens=8)


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **parameters}}


def check(model):
    engine = Watched(poisoned(model, 192, 4), token_budget=50)
    answers = [request.answers for request in engine.generate(PROMPTS, EIGHT)]
    assert answers == [plain(model, prompt, 8) for prompt in PROMPTS]
    engine.check_logits(model, 2e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in MODEL_TYPES if kind not in WRAPPER_TYPES),
        ("gemma3", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}),
        ("llama", {"num_key_value_heads": 1}),
        ("llama", rope("dynamic")),
        ("llama", rope("yarn", original_max_position_embeddings=64)),
        (
            "llama",
            rope(
                "llama3",
                original_max_position_embeddings=64,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
            ),
        ),
    ],
)
def test_each_architecture_matches_transformers(kind, options):
    check(tiny(kind, **options))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_cuda_matches_transformers(kind):
    check(tiny(kind).cuda())


def test_the_pool_takes_the_dtype_of_the_model():
    model = tiny().bfloat16()
    engine = Watched(poisoned(model, 8, 4))
    engine.generate(PROMPTS[2:], EIGHT)
    assert engine.runner.pool.dtype == torch.bfloat16
    engine.check_logits(model, 0.3)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny("gemma"), "its type is gemma; use one of gpt2, llama"),
        (lambda: tiny("jamba"), "cannot go on from a cached state"),
        (lambda: tiny(sliding_window=8), "says which layers have it"),
        (lambda: tiny("gemma3_text", use_bidirectional_attention=True), "not causal"),
        (lambda: tiny("bamba", time_step_limit=(0.0, 0.1)), "depend on the schedule"),
        (lambda: tiny(**rope("longrope", short_factor=[1] * 4, long_factor=[2] * 4)), "LongRoPE"),
        (lambda: tiny(is_causal=False), "not causal"),
        (lambda: tiny().base_model, "no language head"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(make, reason):
    with pytest.raises(ModelError, match=reason):
        Runner(make(), 4)


def test_the_model_is_neither_changed_nor_duplicated():
    model = tiny("gpt2").train()
    runner = Runner(model, 8, 4)
    [request] = Engine(runner).generate(PROMPTS[2:], EIGHT)
    assert model.training and model.config._attn_implementation == "sdpa"
    assert request.answers == plain(model.eval(), PROMPTS[2], 8)
    assert {*map(id, runner._model.parameters())} == {*map(id, model.parameters())}


def test_the_pool_holds_the_kv_of_transformers_in_the_documented_layout():
    model, manager = tiny(), kvcore.BlockManager(4, 4, null_block=True)
    runner, step, seq = poisoned(model, 4, 4), manager.step(), manager.admit(PROMPTS[2])
    step.add(seq, 7)
    runner.forward(step.tables())
    cache = model(torch.tensor(PROMPTS[2:]), use_cache=True).past_key_values
    expected = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    held = runner.pool[:, :, seq.block_table.tolist()].flatten(2, 3)[:, :, :7]
    torch.testing.assert_close(held, expected.transpose(2, 3))
    assert runner.pool.isfinite().sum() == expected.numel()


def test_empty_rows_voided_rows_and_unknown_tokens_do_not_disturb_the_others():
    model, manager = tiny(), kvcore.BlockManager(16, 4)
    runner, step = poisoned(model, 16, 4), manager.step()
    assert runner.forward(step.tables()).shape == (0, VOCAB)
    seqs = [manager.admit(prompt) for prompt in ([9], [8, 7], [5, 5, 5], PROMPTS[2])]
    step.add(seqs, [0, 7, 3, 7])
    manager.release(seqs[2])
    out = padded_buffers(6, 32, 4, lambda *spec: torch.from_numpy(np.empty(*spec)))
    tables = step.tables(out, pad_token=-1, pad_block=-1)
    assert -1 in tables.input_ids[:7]
    expected = model(torch.tensor(PROMPTS[2:])).logits[0, -1]
    torch.testing.assert_close(runner.forward(tables)[-1], expected)


def test_a_decode_batch_is_attended_in_one_call_a_layer(monkeypatch):
    engine = Engine(Runner(tiny(), 64, 4))
    for length in range(1, 13):
        engine.submit([length - 1] * length, EIGHT)
    engine.step()
    attend, rows = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda query, *rest, **options: rows.append(len(query)) or attend(query, *rest, **options),
    )
    engine.step()
    assert rows == [12, 12]


def test_attention_is_given_no_grouped_heads_which_fused_kernels_refuse_with_a_mask(monkeypatch):
    model = tiny()
    attend, heads = torch.nn.functional.scaled_dot_product_attention, []

    def record(query, key, value, **options):
        heads.append((query.shape[1], key.shape[1]))
        return attend(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    Engine(Runner(model, 64, 4)).generate(PROMPTS[2:], EIGHT)
    Extractor(model, 4).extract(PROMPTS[2])
    assert set(heads) == {(2, 2), (4, 4)}


def test_the_callers_autocast_does_not_reach_the_kv():
    model = tiny()
    engine = Watched(poisoned(model, 8, 4))
    with torch.autocast("cpu", torch.bfloat16):
        engine.generate(PROMPTS[2:], EIGHT)
    engine.check_logits(model, 2e-4)


def test_a_pool_beyond_any_memory_is_refused():
    with pytest.raises(kvcore.ArgumentError, match="use fewer blocks"):
        Runner(tiny(), 2**31 - 1, 2**20)


@pytest.mark.parametrize(
    ("load", "error", "message"),
    [
        (partial(int, "x"), ValueError, "invalid literal"),
        (partial(os._exit, 1), kvcore.StateError, "ended"),
    ],
)
def test_a_worker_that_fails_raises_and_does_not_hang(load, error, message):
    with pytest.raises(error, match=message):
        WorkerRunner(load, 4)

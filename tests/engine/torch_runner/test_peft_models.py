"""The runner computes what a model with PEFT adapters does, or refuses it."""

import peft
import pytest
import torch
from dense_composition import check_moved_kv
from watched_engine import Watched, poisoned, tiny

import kvcore
from kvcore.engine.adapters import ADAPTER_TYPES
from kvcore.engine.hf import CachedGenerator
from kvcore.engine.torch import Composition, Decoding, Engine, ModelError, Runner
from kvcore.engine.torch.extractor import Extractor

PROMPTS = [[1, 2, 3] * 5, [4, 5] * 4]
TARGETS = {"target_modules": ["q_proj", "k_proj", "v_proj"]}
CAUSAL = {"task_type": "CAUSAL_LM"}


def lora(**options):
    return peft.LoraConfig(**TARGETS | options, init_lora_weights=False)


def check(model):
    """Returns the first logits."""
    engine = Watched(poisoned(model, 128, 4), token_budget=7)
    engine.generate(PROMPTS, Decoding(max_tokens=3))
    engine.check_logits(model.eval(), 3e-4)
    return engine.logits[0][1]


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", lora(**CAUSAL)),
        ("llama", lora(use_dora=True)),
        ("gemma3", lora()),
        ("qwen3_5_text", lora(target_modules="all-linear")),
    ],
)
def test_a_peft_model_is_followed_when_its_adapter_is_on_and_off(kind, config):
    model = peft.get_peft_model(tiny(kind), config)
    adapted = check(model)
    with model.disable_adapter():
        assert not torch.allclose(check(model), adapted, atol=0.01)


OPTIONS = {
    **{kind: {"r": 2} for kind in ("GRALORA", "MISS", "PSOFT", "RANDLORA", "SHIRA")},
    "ADALORA": {"total_step": 10},
    "C3A": {"block_size": 4},
    "FOURIERFT": {"n_frequency": 20, "scaling": 5.0},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"r": 0, "oft_block_size": 4},
    "ROAD": {"group_size": 4},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [1, 2]},
    "VBLORA": {"vector_length": 4, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 20},
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ADAPTER_TYPES)
def test_each_listed_method_is_followed(kind):
    config = peft.get_peft_config({"peft_type": kind} | TARGETS | OPTIONS.get(kind, {}))
    model = peft.get_peft_model(tiny(), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    check(model)


def test_a_mixed_model_is_followed():
    check(peft.get_peft_model(tiny(), lora(), mixed=True))


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_the_active_one_of_two_added_adapters_is_followed():
    model, logits = tiny(), []
    for name in "ab":
        model.add_adapter(lora(), name)
    for name in "ab":
        model.set_adapter(name)
        logits.append(check(model))
    assert not torch.allclose(*logits, atol=0.01)


def test_the_documents_of_a_peft_model_move():
    model = peft.get_peft_model(tiny(), lora()).eval()
    parts = Composition(prefix=[1, 2, 3], documents=PROMPTS, prompt=[6])
    check_moved_kv(Engine(poisoned(model, 64, 4)), model.get_base_model(), parts, 3e-4)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (peft.PromptTuningConfig(num_virtual_tokens=2, **CAUSAL), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(num_virtual_tokens=2, **CAUSAL), "PREFIX_TUNING"),
        (lora(alora_invocation_tokens=[1, 2], **CAUSAL), "activated LoRA"),
    ],
)
def test_an_adapter_that_looks_beyond_one_token_is_refused(config, kind):
    with pytest.raises(ModelError, match=f"'default' is of the type {kind}"):
        Runner(peft.get_peft_model(tiny(), config), 8)


def test_the_cached_generator_refuses_an_adapter_that_mixes_a_batch():
    model = peft.get_peft_model(tiny(), peft.LilyConfig(**TARGETS)).get_base_model()
    with pytest.raises(kvcore.ArgumentError, match="of the type LILY"):
        CachedGenerator(model)


def test_an_extractor_needs_the_adapter_merged():
    model = tiny()
    earlier, adapted = Extractor(model, 4), peft.get_peft_model(model, lora())
    with pytest.raises(ModelError, match="merge_and_unload"):
        Extractor(adapted, 4)
    with pytest.raises(ModelError, match="another model's"):
        Runner(adapted, 8, extractor=earlier)
    merged = adapted.merge_and_unload()
    assert Runner(merged, 8, extractor=Extractor(merged, 4)).extractor.ratio == 4

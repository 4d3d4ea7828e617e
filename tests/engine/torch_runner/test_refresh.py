"""After `refresh`, a runner computes what its changed model does, on the pool that it had."""

import peft
import pytest
import torch
from dense_composition import check_moved_kv
from watched_engine import Watched, poisoned, tiny

from kvcore.engine.torch import Composition, Decoding, Engine, ModelError, Runner
from kvcore.engine.torch.extractor import Extractor

PROMPTS = [[1, 2, 3] * 5, [4, 5] * 4]


def check(runner):
    """With a new engine, which has no cache. Returns the first logits."""
    engine = Watched(runner, token_budget=7)
    engine.generate(PROMPTS, Decoding(max_tokens=3))
    engine.check_logits(runner.model.eval(), 3e-4)
    return engine.logits[0][1]


def lora():
    return peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)


def replace_weights(model):
    model.load_state_dict({name: -w for name, w in model.state_dict().items()}, assign=True)


def stretch_rope(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq / 4


def add_adapter(model):
    model.add_adapter(lora())


def add_hook(model):
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + 1)


@pytest.mark.parametrize("kind", ["llama", "bamba"])
@pytest.mark.parametrize("change", [replace_weights, stretch_rope, add_adapter, add_hook])
def test_a_change_is_followed_on_the_same_pool(kind, change):
    runner = poisoned(tiny(kind), 128, 4)
    before, pool = check(runner), runner.pool
    change(runner.model)
    runner.refresh()
    assert not torch.allclose(check(runner), before, atol=0.01)
    assert runner.pool is pool


def test_an_adapter_is_followed_off_and_on_again():
    runner = poisoned(peft.get_peft_model(tiny(), lora()), 128, 4)
    adapted = check(runner)
    with runner.model.disable_adapter():
        runner.refresh()
        assert not torch.allclose(check(runner), adapted, atol=0.01)
    runner.refresh()
    assert torch.equal(check(runner), adapted)


def test_documents_move_by_the_new_frequencies():
    runner = poisoned(tiny(), 64, 4)
    stretch_rope(runner.model)
    runner.refresh()
    parts = Composition(prefix=[1, 2, 3], documents=PROMPTS, prompt=[6])
    check_moved_kv(Engine(runner), runner.model, parts, 3e-4)


@pytest.mark.parametrize("target", [torch.bfloat16, "meta"])
def test_a_model_that_no_longer_fits_the_pool_is_refused(target):
    runner = Runner(tiny(), 8)
    runner.model.to(target)
    with pytest.raises(ModelError, match="no longer fits the pool"):
        runner.refresh()


@pytest.mark.parametrize("change", [replace_weights, stretch_rope])
def test_an_extractor_that_has_the_old_tensors_is_refused(change):
    model = tiny()
    runner = Runner(model, 8, extractor=Extractor(model, 4))
    change(model)
    with pytest.raises(ModelError, match="another model's"):
        runner.refresh()


def test_an_extractor_with_new_weights_gets_a_new_identity():
    model = tiny()
    runner = Runner(model, 8, extractor=Extractor(model, 4))
    before = runner.extractor.identity
    runner.extractor.weights["token"] += 1
    runner.refresh()
    assert runner.extractor.identity != before

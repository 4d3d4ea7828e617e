"""Small models with the fields of each family's published `config.json`, and with what model cards
tell users to add. Only the sizes are changed."""

import json

import pytest
import torch
import transformers
from dense_composition import check_moved_kv
from safetensors.torch import load_file, save_file
from watched_engine import LLAMA, MAMBA, SHARED, VISION, VOCAB, Watched, plain, poisoned, tiny

import kvcore
from kvcore.engine.hf import CachedGenerator
from kvcore.engine.torch import Composition, Decoding, Engine, ModelError, Runner
from kvcore.engine.torch.extractor import Extractor
from kvcore.engine.torch.loading import load_model, load_spec
from kvcore.engine.torch.models import MODEL_TYPES
from kvcore.policy import SinkWindow

STATED = 32
COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SMALL = {**LLAMA, **COMMON, "max_position_embeddings": STATED}
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
PROMPT = [(i * i + i // 3) % VOCAB for i in range(200)]


def family(kind, **fields):
    return {"model_type": kind, **SMALL, **fields}


def wrapped(kind, text, vision, **fields):
    return {"model_type": kind, "text_config": text, "vision_config": vision, **fields}


def qwen3_5(kind, rope=(), tied=False, **fields):
    positions = {"mrope_interleaved": True, "mrope_section": [1, 1, 0], "rope_type": "default"}
    text = family(
        f"{kind}_text",
        **DELTA,
        **fields,
        attn_output_gate=True,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
        tie_word_embeddings=tied,
        rope_parameters=positions | {"rope_theta": 1e7, "partial_rotary_factor": 0.25} | dict(rope),
    )
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"model_type": kind, "out_hidden_size": 16, "num_position_embeddings": 4}
    return wrapped(kind, text, vision, tie_word_embeddings=tied)


DELTA = {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
}
QWEN = {"rope_theta": 1e6, "use_sliding_window": False, "max_window_layers": 1}
GEMMA = {"sliding_window": 6, "query_pre_attn_scalar": 12, "cache_implementation": "hybrid"}
GEMMA3 = family("gemma3_text", **GEMMA, sliding_window_pattern=2, rope_local_base_freq=1e4)
FALCON = family(
    "falcon_h1",
    **MAMBA,
    mamba_d_ssm=32,
    attention_out_multiplier=0.9375,
    embedding_multiplier=5.657,
    key_multiplier=0.39,
    lm_head_multiplier=0.039,
    mlp_multipliers=[0.88, 0.59],
    ssm_in_multiplier=1.25,
    ssm_multipliers=[0.35, 0.25, 0.35, 0.5, 0.35],
    ssm_out_multiplier=0.24,
    mamba_norm_before_gate=False,
    rope_theta=1e11,
)
GRANITE = family(
    "granitemoehybrid",
    **MAMBA,
    attention_multiplier=0.0078125,
    embedding_multiplier=12,
    logits_scaling=6,
    residual_multiplier=0.22,
    shared_intermediate_size=8,
    tie_word_embeddings=True,
    layer_types=["mamba", "attention"],
    position_embedding_type="nope",
    num_local_experts=3,
)
LFM2 = family("lfm2", full_attn_idxs=[1], block_ff_dim=24, block_multiple_of=8)
ENCODER = {**VISION, "num_hidden_layers": 1}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **YARN}

# The entries of each file, and the longest sequence.
FILES = {
    "GPT-2": (
        {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32} | COMMON,
        32,
    ),
    "Llama 3.2": (
        family("llama", rope_theta=5e5, rope_scaling=LLAMA3, tie_word_embeddings=True),
        32,
    ),
    "Vicuna 16K": (family("llama", rope_scaling={"type": "linear", "factor": 2.0}), 64),
    "Llama, dynamic": (family("llama", rope_scaling={"type": "dynamic", "factor": 2.0}), 32),
    "Mistral 0.1": (family("mistral", sliding_window=6), 32),
    "Mistral 0.3": (family("mistral", sliding_window=None, rope_theta=1e6), 32),
    "Mistral Small 3.1": (
        wrapped(
            "mistral3",
            family("mistral", sliding_window=None, rope_theta=1e9),
            ENCODER | {"model_type": "pixtral", "head_dim": 4, "patch_size": 14},
            tie_word_embeddings=False,
        ),
        32,
    ),
    "LLaVA 1.5": (
        wrapped("llava", family("llama"), ENCODER | {"model_type": "clip_vision_model"}),
        32,
    ),
    "Ministral": (
        family("mistral", sliding_window=6, layer_types=["full_attention", "sliding_attention"]),
        32,
    ),
    "Qwen2.5, YaRN": (
        family("qwen2", **QWEN, sliding_window=32, rope_scaling={"type": "yarn", **YARN}),
        64,
    ),
    "Qwen2.5, YaRN beyond its window": (
        family("qwen2", **QWEN, sliding_window=32, rope_scaling={"type": "yarn", **YARN})
        | {"use_sliding_window": True},
        64,
    ),
    "Qwen3, YaRN": (family("qwen3", **QWEN, rope_scaling={"rope_type": "yarn", **YARN}), 64),
    "Phi-2": (family("phi", head_dim=20, partial_rotary_factor=0.4, resid_pdrop=0.1), 32),
    "GLM-4": (family("glm", partial_rotary_factor=0.5, attention_bias=True), 32),
    "Gemma 2": (
        family("gemma2", **GEMMA, attn_logit_softcapping=50.0, final_logit_softcapping=30.0),
        32,
    ),
    "Gemma 3 1B": (GEMMA3, 32),
    "Gemma 3 4B": (
        wrapped(
            "gemma3",
            GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            ENCODER | {"model_type": "siglip_vision_model"},
            mm_tokens_per_image=4,
        ),
        32,
    ),
    "Bamba": (family("bamba", **MAMBA, attn_layer_indices=[1], attn_rotary_emb=4), 32),
    "Falcon-H1 0.5B": (FALCON, 32),
    "Falcon-H1 34B": (FALCON | {"mamba_rms_norm": True, "mamba_n_groups": 2}, 32),
    "Granite 4 H Tiny": (GRANITE, 32),
    "Granite 4 H Micro": (GRANITE | DENSE, 32),
    "Granite 4 Micro": (
        GRANITE | DENSE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
        32,
    ),
    "LFM2": (LFM2, 32),
    "LFM2-VL": (
        wrapped(
            "lfm2_vl",
            LFM2,
            ENCODER | {"model_type": "siglip2_vision_model"},
            projector_hidden_size=8,
        ),
        32,
    ),
    "Qwen3-Next, YaRN": (
        family("qwen3_next", **DELTA, **SHARED, rope_scaling={"rope_type": "yarn", **YARN})
        | {"partial_rotary_factor": 0.25, "rope_theta": 1e7, "use_sliding_window": False},
        64,
    ),
    "Qwen3.5 2B": (qwen3_5("qwen3_5", tied=True), 32),
    "Qwen3.5 35B, YaRN": (qwen3_5("qwen3_5_moe", {"rope_type": "yarn", **YARN}, **SHARED), 64),
}


def publish(name, folder):
    """Saves a checkpoint, and returns it as the class that its publisher saved."""
    text = json.dumps(FILES[name][0])
    (folder / "config.json").write_text(text)
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = "ImageTextToText" if config.sub_configs else "CausalLM"
    torch.manual_seed(0)
    # Only the eager attention applies every field.
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(
        config, attn_implementation="eager"
    )
    for weight in model.parameters():  # biases and norms too, which start as 0 and 1
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)
    return model.eval()


def test_every_listed_type_has_a_file():
    files = [entries for entries, _ in FILES.values()]
    types = {
        level["model_type"] for each in files for level in (each, each.get("text_config", each))
    }
    assert types | {"ministral"} == set(MODEL_TYPES)  # its file says mistral


@pytest.mark.parametrize("name", FILES)
def test_a_checkpoint_gives_the_logits_of_transformers_up_to_its_limit(name, tmp_path):
    model, limit = publish(name, tmp_path), FILES[name][1]
    assert load_spec(str(tmp_path)).max_positions == limit
    prompts = [PROMPT[: limit - 3], [0, 5, 0]]
    expected = [plain(model, prompt, 4, cache_implementation="dynamic") for prompt in prompts]
    for each in (model, load_model(str(tmp_path))):
        engine = Watched(poisoned(each, 256, 4, checkpoint=16), token_budget=24)
        assert [r.answers for r in engine.generate(prompts, Decoding(max_tokens=4))] == expected
        engine.check_logits(model, 2e-4)
    with pytest.raises(kvcore.ArgumentError, match=f"the model's {limit} positions"):
        engine.submit(prompts[0], Decoding(max_tokens=5))


@pytest.mark.parametrize(
    "name", ["Vicuna 16K", "Qwen2.5, YaRN", "Phi-2", "GLM-4", "Mistral Small 3.1"]
)
def test_documents_move_anywhere_within_the_limit(name, tmp_path):
    model, limit = publish(name, tmp_path), FILES[name][1]
    parts = Composition(prefix=PROMPT[: limit - 12], documents=[PROMPT[5:14]], prompt=[3])
    assert check_moved_kv(Engine(poisoned(model, 64, 4)), model, parts, 2e-4).approximate


def test_an_extractor_takes_documents_up_to_the_limit_of_yarn(tmp_path):
    extractor = Extractor(publish("Qwen3, YaRN", tmp_path), 4)
    assert extractor.extract(PROMPT[:64]).shape[2] == 16
    with pytest.raises(kvcore.ArgumentError, match="1 to 64 ids"):
        extractor.extract(PROMPT[:65])


def test_an_extractor_takes_the_text_model_of_a_wrapper(tmp_path):
    model = publish("Mistral Small 3.1", tmp_path)
    text = transformers.MistralForCausalLM(model.config.text_config)
    text.model = model.get_decoder()
    assert torch.equal(*(Extractor(each, 4).extract(PROMPT[:9]) for each in (model, text)))


def test_a_wrapper_of_an_unlisted_text_model_is_refused(tmp_path):
    entries = wrapped("llava", family("olmo2"), ENCODER | {"model_type": "clip_vision_model"})
    (tmp_path / "config.json").write_text(json.dumps(entries))
    with pytest.raises(ModelError, match="its text model's type is olmo2"):
        load_spec(str(tmp_path))


def test_dynamic_rope_never_grows(tmp_path):
    model, fresh = publish("Llama, dynamic", tmp_path), load_model(str(tmp_path))
    model(torch.tensor([PROMPT]))  # transformers keeps this length's frequencies
    pools = []
    for each in (model, fresh):
        runner = Runner(each, 16, 4)
        runner.pool.zero_()
        Engine(runner).generate([PROMPT[:40]], Decoding(max_tokens=1, context=SinkWindow(32)))
        pools.append(runner.pool)
    torch.testing.assert_close(*pools)

    manager = kvcore.BlockManager(16, 4)
    step = manager.step()
    step.add(manager.admit(PROMPT[:33]), 33)
    with pytest.raises(kvcore.ArgumentError, match="dynamic RoPE changes all KV"):
        runner.forward(step.tables())


@pytest.mark.parametrize(
    ("name", "reason"), [("Gemma 3 4B", "sliding-window"), ("Qwen3.5 2B", "recurrent")]
)
def test_the_cached_generator_sends_a_wrapped_model_to_the_engine(name, reason, tmp_path):
    with pytest.raises(kvcore.ArgumentError, match=f"{reason}.*Engine"):
        CachedGenerator(publish(name, tmp_path))


def test_quantized_weights_whose_scales_would_be_ignored_are_refused(tmp_path):
    publish("Qwen3, YaRN", tmp_path)
    path, name = tmp_path / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
    tensors = load_file(path)
    tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
    save_file(tensors | {f"{name}_scale": torch.tensor(1 / 64)}, path, {"format": "pt"})
    with pytest.raises(ModelError, match=r"quantized.*up_proj\.weight_scale"):
        load_model(str(tmp_path))


@pytest.mark.parametrize(("kind", "path"), [("llama", ""), ("bamba", "model.layers.0")])
def test_a_forward_that_goes_round_the_pool_is_refused(kind, path):
    model = tiny(kind)
    module = model.get_submodule(path)
    own = module.forward
    # As after torch.compile, a copy of the module calls the original's code.
    module.forward = lambda *args, paged_attention=None, **kwargs: own(*args, **kwargs)
    with pytest.raises(ModelError, match="must each use the pool once"):
        Engine(Runner(model, 64, 4)).generate([[1, 2, 3]])

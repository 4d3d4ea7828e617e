import copy
import json
import random

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from watched_engine import VOCAB, tiny

from kvcore.engine.torch import Composition, Decoding, Engine, ModelError, Runner, model_identity
from kvcore.engine.torch.extractor import Example, Extractor, Recipe, Training, tensor_file
from kvcore.engine.torch.extractor.decoder import Decoder
from kvcore.engine.torch.extractor.examples import answer_logits
from kvcore.errors import ArgumentError, StateError

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
MODELS = [
    ("llama", {}),
    ("llama", {"rope_parameters": YARN, "attention_bias": True}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {}),
    ("qwen3", {}),
]


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def examples(count=5):
    return [
        Example(
            tokens(i % 3, i),
            [tokens(3 + 5 * j + i, 10 * i + j) for j in range(1 + i % 3)],
            tokens(2, i + 100),
            tokens(1 + i % 4, i + 200),
        )
        for i in range(count)
    ]


def disturbed(model, ratio=4):
    """An extractor whose projections differ from the model's."""
    extractor, noise = Extractor(model, ratio), torch.Generator().manual_seed(1)
    for weight in extractor.weights.values():
        weight += 0.3 * torch.randn(weight.shape, generator=noise)
    return extractor


def train(training, steps):
    return [training.step() for _ in range(steps)]


def by_the_method(model, extractor, document):
    """Transformers' own forward pass over the tokens and then the slots, under the full mask."""
    model, length, ratio = copy.deepcopy(model), len(document), extractor.ratio
    slots = -(-length // ratio)
    mask = torch.ones(length + slots, length + slots).tril().bool()
    for i in range(slots):
        own = [j < ratio or i * ratio <= j < (i + 1) * ratio for j in range(length)]
        mask[length + i] = torch.tensor(own + [j < i for j in range(slots)])
    seen = {}

    def swap(name):
        def hook(module, inputs, output):
            weight, bias = (extractor.weights.get(f"{name}.{part}") for part in ("weight", "bias"))
            output[:, length:] = torch.nn.functional.linear(inputs[0][:, length:], weight, bias)
            seen[name] = output[:, length:].unflatten(-1, (-1, 8))

        return hook

    for number, layer in enumerate(model.model.layers):
        for name in ("q_proj", "k_proj", "v_proj"):
            getattr(layer.self_attn, name).register_forward_hook(swap(f"{number}.{name}"))
    places = [min((i + 1) * ratio, length) - 1 for i in range(slots)]
    embedded = model.get_input_embeddings()(torch.tensor(document))
    inputs = torch.cat([embedded, extractor.weights["token"].expand(slots, -1)])[None]
    positions = torch.tensor([[*range(length), *places]])
    model(inputs_embeds=inputs, position_ids=positions, attention_mask=mask[None, None])
    angles, layers = model.model.rotary_emb(inputs, positions[:, length:]), []
    for number, layer in enumerate(model.model.layers):
        keys = getattr(layer.self_attn, "k_norm", lambda k: k)(seen[f"{number}.k_proj"])
        keys = apply_rotary_pos_emb(keys, keys, *angles, unsqueeze_dim=2)[1]
        layers.append(torch.cat([keys, seen[f"{number}.v_proj"]]))
    return torch.stack(layers), places


@pytest.mark.parametrize(("kind", "options"), MODELS)
@torch.no_grad()
def test_extraction_is_the_models_forward_pass_under_the_methods_mask(kind, options):
    model = tiny(kind, num_hidden_layers=3, **options)
    for ratio, length in [(4, 1), (4, 16), (4, 19), (8, 25), (16, 5), (16, 50)]:
        extractor, document = disturbed(model, ratio), tokens(length)
        expected, places = by_the_method(model, extractor, document)
        torch.testing.assert_close(extractor.extract(document), expected, atol=1e-4, rtol=1e-4)
        assert extractor.positions(length).tolist() == places
        assert extractor.positions(length).dtype == np.int32


@pytest.mark.parametrize(("kind", "options"), MODELS)
@torch.no_grad()
def test_with_every_token_recomputed_the_answer_has_the_models_logits(kind, options):
    model, expected = tiny(kind, **options), []
    for each in examples():
        row = [*each.prefix, *(t for d in each.documents for t in d), *each.prompt, *each.answer]
        expected.append(model(torch.tensor([row])).logits[0, -len(each.answer) - 1 : -1])
    decoder = Decoder(model)
    logits, targets = answer_logits(decoder, examples(), decoder.alone, boundary=99)
    torch.testing.assert_close(logits, torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert targets.tolist() == [token for each in examples() for token in each.answer]


@torch.no_grad()
def test_a_follow_up_is_scored_as_if_all_before_it_were_its_prompt():
    extractor, start = disturbed(tiny()), ([1], [tokens(9), tokens(6, 1)])
    joined = [Example(*start, [2, 3], [4], [([5, 6], [7, 8])])]
    apart = [Example(*start, [2, 3], [4]), Example(*start, [2, 3, 4, 5, 6], [7, 8])]
    ours, theirs = (
        answer_logits(extractor.decoder, e, extractor.compress) for e in (joined, apart)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("compressed", "boundary"), [(False, 0), (False, 2), (True, 0), (True, 5)])
def test_training_sees_what_the_engine_computes(compressed, boundary):
    model = tiny(num_hidden_layers=3)
    extractor = disturbed(model)
    compress = extractor.compress if compressed else extractor.decoder.alone
    with Engine(Runner(model, 64, 4, extractor=extractor if compressed else None)) as engine:
        for row in examples():
            parts = Composition(prefix=row.prefix, documents=row.documents, prompt=row.prompt)
            (request,) = engine.generate([parts], Decoding(max_tokens=8, recompute=boundary))
            answered = Example(row.prefix, row.documents, row.prompt, request.answers[0])
            logits, targets = answer_logits(extractor.decoder, [answered], compress, boundary)
            assert logits.argmax(1).tolist() == targets.tolist()


@torch.no_grad()
def test_padding_and_shared_documents_change_no_answer():
    extractor, rows = disturbed(tiny(num_hidden_layers=3)), examples()
    rows.append(Example([], [rows[2].documents[1]] * 2, [1], [2]))
    apart = [answer_logits(extractor.decoder, [row], extractor.compress)[0] for row in rows]
    together, _ = answer_logits(extractor.decoder, rows, extractor.compress)
    torch.testing.assert_close(together, torch.cat(apart), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_training_lowers_the_loss_and_leaves_the_model_as_it_was(optimizer):
    model, prompt = tiny(), torch.tensor([tokens(20)])
    identity, logits = model_identity(model), model(prompt).logits
    extractor = Extractor(model, 4)
    untrained, before = extractor.identity, extractor.extract(tokens(9))
    losses = train(Training(extractor, examples(), Recipe(40, 5, 0.03, 0, optimizer)), 40)
    after = extractor.extract(tokens(9))

    assert losses[-1] < 0.7 * losses[0]
    assert extractor.identity != untrained and not torch.equal(before, after)
    assert not after.requires_grad
    assert model_identity(model) == identity and torch.equal(model(prompt).logits, logits)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_muon_steps_about_as_far_as_the_rate_in_its_strongest_direction():
    extractor = Extractor(tiny(), 4)
    weight = extractor.weights["0.v_proj.weight"]
    before = weight.clone()
    Training(extractor, examples(), Recipe(2, 5, 0.01, 0, "muon")).step()
    longest = torch.linalg.matrix_norm(weight - before, 2).item()
    assert longest == pytest.approx(0.01 * 0.2 * max(weight.shape) ** 0.5, rel=0.35)


@pytest.mark.parametrize(
    ("dtype", "optimizer"), [(torch.float32, "muon"), (torch.bfloat16, "adam")]
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, dtype, optimizer):
    model, recipe = tiny("qwen2").to(dtype), Recipe(7, 3, 0.01, 0, optimizer)
    whole, first, second = (Training(Extractor(model, 8), examples(), recipe) for _ in range(3))
    losses = train(first, 3)
    first.save(tmp_path / "c")
    second.resume(tmp_path / "c")
    assert losses + train(second, 4) == train(whole, 7)
    assert second.extractor.identity == whole.extractor.identity
    with pytest.raises(StateError, match="all 7 steps"):
        second.step()


def test_the_checkpoint_of_another_run_is_refused(tmp_path):
    model, other = tiny(), tiny()
    other.model.layers[1].mlp.up_proj.weight.data += 1
    Training(Extractor(model, 4), examples(), Recipe()).save(tmp_path / "c")
    for cause, training in {
        r"ratio \(4, not 8\)": Training(Extractor(model, 8), examples(), Recipe()),
        r"seed \(0, not 1\)": Training(Extractor(model, 4), examples(), Recipe(seed=1)),
        "set of examples": Training(Extractor(model, 4), examples(4), Recipe()),
        "model": Training(Extractor(other, 4), examples(), Recipe()),
    }.items():
        with pytest.raises(ArgumentError, match=f"another {cause};"):
            training.resume(tmp_path / "c")


def test_a_step_that_is_not_finite_changes_nothing():
    model = tiny()
    model.lm_head.weight.data[0, 0] = torch.nan
    training = Training(Extractor(model, 4), examples(), Recipe())
    with pytest.raises(StateError, match="not finite at step 1"):
        training.step()
    assert training.extractor.identity == Extractor(model, 4).identity


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_saved_extractor_loads_beside_its_model_in_any_dtype(tmp_path, dtype):
    saved = disturbed(tiny(), 8)
    saved.save(tmp_path / "e")
    loaded = Extractor.load(tmp_path / "e", tiny().to(dtype))
    assert (loaded.ratio, loaded.identity) == (8, saved.identity)
    assert loaded.identity != disturbed(tiny(), 4).identity
    kv = loaded.extract(np.array(tokens(20), np.int32))
    assert (kv.dtype, kv.shape) == (dtype, (2, 2, 3, 2, 8))
    assert dtype != torch.float32 or torch.equal(kv, saved.extract(tokens(20)))
    assert [path.name for path in tmp_path.iterdir()] == ["e"]


def test_version_1_of_the_format_stays_as_it_is(tmp_path):
    model = tiny(num_hidden_layers=1)
    for weight in (*model.parameters(), model.model.rotary_emb.inv_freq):
        weight.data.copy_(torch.arange(weight.numel()).view_as(weight))
    model.get_input_embeddings().weight.data[:] = torch.arange(16)
    Extractor(model, 4).save(tmp_path / "e")
    with safe_open(tmp_path / "e", "pt") as file:
        assert file.metadata() == {
            "format": "kvcore-extractor",
            "version": "1",
            "ratio": "4",
            "sha256": "0b9551da45b0c1ffdd7602944c7b37361ec6ab5d359bc2bd7b914259c12d652f",
        }


def test_an_extractor_for_another_model_is_refused(tmp_path):
    Extractor(tiny(), 4).save(tmp_path / "e")
    tuned = tiny()
    tuned.model.layers[1].mlp.down_proj.weight.data += 0.001
    stretched = tiny(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    for model in (tuned, stretched, tiny(num_hidden_layers=3), tiny("qwen2")):
        with pytest.raises(ModelError, match="trained for another model"):
            Extractor.load(tmp_path / "e", model)


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    model, path = tiny(), tmp_path / "e"
    Extractor(model, 4).save(path)
    good = path.read_bytes()
    save_file(load_file(path), tmp_path / "plain")
    header = json.dumps({"a": 1}).encode()
    for content, cause in [
        (b"", "cut short"),
        (good[:-1], "cut short"),
        (len(header).to_bytes(8, "little") + header, "not a safetensors file"),
        (good[:-1] + bytes([good[-1] ^ 1]), "checksum"),
        (good.replace(b'"ratio":"4"', b'"ratio":"8"'), "checksum"),
        (good.replace(b'"F32"', b'"I32"', 1), "checksum"),
        (good.replace(b'"version":"1"', b'"version":"2"'), "version '2'"),
        ((tmp_path / "plain").read_bytes(), "another kind"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ArgumentError, match=cause):
            Extractor.load(path, model)
    for path, cause in [(tmp_path / "none", "No such file"), (tmp_path, "directory")]:
        with pytest.raises(ArgumentError, match=cause):
            Extractor.load(path, model)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "e").write_bytes(b"old")
    monkeypatch.setattr(tensor_file, "save_file", full)
    with pytest.raises(ArgumentError, match="No space left"):
        Extractor(tiny(), 4).save(tmp_path / "e")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gpt2", {}, "cannot be moved"),
        ("llama", {"rope_parameters": {**YARN, "rope_type": "dynamic"}}, "depend on the length"),
        ("gemma2", {}, "other layers than Llama"),
        ("mistral", {"sliding_window": 6}, "do not see whole documents"),
    ],
)
def test_other_models_are_refused_with_the_reason(kind, options, reason):
    with pytest.raises(ModelError, match=reason):
        Extractor(tiny(kind, **options), 4)


def test_bad_ratios_and_documents_are_refused():
    with pytest.raises(ArgumentError, match="ratio is 5; use 4, 8 or 16"):
        Extractor(tiny(), 5)
    extractor = Extractor(tiny(), 4)
    for document in ([], [[1]], [0] * 257, [VOCAB], [-1], [0.5], "text"):
        with pytest.raises(ArgumentError, match="document's tokens"):
            extractor.extract(document)

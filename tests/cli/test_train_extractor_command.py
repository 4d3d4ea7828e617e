import json
import os
import signal
from pathlib import Path

import pytest
import transformers
from click.testing import CliRunner
from safetensors import safe_open

from kvcore.cli import main
from kvcore.engine.torch.extractor import Example, Extractor, Recipe, Training
from kvcore.engine.torch.loading import load_model

ROWS = [
    {
        "documents": ["k0 v0 w0 w1 w2", "k1 v1"],
        "prompt": "k1",
        "answer": "v1",
        "follow_ups": [{"prompt": "k0", "answer": "v0"}],
    },
    {"prefix": "w3", "documents": ["w0 k2 v2"], "prompt": "w1 k2", "answer": "v2 </s>"},
]
EXAMPLES = [
    Example([1], [[3, 67, 99, 100, 101], [4, 68]], [4], [68, 2], [([3], [67, 2])]),
    Example([1, 102], [[99, 5, 69]], [100, 5], [69, 2]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        from bench.extractor import lookup
    lookup.train_base(path, steps=2)
    transformers.AutoTokenizer.from_pretrained(path, eos_token="</s>").save_pretrained(path)
    return path


@pytest.fixture
def train(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*options, rows=ROWS):
        files = ["--model", str(folder), "--examples", "-", "--output", "out"]
        arguments = ["train-extractor", *files, "--steps", "5", "--batch-size", "1", *options]
        return CliRunner().invoke(main, arguments, "\n".join(map(json.dumps, rows)))

    return run


@pytest.fixture(scope="module")
def unbroken(folder):
    training = Training(Extractor(load_model(folder), 4), EXAMPLES, Recipe(5, 1))
    for _ in range(5):
        training.step()
    return training.extractor.identity


def trained(folder):
    assert os.listdir() == ["out"]
    return Extractor.load("out", load_model(folder)).identity


def before_step(monkeypatch, number, action):
    step = Training.step

    def hooked(self):
        if self.done + 1 == number:
            monkeypatch.setattr(Training, "step", step)
            action()
        return step(self)

    monkeypatch.setattr(Training, "step", hooked)


def test_it_trains_on_the_engines_layout_with_one_end_token(train, folder, unbroken):
    result = train(rows=[{**row, "id": 1} for row in ROWS])
    assert (result.exit_code, result.stdout) == (0, "Wrote out\n")
    assert "step 5 of 5: loss " in result.stderr and 'ignored: "id"\n' in result.stderr
    assert trained(folder) == unbroken


@pytest.mark.parametrize(
    ("signals", "saved"), [([signal.SIGINT], 3), ([signal.SIGTERM], 3), ([signal.SIGINT] * 2, 2)]
)
def test_a_stopped_run_resumes_to_the_same_weights(
    train, folder, unbroken, monkeypatch, request, signals, saved
):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    before_step(monkeypatch, 3, lambda: [signal.raise_signal(number) for number in signals])
    assert train("--save-every", "2").exit_code == 130
    assert os.listdir() == ["out.checkpoint"]
    with safe_open("out.checkpoint", "pt") as file:
        assert file.metadata()["done"] == str(saved)
    assert "another number of steps (5, not 6)" in train("--steps", "6").stderr
    assert f"after step {saved}" in train().stderr
    assert trained(folder) == unbroken
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": None}, 'no "answer"'),
        ({"answer": 42}, '"answer" must be a string'),
        ({"answer": ""}, "the answer has no tokens"),
        ({"follow_ups": ["k0"]}, "must be a list of objects"),
        ({"follow_ups": [{"prompt": "k0"}]}, '"answer" of follow-up 1 must be a string'),
        ({"documents": []}, 'no "documents"'),
        ({"documents": ["w0 " * 300]}, "exceed the model's 256 positions"),
    ],
)
def test_a_bad_row_is_named_in_one_line(train, change, cause):
    result = train(rows=[ROWS[0], {**ROWS[0], **change}])
    assert result.exit_code == 2 and result.stderr.count("\n") == 1
    assert "line 2" in result.stderr and cause in result.stderr
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--output", "old"], "'old' exists"),
        (["--output", "none/out"], "cannot write the extractor"),
        (["--output", "new"], "damaged or not a safetensors file; delete it"),
        (["--learning-rate", "nan"], "the learning rate is nan"),
        (["--model", "gpt2"], "cannot be moved"),
    ],
)
def test_bad_options_are_refused_and_no_file_is_lost(train, tmp_path, options, cause):
    transformers.GPT2Config().save_pretrained("gpt2")
    kept = [tmp_path / "old", tmp_path / "new.checkpoint"]
    for path in kept:
        path.write_text("mine")
    result = train(*options)
    assert result.exit_code == 2 and result.stderr.count("\n") == 1 and cause in result.stderr
    assert [path.read_text() for path in kept] == ["mine"] * 2

"""`python -m bench.extractor`, with a few steps of everything."""

import importlib
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from kvcore.engine.torch.extractor import Extractor
from kvcore.engine.torch.loading import load_model


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("bench.extractor.__main__")


def test_it_trains_compares_and_agrees_with_the_engine(bench, tmp_path):
    sizes = ["--base-steps=2", "--steps=1", "--questions=4", f"--threads={torch.get_num_threads()}"]
    result = CliRunner().invoke(bench.main, [f"--work={tmp_path}", *sizes], catch_exceptions=False)
    assert result.stdout.count("  1 of 1\n") == 6 and result.stdout.count("mean pooling") == 3

    extractor = Extractor(load_model(tmp_path / "lookup-2" / "base"), 4)
    documents = [[3, 4, 5, 6, 7, 8], list(range(3, 16))]
    (pooled, positions), (whole, _) = (
        compress(documents)
        for compress in (bench.methods.pooling(extractor), extractor.decoder.alone)
    )
    assert positions.tolist() == [[3, 5, -1, -1], [3, 7, 11, 12]]
    for means, heads in zip(pooled[-1], whole[-1], strict=True):
        torch.testing.assert_close(means[0, 1], heads[0, 4:6].mean(0))
        torch.testing.assert_close(means[1, 2], heads[1, 8:12].mean(0))

"""After an exception at any line, an engine gives right tokens, and `close` returns."""

import itertools
import os

import pytest
from dict_tier import DictBackend, DictTier
from interrupts import at_each_line
from watched_engine import plain, poisoned, tiny

import kvcore
from kvcore.engine.torch import Decoding, Engine
from kvcore.storage import DiskTier, MemoryTier

PROMPTS = [[1, 2, 3] * 3, [4, 5] * 5]

FILES = [f"engine/torch/{name}.py" for name in ("engine", "model_watch", "sampling", "beams")]
RENAMING = ["storage/storage.py", "storage/drop_relay.py"]


@pytest.mark.parametrize(
    ("kind", "blocks", "overlap", "decoding", "files"),
    [
        ("llama", 5, False, Decoding(max_tokens=3, beams=2), FILES),
        ("llama", 5, True, Decoding(max_tokens=3, n=2), [*FILES, "workers.py"]),
        (
            "lfm2",
            24,
            False,
            Decoding(max_tokens=3),
            ["engine/scheduler.py", "engine/features/groups.py", "engine/torch/runner.py"],
        ),
    ],
    ids=["beams", "overlap", "states"],
)
def test_an_exception_at_each_line_of_the_engine(kind, blocks, overlap, decoding, files):
    model = tiny(kind)
    runner, right = poisoned(model, blocks, 4), [plain(model, prompt, 2) for prompt in PROMPTS]

    def trial(hazard):
        runner.pool.fill_(float("nan"))
        engine = Engine(runner, tiers=[MemoryTier(blocks=64)], overlap=overlap, token_budget=8)
        with hazard:
            engine.generate(PROMPTS, decoding)
        requests = engine.generate(PROMPTS, Decoding(max_tokens=2))
        assert engine.manager.stats().sequences == 0
        engine.close()
        engine.manager.check()
        return [request.answers for request in requests] == right

    results = at_each_line(files, trial, visits=[0.5])
    assert results.keys() == {True} and results[True] > 100


@pytest.mark.parametrize("changes_back", [False, True])
def test_an_exception_at_each_line_of_following_a_change(changes_back, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcore.storage.markers.RACE_SECONDS", 0)
    model, folders, right = tiny(), itertools.count(), {}
    runner, weight = poisoned(model, 8, 4), model.model.embed_tokens.weight.data

    def is_right(engine):
        if (sign := bool(weight[0, 0] > 0)) not in right:
            right[sign] = plain(model, PROMPTS[0], 3)
        return engine.generate(PROMPTS[:1], Decoding(max_tokens=3))[0].answers == right[sign]

    def trial(hazard):
        disk = DiskTier(tmp_path / str(next(folders)), identity="model", blocks=16)
        with Engine(runner, tiers=[disk, DictTier(backend=DictBackend())]) as engine:
            results = [is_right(engine)]
            weight.neg_()
            with hazard:
                engine.generate(PROMPTS[:1], Decoding(max_tokens=1))
            for changes in (changes_back, True):
                weight.mul_(-1 if changes else 1)
                results.append(is_right(engine))
        return all(results)

    results = at_each_line([*FILES[:2], *RENAMING], trial, visits=[1])
    assert results.keys() == {True} and len(set(map(str, right.values()))) == 2


def test_an_exception_at_each_line_of_close():
    runner = poisoned(tiny(), 8, 4)

    def trial(hazard):
        engine = Engine(runner, tiers=[MemoryTier(blocks=8)], overlap=True)
        request = engine.submit(PROMPTS[0], Decoding(max_tokens=9))
        engine.step()
        with hazard:
            engine.close()
        engine.close()
        return request.done, request.answers == [], engine.step(), engine.manager.stats().sequences

    assert at_each_line(["engine", "workers.py"], trial).keys() == {(True, True, False, 0)}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"tiers": [MemoryTier(blocks=8)]}])
def test_a_forked_child_is_refused_and_can_close(options):
    with Engine(poisoned(model := tiny(), 8, 4), **options) as engine:
        engine.generate(PROMPTS, Decoding(max_tokens=2))
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(kvcore.StateError, match="after a fork"):
                    engine.generate(PROMPTS)
                engine.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        [request] = engine.generate(PROMPTS[:1], Decoding(max_tokens=2))
        assert request.answers == plain(model, PROMPTS[0], 2)

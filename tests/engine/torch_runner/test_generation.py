import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from watched_engine import VOCAB, Watched, plain, poisoned, tiny

import kvcore
from kvcore.engine.torch import Decoding, Engine, Runner
from kvcore.engine.torch.drafts import look_up

MODEL = tiny()
PROMPT = [1, 2, 3, 1, 2, 3, 1]


def test_samples_depend_on_the_seed_and_not_on_the_schedule():
    def sample(blocks, seed=1, draft_tokens=0, **options):
        engine = Watched(poisoned(MODEL, blocks, 4), **options)
        decoding = Decoding(
            max_tokens=12, n=3, temperature=0.8, seed=seed, draft_tokens=draft_tokens
        )
        requests = engine.generate([PROMPT, PROMPT], decoding)
        engine.check_logits(MODEL, 2e-4)
        return [tuple(answer) for request in requests for answer in request.answers]

    answers = sample(64)
    assert len(set(answers)) == 6
    assert sample(5, overlap=True, token_budget=3) == sample(9, draft_tokens=3) == answers
    assert sample(64, seed=2) != answers


def test_samples_follow_the_softmax_at_that_temperature():
    decoding = Decoding(max_tokens=1, n=3000, temperature=2.0)
    [request] = Engine(Runner(MODEL, 2, 4)).generate([PROMPT], decoding)
    shares = np.bincount(np.ravel(request.answers), minlength=VOCAB) / decoding.n
    expected = (MODEL(torch.tensor([PROMPT])).logits[0, -1] / 2).softmax(0)
    np.testing.assert_allclose(shares, expected.detach(), atol=0.025)


def test_beam_scores_are_those_of_transformers():
    [request] = Engine(Runner(MODEL, 32, 4)).generate(
        [PROMPT], Decoding(max_tokens=5, beams=4, n=4)
    )
    expected = MODEL.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=5,
        num_beams=4,
        num_return_sequences=4,
        output_scores=True,
        return_dict_in_generate=True,
    )
    assert request.scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)


def test_the_next_step_is_planned_while_the_forward_pass_runs():
    engine = Engine(Runner(MODEL, 8, 4), overlap=True)
    request = engine.submit(PROMPT, Decoding(max_tokens=4))
    forward, plan = engine.runner.forward, engine.scheduler.plan
    running, planned = threading.Event(), threading.Event()

    def held_forward(*arguments):
        running.set()
        assert planned.wait(20)
        return forward(*arguments)

    def watched_plan():
        batch = plan()
        if engine.scheduler.counters.steps == 2:
            assert running.wait(20)
            assert batch.step.tables().input_ids.tolist() == [-1]
            planned.set()
        return batch

    engine.runner.forward, engine.scheduler.plan = held_forward, watched_plan
    engine.generate([])
    assert request.answers == plain(MODEL, PROMPT, 4)


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 7, 8, 9, 2, 5, 1, 2], [7, 8, 9, 2]),
        ([2, 7, 2, 8, 9, 6, 5, 2], [8, 9, 6, 5]),
        ([1, 2, 1, 2], [1, 2, 1, 2]),
    ],
)
def test_a_draft_continues_the_longest_and_then_the_latest_match(tokens, draft):
    job = SimpleNamespace(seq=SimpleNamespace(tokens=np.array(tokens)), max_tokens=9)
    assert look_up(job, 4) == draft


def test_an_answer_may_use_the_last_position_and_no_more():
    model = tiny("gpt2", n_positions=10)
    engine = Engine(Runner(model, 8, 4), overlap=True)
    for draft_tokens in (0, 8):
        [request] = engine.generate([PROMPT], Decoding(max_tokens=4, draft_tokens=draft_tokens))
        assert request.answers == plain(model, PROMPT, 4)
    with pytest.raises(kvcore.ArgumentError, match=r"10 positions; .* at most 4 tokens"):
        engine.submit(PROMPT, Decoding(max_tokens=5))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("text", "tokenize it"), ([], "no tokens"), ([VOCAB], "beyond"), ([1] * 40, "the pool has 8")],
)
def test_a_bad_prompt_leaves_none_of_its_batch_queued(prompt, message):
    engine = Engine(Runner(MODEL, 8, 4))
    with pytest.raises(kvcore.Error, match=message):
        engine.generate([PROMPT, prompt], Decoding(max_tokens=2))
    assert not engine.step()


@pytest.mark.parametrize(
    "options",
    [{"n": 0}, {"temperature": np.nan}, {"beams": 2, "n": 3}, {"beams": 2, "draft_tokens": 1}],
)
def test_impossible_decodings_are_refused(options):
    with pytest.raises(kvcore.ArgumentError):
        Decoding(**options)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_engine_goes_on_after_a_failed_pass(overlap, monkeypatch):
    engine, decoding = Engine(poisoned(MODEL, 8, 4), overlap=overlap), Decoding(max_tokens=4)
    lost = engine.submit(PROMPT, decoding)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.runner, "forward", lambda *_: 1 / 0)
        engine.step()
    assert (lost.done, lost.answers, engine.manager.available) == (True, [], 8)
    assert engine.generate([PROMPT], decoding)[0].answers == plain(MODEL, PROMPT, 4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_overlapped_pass_runs_on_the_callers_stream():
    runner, streams = poisoned(tiny().cuda(), 8, 4), []
    forward = runner.forward
    runner.forward = lambda *given: streams.append(torch.cuda.current_stream()) or forward(*given)
    with torch.cuda.stream(own := torch.cuda.Stream()), Engine(runner, overlap=True) as engine:
        engine.generate([[1, 2, 3]], Decoding(max_tokens=2))
    assert set(streams) == {own}

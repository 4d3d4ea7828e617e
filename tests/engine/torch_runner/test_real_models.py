"""Pretrained models give the logits and tokens of plain transformers, whatever the schedule."""

import runpy
from functools import partial
from pathlib import Path

import pytest
from dense_composition import Recorded, check_moved_kv
from watched_engine import Watched, padded_buffers, plain, poisoned, pretrained, until

from kvcore.engine.torch import Composition, Decoding, WorkerRunner
from kvcore.engine.torch.loading import load_model

TOKENS = 10
# GPT-2's logits are near -100, where float32 steps by 8e-6.
ROUNDING = 5e-4
TEXTS = [
    "The cat sat on the mat. The dog sat on the log. The cat",
    "The cat sat on the mat. The dog sat on the log. Later on",
    "One, two, three. One, two, four. One,",
    "Paris is the capital of",
]


class Case:
    def __init__(self, name):
        self.name, (self.model, tokenizer) = name, pretrained(name)
        self.prompts = tokenizer(TEXTS).input_ids
        self.expected = [plain(self.model, prompt, TOKENS)[0] for prompt in self.prompts]

    def check(self, engine, stop=(), **options):
        decoding = Decoding(max_tokens=TOKENS, stop=stop, **options)
        requests = engine.generate(self.prompts, decoding)
        expected = [[until(answer, stop)] * decoding.n for answer in self.expected]
        assert [request.answers for request in requests] == expected
        engine.check_logits(self.model, ROUNDING)
        return requests


@pytest.fixture(
    scope="module", params=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def case(request):
    return Case(request.param)


def test_prefix_hits_chunked_prefill_and_rejected_drafts(case):
    engine = Watched(poisoned(case.model, 64, 4), token_budget=12)
    requests = case.check(engine, draft_tokens=2)
    assert requests[1].hit_tokens == 12
    assert engine.seen["chunks"] and engine.seen["mixed"]
    accepted = sum(request.accepted_tokens for request in requests)
    assert 0 < accepted < sum(request.drafted_tokens for request in requests)


def test_a_pool_so_small_that_partial_eviction_keeps_happening(case):
    engine = Watched(poisoned(case.model, 23, 2))
    case.check(engine, n=2)
    counters = engine.scheduler.counters
    assert counters.preemptions >= 3 and counters.recomputed_tokens
    assert engine.seen["steps that trimmed"] >= 6
    assert counters.over_evicted_blocks == 0


def test_forks_overlap_and_a_late_end_token_in_a_worker_with_padded_buffers(case):
    buffers = padded_buffers(rows=9, slots=80, width=8)
    with WorkerRunner(partial(load_model, case.name), 64, 5) as runner:
        engine = Watched(runner, overlap=True, buffers=buffers)
        case.check(engine, stop=[case.expected[0][4]], n=2)
    assert engine.manager.stats().copied_blocks
    assert engine.seen["unknown"] and engine.seen["voided"]
    assert buffers["slot_mapping"][0] >= 0 and buffers["slot_mapping"][-1] == -1


def test_beam_search_finds_the_beams_of_transformers(case):
    engine = Watched(poisoned(case.model, 16, 4))
    prompt, stop = case.prompts[3], [case.expected[3][3]]
    [request] = engine.generate([prompt], Decoding(max_tokens=6, beams=3, n=3, stop=stop))
    assert request.answers == plain(
        case.model, prompt, 6, stop, num_beams=3, num_return_sequences=3
    )
    assert engine.manager.stats().copied_blocks
    engine.check_logits(case.model, ROUNDING)


def test_documents_move_to_new_positions_and_give_the_logits_of_a_dense_reference():
    model, tokenizer = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    a, b, c, question = tokenizer(TEXTS).input_ids
    engine = Recorded(poisoned(model, 32, 4))
    engine.generate([Composition(documents=[b, c], prompt=question)], Decoding(max_tokens=1))
    parts = Composition(prefix=a, documents=[c, b], prompt=question)
    assert check_moved_kv(engine, model, parts, ROUNDING).hit_tokens == len(b) + len(c)
    del engine.logits[0]
    engine.check_logits(model, ROUNDING)


def test_the_example_reuses_its_system_prompt(capsys):
    pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "generate.py"))
    printed = capsys.readouterr().out
    assert "Paris" in printed and "volcano? (32 of" in printed

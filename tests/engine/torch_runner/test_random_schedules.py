"""Tiny random models, under every mix of features and pools."""

from hypothesis import given, settings
from hypothesis import strategies as st
from watched_engine import Watched, padded_buffers, plain, poisoned, tiny

from kvcore.engine.torch import Decoding
from kvcore.engine.victims import VICTIM_POLICIES

MODELS = {kind: tiny(kind) for kind in ("gpt2", "llama")}
KINDS = [{}, {"draft_tokens": 3}, {"n": 2}, {"n": 3, "draft_tokens": 1}, {"beams": 3, "n": 2}]
REQUESTS = st.tuples(
    st.sampled_from([0, 5, 9]),
    st.lists(st.integers(1, 3), min_size=1, max_size=8),
    st.integers(1, 10),
    st.lists(st.integers(1, 11), max_size=3, unique=True),
    st.sampled_from(KINDS),
    st.integers(0, 3),
)


@settings(max_examples=settings().max_examples // 2)
@given(
    kind=st.sampled_from(list(MODELS)),
    specs=st.lists(REQUESTS, min_size=2, max_size=5),
    block_size=st.integers(1, 5),
    slack=st.sampled_from([0, 1, 3, 30]),
    padded=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "overlap": st.booleans(),
            "token_budget": st.sampled_from([64, 7, 2]),
            "max_running": st.sampled_from([8, 2]),
            "preemption": st.sampled_from(["partial", "whole"]),
            "victim_policy": st.sampled_from(list(VICTIM_POLICIES)),
        }
    ),
)
def test_any_schedule_gives_the_logits_and_tokens_of_transformers(
    kind, specs, block_size, slack, padded, options
):
    model = MODELS[kind]
    longest = max(shared + len(own) + max_tokens - 1 for shared, own, max_tokens, *_ in specs)
    runner = poisoned(model, -(-longest // block_size) + slack, block_size)
    engine = Watched(runner, buffers=padded_buffers(16, 64, 32) if padded else None, **options)
    requests = []
    for shared, own, max_tokens, stop, features, steps in specs:
        prompt = [*range(1, shared + 1), *own]
        decoding = Decoding(max_tokens=max_tokens, stop=stop, **features)
        requests.append((prompt, engine.submit(prompt, decoding)))
        for _ in range(steps):
            engine.step()
    engine.generate([])

    engine.check_logits(model, 2e-4)
    for prompt, request in requests:
        decoding = request.decoding
        n = decoding.n if decoding.beams > 1 else 1
        expected = plain(
            model,
            prompt,
            decoding.max_tokens,
            decoding.stop,
            num_beams=decoding.beams,
            num_return_sequences=n,
        )
        assert request.answers == expected * (decoding.n // n)

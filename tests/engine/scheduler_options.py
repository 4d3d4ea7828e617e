"""The scheduler's options, for Hypothesis to draw."""

from hypothesis import strategies as st

from kvcore.engine.victims import VICTIM_POLICIES

OPTIONS = st.fixed_dictionaries(
    {
        "token_budget": st.sampled_from([64, 7, 1]),
        "max_running": st.sampled_from([8, 3, 1]),
        "preemption": st.sampled_from(["partial", "whole"]),
        "victim_policy": st.sampled_from(list(VICTIM_POLICIES)),
        "prefix_cache": st.booleans(),
    }
)

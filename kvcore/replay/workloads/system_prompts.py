"""A generated workload of system prompts among one-off requests."""

from __future__ import annotations

from dataclasses import replace

from kvcore import Retention
from kvcore.engine.job import check_whole
from kvcore.replay.request import Trace
from kvcore.replay.workloads.draws import Draws

_APPLICATIONS = 40
_MEDIAN_SYSTEM_PROMPT = 1200
_MEDIAN_INPUT = 400
_MEDIAN_ONE_OFF = 2000
_ONE_OFF_SHARE = 0.5
_SYSTEM_PROMPT_PRIORITY = 80
_REQUESTS_PER_SECOND = 4.0


def system_prompts_workload(requests: int = 4000, seed: int = 0, priorities: bool = False) -> Trace:
    """Half the requests put new input after an application's system prompt. The rest share nothing.

    The applications have Zipf popularity. With `priorities`, the same requests ask that their
    system prompt be kept.
    """
    check_whole("requests", requests, least=1)
    draws = Draws(seed)
    system_prompts = draws.documents(_APPLICATIONS, _MEDIAN_SYSTEM_PROMPT)
    callers = draws.zipf(_APPLICATIONS, requests)

    made = []
    for arrival, caller in zip(
        draws.arrivals(requests, _REQUESTS_PER_SECOND), callers, strict=True
    ):
        if draws.random.rand() < _ONE_OFF_SHARE:
            [document] = draws.documents(1, _MEDIAN_ONE_OFF)
            made.append(draws.question(arrival, document, type="one-off"))
            continue
        system_prompt, [document] = system_prompts[caller], draws.documents(1, _MEDIAN_INPUT)
        request = draws.question(arrival, system_prompt, document, type="application")
        if priorities:
            ranges = [(0, len(system_prompt), _SYSTEM_PROMPT_PRIORITY, None)]
            request = replace(request, retention=Retention(ranges=ranges))
        made.append(request)
    name = "system-prompts-prioritized" if priorities else "system-prompts"
    return Trace(f"built-in {name} workload", "generated", made)

"""The options that name the user's classes, and the table that ends a run."""

from __future__ import annotations

import pytest

import kvcore
from bench.micro import allocator_cases, index_cases
from bench.micro.contenders import INTERFACES, Contender
from bench.micro.latency import Result, table
from kvcore.policy.loading import OWN

CASES = {"allocator": allocator_cases.CASES, "index": index_cases.CASES}
CONTENDERS = pytest.StashKey[dict[str, list[Contender]]]()
RESULTS = pytest.StashKey[list[Result]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    for kind in INTERFACES:
        parser.addoption(
            f"--{kind}",
            action="append",
            default=[],
            metavar="CLASS",
            help=f"your own {kind} to time beside kvcore's, as {OWN}; may be repeated",
        )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[RESULTS] = []
    config.stash[CONTENDERS] = {kind: list(each.built_in) for kind, each in INTERFACES.items()}
    for kind, interface in INTERFACES.items():
        for item in config.getoption(kind):
            try:
                config.stash[CONTENDERS][kind].append(interface.load(item))
            except kvcore.ArgumentError as error:
                raise pytest.UsageError(f"--{kind} {item}: {error}") from error


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "contender" not in metafunc.fixturenames:
        return
    kind = metafunc.function.__name__.removeprefix("test_")
    pairs = []
    for case in CASES[kind]:
        for contender in metafunc.config.stash[CONTENDERS][kind]:
            is_able = case.needs is None or case.needs in contender.supports
            if is_able or contender.is_users:
                reason = f"{contender.name} does not list {case.needs!r} in its `supports`"
                skip = pytest.mark.skipif(not is_able, reason=reason)
                name = f"{case.name}-{contender.name}"
                pairs.append(pytest.param(case, contender, id=name, marks=skip))
    metafunc.parametrize(("case", "contender"), pairs)


@pytest.fixture
def results(request: pytest.FixtureRequest) -> list[Result]:
    return request.config.stash[RESULTS]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if config.stash[RESULTS]:
        terminalreporter.section("nanoseconds; the clock's own are taken off each call", "-")
        for line in table(config.stash[RESULTS]):
            terminalreporter.line(line)

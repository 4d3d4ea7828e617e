import os
import uuid

import pytest
from hypothesis import HealthCheck, settings
from valkey_servers import Server, cluster

collect_ignore = ["engines"]  # `make engines` runs them, in an environment of their own

# The same examples on every run. HYPOTHESIS_PROFILE=deep searches longer, and at random.
_shared = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile(
    "quick", max_examples=150, stateful_step_count=60, derandomize=True, **_shared
)
settings.register_profile("deep", max_examples=3000, stateful_step_count=120, **_shared)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption(
        "--only-gpu-skips",
        action="store_true",
        help="fail what is skipped for want of anything else",
    )


def _fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--only-gpu-skips"):
        reason = report.longrepr[2]
        if not reason.endswith(("needs a GPU", "needs a CUDA device")):
            report.outcome, report.longrepr = "failed", f"Only GPU tests may skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path_factory, monkeypatch):
    """Drops that a store has missed are kept there, and must not reach another test."""
    folder = tmp_path_factory.getbasetemp() / "state" / uuid.uuid4().hex
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))


@pytest.fixture
def valkey_server(tmp_path):
    with Server(tmp_path / "valkey") as server:
        yield server


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.fixture
def valkey_cluster(_cluster):
    """Three empty nodes, which the test must leave running."""
    for node in _cluster:
        node.call("FLUSHALL")
    return _cluster

"""Installing kvcore beside an engine changes none of the engine's packages."""

from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def needs(distribution):
    found = map(Requirement, requires(distribution))
    return {
        canonicalize_name(each.name): each.specifier
        for each in found
        if not each.marker or each.marker.evaluate({"extra": ""})
    }


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_kvcore_takes_the_versions_that_the_engine_asks_for(engine):
    ours, theirs = needs("kvcore"), needs(engine)
    assert all(each.operator == ">=" for specifier in ours.values() for each in specifier)
    assert "numpy" in ours.keys() & theirs.keys()
    for name in ours.keys() & theirs.keys():
        for bound in theirs[name]:
            assert bound.operator not in ("==", "<", "<=", "~=") or bound.version in ours[name], (
                name
            )

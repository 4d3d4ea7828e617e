"""Each layer uses only those before it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CPP = [
    "include",
    "containers",
    "alloc",
    "index",
    "manager",
    "router",
    "kernels",
    "capi",
    "bindings",
    "records",
    "disk",
    "record_bindings",
]
# The files of csrc/manager, by the component that they belong to, from the bottom up.
MANAGER = [
    [
        "prompt",
        "capacity",
        "tier",
        "transfers",
        "dormancy",
        "early_blocks",
        "migration",
        "block_pool",
    ],
    ["placement"],
    ["block_table"],
    ["pins", "own_states"],
    ["loss", "token_list", "totals", "step", "landmarks"],
    ["sequence", "sequence_blocks", "sequence_rows", "sequence_fixed", "sequence_tiers"],
    ["sequence_shares", "sequence_imports"],
    ["sequences", "lookup"],
    ["priorities", "scoring", "stats", "splices", "admission"],
    ["group_rows", "table_cursors", "decode_rows", "spliced_rows", "table_changes", "step_tables"],
    ["budget", "retreat", "trim_plan", "allocation_plan"],
    ["loads", "dropping", "prune", "own_tables"],
    ["states", "shares", "steps", "new_rows"],
    ["renumbering", "resize", "compact", "check"],
    ["handles", "manager"],
]
PYTHON = ["policy", "storage", "cluster", "engine", "replay", "cli", "integrations"]


def includes(path):
    folders = re.findall(r'#include "(\w+)/', path.read_text("utf-8"))
    return {"include" if folder == "kvcore" else folder for folder in folders}


def imports(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("kvcore.")}


@pytest.mark.parametrize(
    ("top", "layers", "pattern", "uses"),
    [("csrc", CPP, "*.[ch]pp", includes), ("kvcore", PYTHON, "*.py", imports)],
    ids=["C++", "Python"],
)
def test_no_layer_uses_a_later_one(top, layers, pattern, uses):
    for rank, layer in enumerate(layers):
        files = list((ROOT / top / layer).rglob(pattern))
        assert files
        assert [str(path) for path in files if uses(path) & set(layers[rank + 1 :])] == []


def test_each_component_of_the_manager_uses_only_those_below_it():
    order = [name for component in MANAGER for name in component]
    files = list((ROOT / "csrc/manager").iterdir())
    assert {path.stem for path in files} == set(order)
    for path in files:
        used = re.findall(r'#include "manager/(\w+)', path.read_text("utf-8"))
        assert set(used) <= set(order[: order.index(path.stem) + 1]), path.name


def test_nothing_reaches_into_another_components_state():
    """So the compiler sees to it that only `Sequence` writes its own, which is all private."""
    for folder in ("index", "manager"):
        for path in (ROOT / "csrc" / folder).iterdir():
            text = path.read_text("utf-8")
            assert not re.search(r"\bfriend\b(?!.* operator)|const_cast", text), path.name
    text = (ROOT / "csrc/manager/sequence.hpp").read_text("utf-8")
    public = text[text.index("class Sequence {") : text.index(" private:")]
    assert not re.search(r"^  \w[\w:<>*, ]* \w+_( = .*|\{\})?;", public, re.MULTILINE)
    assert not re.search(
        r"^  (\[\[nodiscard\]\] )?(?!const )[\w:<>]+[&*] \w+\(", public, re.MULTILINE
    )


def test_every_folder_is_a_layer():
    for top, layers, pattern in ("csrc", CPP, "*/**/*.[ch]pp"), ("kvcore", PYTHON, "*/**/*.py"):
        folders = {path.relative_to(ROOT / top).parts[0] for path in (ROOT / top).glob(pattern)}
        assert folders == set(layers)


@pytest.mark.parametrize(
    ("layer", "unknown"),
    [("kernels", {"index", "manager"}), ("router", {"manager"}), ("capi", {"index", "manager"})],
)
def test_these_layers_do_not_know_the_managers_insides(layer, unknown):
    files = (ROOT / "csrc" / layer).rglob("*.[ch]pp")
    assert [str(path) for path in files if includes(path) & unknown] == []


def test_the_top_of_the_package_uses_no_layer():
    assert [p.name for p in ROOT.glob("kvcore/*.py") if imports(p) & set(PYTHON)] == ["__main__.py"]

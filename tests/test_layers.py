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
]
PYTHON = ["policy", "storage", "cluster", "engine", "replay", "cli"]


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

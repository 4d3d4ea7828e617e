"""Each layer uses only those before it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CPP = ["include", "containers", "alloc", "index", "manager", "router", "kernels", "bindings"]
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

"""No module of kvcore imports itself by way of others, even in a function or only for its types."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kvcore"


def imported(path, package, modules):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else base for name in names)


def circle_in(top):
    """The modules of one circle, if there is any."""
    paths = {
        ".".join(path.relative_to(top.parent).with_suffix("").parts): path
        for path in top.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__"): name for name in paths}
    known = {*modules, *(f"{top.name}.{stub.stem}" for stub in top.glob("*.pyi"))}  # compiled ones
    graph = {
        module: set(imported(paths[name], name.rpartition(".")[0], known))
        for module, name in modules.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


def test_kvcore_has_no_import_circle():
    assert circle_in(PACKAGE) == set()


@pytest.mark.parametrize(
    ("source", "circle"),
    [
        ("import os", set()),
        ("import top.a", {"top.a", "top.b"}),
        ("from . import a", {"top.a", "top.b"}),
        ("if TYPE_CHECKING:\n    from top.a import A", {"top.a", "top.b"}),
        ("def later():\n    from top import A", {"top", "top.a", "top.b"}),
    ],
)
def test_a_circle_is_found_however_it_is_written(tmp_path, source, circle):
    (top := tmp_path / "top").mkdir()
    for name, text in {"__init__": "from top.a import A", "a": "import top.b", "b": source}.items():
        (top / f"{name}.py").write_text(text)
    assert circle_in(top) == circle

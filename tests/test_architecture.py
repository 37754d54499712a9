"""The boundaries between the package's modules."""

import ast
import graphlib
import re
from collections import Counter

from tests.support import ROOT

LAYERS = ["trace", "simulate", "storage", "jobs", "loading", "interop", "api", "inference", "cli"]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "tracestore").rglob("*.py")
}


def imports(module):
    """The package's modules that one imports, at its top or within a function."""
    found = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found & MODULES.keys()


def layer(module):
    name = [*module.split("."), None][1]
    return LAYERS.index(name) if name in LAYERS else None


def test_imports_point_up_the_layers():
    checked = 0
    for module in MODULES:
        for other in imports(module):
            if None not in (layer(module), layer(other)):
                assert layer(other) <= layer(module), f"{module} imports {other}"
                checked += 1
    assert checked > 100


def test_imports_form_no_circle():
    # The top of the package imports its public names only when they are first used.
    graph = {module: imports(module) for module in MODULES if module != "tracestore"}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def nodes(kind):
    for module, tree in MODULES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, kind))


def test_no_module_imports_anothers_private_names():
    imported = [
        (module, alias.name)
        for module, node in nodes(ast.ImportFrom)
        if node.module in MODULES
        for alias in node.names
    ]
    assert imported and [each for each in imported if re.match("_[^_]", each[1])] == []


def test_no_two_classes_share_a_name():
    counts = Counter(node.name for _, node in nodes(ast.ClassDef))
    assert counts and [name for name, count in counts.items() if count > 1] == []

"""The boundaries between the package's modules."""

import ast
import graphlib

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


def private_names(tree):
    """Those that a module defines, and those that it reads from objects other than its own."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute):
            own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if own else used).add(node.attr)
    return [{n for n in names if n[0] == "_" and n[1:2] != "_"} for names in (defined, used)]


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


def test_no_module_reaches_into_anothers_private_names():
    names = {module: private_names(tree) for module, tree in MODULES.items()}
    ours = set().union(*(defined for defined, _ in names.values()))
    # Other libraries have these too.
    theirs = {"_arguments", "_state", "_mask", "_low", "_high", "_probs", "_replace"}
    reaches = {m: (used & ours) - defined - theirs for m, (defined, used) in names.items()}
    assert {module: found for module, found in reaches.items() if found} == {}

"""Imports point down the layers and form no cycle. The lowest layers do not depend on PyMC."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import gpppl

ROOT = Path(gpppl.__file__).parent
LAYERS = [
    *["utils", "inputs", "kernels", "solvers", "likelihoods", "samplers", "graph", "models"],
    *["analysis", "presets", "posterior", "checks", "studies", "plots", "reporting", "cli"],
]
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("*/**/*.py")
}
PUBLIC_MODULES = {
    f"gpppl.{alias.name}": f"gpppl.{node.module}"
    for node in ast.parse((ROOT / "__init__.pyi").read_text("utf-8")).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}


def find_imported_names(source):
    """Imports at any depth, and public names that are reached through `gpppl` itself."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "gpppl":
            yield f"gpppl.{node.attr}"


def find_imported_modules(source):
    modules = set()
    for name in find_imported_names(source):
        name = PUBLIC_MODULES.get(name, name)
        modules.add(name if name in MODULES or "." not in name else name.rpartition(".")[0])
    return modules


IMPORTS = {name: find_imported_modules(path.read_text("utf-8")) for name, path in MODULES.items()}


def test_scan_finds_indirect_imports():
    source = "def run():\n    from gpppl import verify\n    return gpppl.sample"
    assert find_imported_modules(source) == {"gpppl.checks.verify", "gpppl.posterior.sampling"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_to_lower_layers(layer):
    index = LAYERS.index(layer)
    banned = tuple(f"gpppl.{higher}." for higher in LAYERS[index + 1 :])
    banned += ("pymc.",) * (index < LAYERS.index("graph"))
    violations = [
        (name, imported)
        for name, imports in IMPORTS.items()
        for imported in imports
        if name.split(".")[1] == layer and f"{imported}.".startswith(banned)
    ]
    assert not violations


def test_imports_form_no_cycle():
    order = list(TopologicalSorter(IMPORTS).static_order())
    assert set(MODULES) <= set(order)


def test_every_package_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)
    assert [path.name for path in ROOT.glob("*.py")] == ["__init__.py"]

"""The smoke runs come only before a release, and a renamed function should show sooner."""

import ast
import pkgutil

from tests.benchmarks.conftest import ROOT


def test_all_that_the_benchmarks_take_from_fedfit_is_there():
    names = {
        f"{node.module}.{one.name}"
        for file in (ROOT / "benchmarks").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("fedfit", "edge_sdk"))
        for one in node.names
    }
    assert "edge_sdk.Device" in names
    for name in sorted(names):
        pkgutil.resolve_name(name)

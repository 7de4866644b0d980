"""import-linter keeps the packages in layers. This looks between the modules inside them."""

import graphlib

import grimp
import pytest


def test_no_modules_import_each_other():
    """An import inside a function, or only for types, counts too."""
    graph = grimp.build_graph("intarsia", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "intarsia.errors" in imports["intarsia.cli"]
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"These imports form a cycle: {' -> '.join(reversed(error.args[1]))}")

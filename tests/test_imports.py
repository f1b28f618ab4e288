"""The shape of distrl's imports. `lint-imports` checks their direction between packages."""

import graphlib

import grimp
import pytest


def test_no_module_imports_itself_through_others():
    """Imports inside functions, and those only for types, count too."""
    graph = grimp.build_graph("distrl", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in sorted(graph.modules)}
    imports["distrl"] = set()  # Its exports are lazy: it imports them only for type checkers.
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(f"Each of these imports the next: {' -> '.join(reversed(error.args[1]))}")

"""Algorithms and the toolkit compute through `ops` and the backend, so that each is written once."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "distrl"
FRAMEWORK_NAMES = {"tf", "tensorflow", "tf_agents", "keras", "torch", "TensorFlowOps", "import_tf_agents"}
# What is about a framework by its nature: the public names for users' own code, and the encoders that wrap one.
ALLOWED = {
    "networks/__init__.py": {"tf", "tensorflow", "TensorFlowOps", "torch"},
    "networks/torch_encoder.py": {"torch"},
    "networks/encoders.py": {"tensorflow", "keras"},
}


def framework_names(source):
    """Returns the names of a framework that `source` imports, or reaches as an attribute."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.alias):
            names.update(node.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            names.update(node.module.split("."))
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
    return names & FRAMEWORK_NAMES


@pytest.mark.parametrize(
    "source",
    [
        "from distrl.networks import MLP, tf as t",
        "def f():\n    import tensorflow.math",
        "from distrl.backends.tensorflow.ops import MixedOps",
        "networks.tf.square(x)",
    ],
)
def test_a_use_of_tensorflow_is_found(source):
    assert framework_names(source)


@pytest.mark.parametrize("package", ["algorithms", "learning", "networks"])
def test_only_the_backend_and_stock_agents_use_tensorflow(package):
    paths = [path for path in (PACKAGE / package).rglob("*.py") if "tf_agents" not in path.parts]
    found = {path.relative_to(PACKAGE).as_posix(): framework_names(path.read_text()) for path in paths}
    assert found
    assert {name: names for name, names in found.items() if names != ALLOWED.get(name, set())} == {}

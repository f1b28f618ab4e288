import pytest

from distrl.backends import current_backend


@pytest.fixture
def without_xla(monkeypatch):
    """For tests of a few updates, where compiling would take most of the time. `test_xla.py` compares the two ways."""
    monkeypatch.setattr(current_backend().devices, "xla", False)

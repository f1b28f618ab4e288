import pytest

from tests.cluster import Cluster


@pytest.fixture(scope="session")
def make_cluster(tmp_path_factory):
    """Makes a `Cluster` in a new folder. Use it in a `with` block, so that no process outlasts its test or fixture."""
    return lambda *flags: Cluster(tmp_path_factory.mktemp("cluster"), *flags)

import pytest

from dask_memory import running_cluster


@pytest.fixture(scope="session")
def client():
    pytest.importorskip("distributed")
    with running_cluster() as client:
        yield client


@pytest.fixture
def own_client():
    """For a test that leaves its cluster with an uncertain number of workers."""
    pytest.importorskip("distributed")
    with running_cluster() as client:
        yield client

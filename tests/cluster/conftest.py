import pytest

from dask_memory import running_cluster


@pytest.fixture(scope="session")
def client():
    pytest.importorskip("distributed")
    with running_cluster() as client:
        yield client

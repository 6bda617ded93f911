import pytest

from fake_sampler import run


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken") / "run.zarr")

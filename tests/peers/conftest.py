import pytest

import tracekit


@pytest.fixture(scope="session")
def pm():
    return pytest.importorskip("pymc")


@pytest.fixture
def sample(tmp_path):
    """A silent run that is long enough to check its means. The same name resumes it."""

    def sample(model, name="run", **options):
        options = {"chains": 2, "draws": 2000, "progress": False, "resume": True} | options
        return tracekit.sample(model, tmp_path / f"{name}.zarr", **options)

    return sample

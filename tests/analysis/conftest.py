import shutil

import pytest
import regression

import tracekit
from tracekit.trace import view_of


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return regression.run(tmp_path_factory.mktemp("regression") / "run.zarr")


@pytest.fixture
def fitted(original, target):
    """A copy that a test may change."""
    shutil.copytree(view_of(original).source.target.location, target)
    return tracekit.open(target)

import warnings

import pytest

import tracekit


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A short, silent run into a new folder."""

    def sample(model, *args, **options):
        target = tmp_path_factory.mktemp("sample") / "run.zarr"
        options = {"draws": 40, "warmup": 40, "chains": 2, "progress": False, **options}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* transitions after warmup")
            return tracekit.sample(model, target, args, **options)

    return sample

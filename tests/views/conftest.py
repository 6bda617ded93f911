import numpy as np
import pytest

from support import store_arrays


@pytest.fixture
def make(tmp_path):
    """Store a small trace of random draws. Each call has another seed and another target."""
    seeds = iter(range(100))

    def make(chains=2, draws=12, labels="abc", data=(1.0, 2.0), seed=None, **posterior):
        rng = np.random.default_rng(number := next(seeds) if seed is None else seed)
        values = {"mu": rng.normal(size=(chains, draws)), "x": rng.normal(size=(chains, draws, 3))}
        return store_arrays(
            tmp_path / f"{number}-{next(seeds)}.zarr",
            values | posterior,
            coords={"k": list(labels)},
            dims={"x": ["k"]},
            constants={"y": np.array(data)},
        )

    return make

"""Comparing two samplers' draws, within their Monte Carlo error."""

import arviz as az
import numpy as np
import xarray as xr

SAMPLE_DIMS = ["chain", "draw"]
LIMIT = 4.5  # in standard errors. Of 1,000 values that agree, none exceeds it in 99% of runs.


def group_of(result, name):
    """Return a group as a Dataset, from ArviZ 1's tree or ArviZ 0's InferenceData."""
    return result[name].to_dataset() if isinstance(result, xr.DataTree) else result[name]


def assert_agree(ours, theirs):
    """Assert that two Datasets have the same variables and labels, means and variances."""
    assert set(ours.data_vars) == set(theirs.data_vars)
    for name in ours.data_vars:
        assert ours[name].dims == theirs[name].dims, name
        for dim in ours[name].dims[2:]:
            assert ours[dim].values.tolist() == theirs[dim].values.tolist(), dim
    ours, theirs = ours.astype(float).compute(), theirs.astype(float)
    squared_deviations = [(draws - draws.mean(SAMPLE_DIMS)) ** 2 for draws in (ours, theirs)]
    for pair in ((ours, theirs), squared_deviations):
        means = [draws.mean(SAMPLE_DIMS) for draws in pair]
        errors = [az.mcse(draws, method="mean") for draws in pair]
        for name in ours.data_vars:
            gap = np.abs(means[0][name].values - means[1][name].values)
            error = np.hypot(errors[0][name].values, errors[1][name].values)
            assert ((gap <= LIMIT * error) | (gap < 1e-9)).all(), (name, gap / error)

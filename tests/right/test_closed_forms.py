"""With no options, posteriors that are known exactly come out right at extreme values."""

import pytest

from closed_forms import CASES, measure

QUICK = "Beta rates near 1: their concentration"


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name == QUICK else pytest.mark.slow) for name in CASES],
)
def test_the_mean_and_the_sd_are_within_4_monte_carlo_errors(tmp_path, name):
    if name.startswith("PyMC"):
        pytest.importorskip("pymc")
    found = measure(CASES[name], tmp_path, draws=2000)
    assert found.ess > 25, "the Monte Carlo errors are too large to show anything"
    assert abs(found.mean_error) < 4, found
    assert abs(found.sd_error) < 4, found

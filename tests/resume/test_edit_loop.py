"""`resume=True` with `overwrite=True`: the same fit is resumed, and an edited one fitted again."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import tracekit

Y = np.array([0.3, 1.2, -0.8])


def with_prior(scale):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, scale))), obs=y)

    return model


def fit(target, scale=5.0, y=Y, **options):
    options = {"draws": 300, "warmup": 150, "chains": 2, "progress": False, **options}
    return tracekit.sample(with_prior(scale), target, (y,), resume=True, overwrite=True, **options)


def draws_of(trace):
    with trace:
        return trace.posterior["mu"].values


def test_the_same_fit_goes_on_and_an_edit_says_what_changed(target):
    first = draws_of(fit(target))
    seen = []
    longer = draws_of(fit(target, draws=400, callback=lambda trace: seen.append(trace.draws)))
    np.testing.assert_array_equal(longer[:, :300], first)
    assert min(seen) >= 300
    with pytest.warns(tracekit.TracekitWarning, match="fitted again.*'y'"):
        assert draws_of(fit(target, y=Y + 10)).mean() > 9
    with pytest.warns(tracekit.TracekitWarning, match="fitted again"):
        assert draws_of(fit(target, 0.01, Y + 10)).mean() < 0.1


@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
def test_the_old_fit_outlives_a_broken_edit_and_a_stopped_one(target):
    first = draws_of(fit(target))
    with pytest.raises(tracekit.ModelError):
        fit(target, "no number")
    assert fit(target, 0.01, warmup=10**7, max_time=0.5).status == "stopped"
    np.testing.assert_array_equal(draws_of(tracekit.open(target)), first)
    np.testing.assert_array_equal(draws_of(fit(target)), first)  # The edit is undone.
    assert [path.name for path in target.parent.iterdir() if target.name in path.name] == [
        target.name
    ]

"""PyMC models that JAX cannot run, which PyTensor computes inside tracekit's sampler."""

import threading

import numpy as np
import pytest
from scipy import special, stats

import tracekit
from interruptions import assert_same_run

pytestmark = pytest.mark.slow

X = np.linspace(-1, 1, 20)
Y = 1 + 2 * X + np.random.default_rng(0).normal(size=20)
DESIGN = np.column_stack([np.ones(20), X])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN + np.eye(2))
MEAN = COVARIANCE @ DESIGN.T @ Y


def regression(pm, line=DESIGN.__matmul__, has_gradient=True):
    """Return a model whose Op is in Python, and fails if two threads are inside it at once."""
    import pytensor.tensor as pt
    from pytensor.graph.op import Op

    inside = threading.Lock()

    class Line(Op):
        itypes, otypes = (pt.dvector,), (pt.dvector,)

        def perform(self, node, inputs, outputs):
            assert inside.acquire(blocking=False)
            try:
                outputs[0][0] = line(*inputs)
            finally:
                inside.release()

    if has_gradient:
        Line.grad = lambda self, inputs, slopes: [slopes[0] @ DESIGN]
    with pm.Model() as model:
        pm.Normal("y", pm.Deterministic("line", Line()(pm.Normal("b", shape=2))), 1, observed=Y)
        pm.Normal("effects", 0, pm.HalfNormal("scale"), shape=3)
    return model


def assert_closed_form(trace):
    found = tracekit.summary(trace, "b", progress=False)
    assert (abs(found["mean"] - MEAN) < 4.5 * found["mcse_mean"]).all()
    assert (abs(found["sd"] - np.diag(COVARIANCE) ** 0.5) < 4.5 * found["mcse_sd"]).all()
    assert trace.verdict.ok, trace.verdict


@pytest.mark.both
def test_a_python_op_with_its_gradient_has_all_that_other_models_have(pm, sample):
    trace = sample(model := regression(pm), log_likelihood=True, draws=700)
    assert_closed_form(trace)
    assert list(trace.settings["reparameterized"]) == ["effects"]
    lines = trace.posterior["b"].values @ DESIGN.T
    np.testing.assert_allclose(trace.posterior["line"], lines)
    np.testing.assert_allclose(trace.log_likelihood["y"], stats.norm.logpdf(Y, lines))
    sample(model, "parts", draws=100, log_likelihood=True)
    with pytest.raises(tracekit.ResumeError, match="'y'"):
        sample(regression(pm, lambda b: DESIGN @ b + 1), "parts", log_likelihood=True)
    assert_same_run(sample(model, "parts", log_likelihood=True, draws=700), trace)
    predicted = tracekit.posterior_predictive(trace, model, progress=False).posterior_predictive
    assert (predicted["y"].values - lines).std() == pytest.approx(1, abs=0.02)


def test_differences_stand_in_for_a_missing_gradient(pm, sample):
    with pytest.warns(tracekit.TracekitWarning, match="no gradient for 'b'.* 5 times"):
        assert_closed_form(sample(regression(pm, has_gradient=False), draws=700))


def test_an_exception_in_an_op_ends_the_run_with_its_message(pm, sample):
    def line(b):
        if b[1] > 2.2:
            raise ValueError("too steep")
        return DESIGN @ b

    with pytest.raises(tracekit.ModelError, match="ValueError: too steep"):
        sample(regression(pm, line))


@pytest.mark.both
def test_what_numba_can_compile_runs_with_no_python(pm, sample, monkeypatch):
    """JAX cannot select by a mask that depends on a latent variable."""
    from tracekit.models.pymc import foreign

    pointers, native = [], foreign.NativeFunction
    monkeypatch.setattr(
        foreign, "NativeFunction", lambda f, *rest: pointers.append(f) or native(f, *rest)
    )
    with pm.Model() as model:
        above = pm.math.constant(Y) - pm.Normal("level")
        pm.Potential("hinge", -(above[above > 0] ** 2).sum() / 20)
    grid = np.linspace(-5, 7, 4001)
    weights = special.softmax(-(grid**2) / 2 - (np.maximum(Y - grid[:, None], 0) ** 2).sum(1) / 20)
    found = tracekit.summary(sample(model), progress=False).loc["level"]
    assert abs(found["mean"] - weights @ grid) < 4.5 * found["mcse_mean"]
    assert [callable(each) and hasattr(each, "restype") for each in pointers] == [True]


def test_a_derivative_that_jax_lacks_and_a_slice_at_a_discrete_variable(pm, sample):
    with pm.Model() as model:
        shape = pm.Uniform("shape", 1, 5)
        pm.Potential("below", pm.logcdf(pm.Beta.dist(shape, 2), 0.5))
        pm.Potential("first", pm.math.constant(Y[:6])[: pm.DiscreteUniform("end", 0, 6)].sum())
    grid, trace = np.linspace(1, 5, 4001), sample(model, draws=800)
    exact = [np.average(grid, weights=stats.beta.cdf(0.5, grid, 2))]
    exact.append(special.softmax(np.cumsum([0, *Y[:6]])) @ np.arange(7))
    found = tracekit.summary(trace, progress=False).loc[["shape", "end"]]
    assert (abs(found["mean"] - exact) < 4.5 * found["mcse_mean"]).all()

import pytest

import tracekit
from posteriors import FOLDER, MODELS, data_of, diamonds, garch, kidiq
from support import assert_matches_reference

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER, reason="TRACEKIT_REFERENCE_POSTERIORS is not set"),
]

CASES = [
    *((model, "auto", "float64") for model in MODELS),
    (diamonds, "auto", "float32"),
    (kidiq, "fisher", "float32"),
    (garch, "stan", "float64"),
]


@pytest.mark.parametrize(("model", "adaptation", "precision"), CASES)
def test_means_are_within_4_5_monte_carlo_errors(sample, model, adaptation, precision):
    options = {"draws": 1000, "warmup": 1000, "chains": 4, "save_warmup": True}
    trace = sample(
        model, model_kwargs=data_of(model), adaptation=adaptation, precision=precision, **options
    )
    assert_matches_reference(trace, model.__name__)
    if model is diamonds:  # NumPyro's own warmup needs thousands
        stats = (trace[group]["n_steps"].sum() for group in ("sample_stats", "warmup_sample_stats"))
        assert sum(stats) / tracekit.summary(trace)["ess_bulk"].min() < 40

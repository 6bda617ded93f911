"""No check of the data refuses a valid model, and none has to be skipped for one."""

import pytest
from valid_models import NUMPYRO, PYMC

QUICK = ("masked_padding", "counting_from_the_end", "stated_modes", "soft_constraints")

pytestmark = [pytest.mark.both, pytest.mark.filterwarnings("error:JAX cannot tell")]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NUMPYRO],
)
def test_a_numpyro_model(check_only, name):
    model, data = NUMPYRO[name]
    check_only(model, *data)


@pytest.mark.parametrize("name", PYMC)
@pytest.mark.slow
def test_a_pymc_model(check_only, name):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        PYMC[name](pm)
    check_only(model)

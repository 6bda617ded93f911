"""Stan programs under tracekit's sampler."""

import numpy as np
import pytest

import tracekit
from support import assert_same_bits
from tracekit.cli import main
from tracekit.models.stan.r_dump import read_r_dump

pytestmark = pytest.mark.slow

PROGRAM = """
data { int N; vector[N] y; }
parameters { real mu; simplex[3] share; matrix[2, 3] table; }
transformed parameters { real twice = 2 * mu; }
model {
  y ~ normal(mu, 1);
  share ~ dirichlet([1, 2, 3]');
  for (i in 1:2) for (j in 1:3) table[i, j] ~ normal(10 * i + j, 0.1);
}
generated quantities {
  vector[N] log_lik;
  for (n in 1:N) log_lik[n] = normal_lpdf(y[n] | mu, 1);
  real noise = normal_rng(0, 1);
}
"""
Y = np.random.default_rng(0).normal(size=25)


@pytest.fixture
def sample(tmp_path):
    def sample(name="run", program=PROGRAM, y=Y, **options):
        (path := tmp_path / "model.stan").write_text(program)
        model = tracekit.StanModel(path, {"N": len(y), "y": y})
        options = {"progress": False, "resume": True, "chains": 2, "warmup": 200} | options
        return tracekit.sample(model, tmp_path / f"{name}.zarr", **options)

    return sample


def test_each_block_is_stored_with_its_shapes_and_is_right(sample):
    trace = sample(draws=2000, dims={"share": ["kind"]})
    found = trace.posterior.load()
    assert list(found) == ["mu", "share", "table", "twice", "noise"]
    assert found["mu"].mean() == pytest.approx(Y.mean(), abs=0.02)
    assert found["mu"].std() == pytest.approx(0.2, rel=0.06)
    np.testing.assert_array_equal(found["twice"], 2 * found["mu"])
    means = found.mean(["chain", "draw"])
    np.testing.assert_allclose(means["share"], np.arange(1, 4) / 6, atol=0.02)
    np.testing.assert_allclose(means["table"], [[11, 12, 13], [21, 22, 23]], atol=0.01)
    assert found["share"].dims[2] == "kind"
    assert len(np.unique(found["noise"])) == 4000
    expected = -((Y - found["mu"].values[..., None]) ** 2 + np.log(2 * np.pi)) / 2
    np.testing.assert_allclose(trace.log_likelihood["log_lik"], expected)
    assert tracekit.loo(trace, progress=False).p == pytest.approx(Y.var(), rel=0.3)


def test_neither_a_stop_nor_thinning_changes_a_generated_value(sample):
    whole = sample("whole", draws=300).posterior
    sample("parts", draws=110)
    assert_same_bits(whole, sample("parts", draws=300, chain_method="sequential").posterior)
    thinned = sample("thinned", draws=300, thin=3, var_names=["noise"]).posterior
    np.testing.assert_array_equal(thinned["noise"], whole["noise"][:, 2::3])


@pytest.mark.parametrize(
    "change",
    [
        {"y": Y + 1},
        {"program": PROGRAM.replace("y ~ normal(mu, 1)", "y ~ normal(mu, 2)")},
        {"program": PROGRAM.replace("normal_rng(0, 1)", "normal_rng(0, 2)")},
    ],
)
def test_a_changed_program_or_changed_data_refuse_a_resume(sample, change):
    sample(draws=200)
    with pytest.raises(tracekit.ResumeError, match="differ"):
        sample(draws=400, **change)


def test_a_rejection_bounds_the_posterior_and_initial_values_need_not_be_complete(sample):
    program = PROGRAM.replace("model {", 'model { if (mu < 5) reject("too small: ", mu);')
    with pytest.warns(tracekit.TracekitWarning, match="diverge"):
        trace = sample(program=program, y=Y + 5, initial_values={"mu": 6})
    assert 5 <= trace.posterior["mu"].min() < 5.01


def test_an_index_out_of_range_ends_the_run(sample):
    program = PROGRAM.replace("model {", "model { target += share[mu > 0.3 ? 4 : 1];")
    with pytest.raises(tracekit.ModelError, match="out of range"):
        sample(program=program)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"program": PROGRAM.replace("y ~ normal(mu, 1);", "y ~ normal(mu, 1)")}, "line 7"),
        ({"program": PROGRAM.replace("int N", "int<upper=3> N")}, "N is 25"),
    ],
)
def test_stans_own_errors_come_before_anything_is_written(sample, tmp_path, change, message):
    with pytest.raises(tracekit.ModelError, match=message):
        sample(**change)
    assert not (tmp_path / "run.zarr").exists()


def test_float32_is_refused(sample):
    with pytest.raises(tracekit.InputError, match="in float64"):
        sample(precision="float32")


def test_the_command_takes_a_program_with_an_include_and_r_dump_data(tmp_path):
    (tmp_path / "data.inc").write_text("data { int N; vector[N] y; }")
    (tmp_path / "m.stan").write_text(
        PROGRAM.replace("data { int N; vector[N] y; }", "#include data.inc")
    )
    (tmp_path / "d.R").write_text('N <- 4L\n"y" <-\nc(9, 10.5,\n 1e1, 10.5)  # four\n')
    paths = [str(tmp_path / name) for name in ("m.stan", "run.zarr", "d.R")]
    assert main(["sample", *paths[:2], "--data", paths[2], "--chains", "2"]) == 0
    assert tracekit.open(paths[1]).posterior["mu"].mean() == pytest.approx(10, abs=0.06)


def test_an_r_dump_has_its_arrays_column_by_column():
    data = read_r_dump("m <- structure(c(1:5, -Inf), .Dim = 2:3); none <- integer(0)\nk <- 3:1")
    assert data["m"].tolist() == [[1, 3, 5], [2, 4, -np.inf]]
    assert (data["none"].size, data["k"].tolist()) == (0, [3, 2, 1])
    with pytest.raises(tracekit.InputError, match=r"'y' are no array.*NA"):
        read_r_dump("y <- c(1, NA)")

"""Stan programs under tracekit's sampler."""

import contextlib
import json
import re
import sys

import numpy as np
import pytest
from scipy import stats

import tracekit
from interruptions import assert_same_run
from posteriors import FOLDER, MODELS
from support import ROOT, assert_matches_reference, assert_same_bits, committed, kill_once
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
def sample(sample, tmp_path):
    def sample_program(name="run", program=PROGRAM, y=Y, **options):
        (path := tmp_path / "model.stan").write_text(program)
        model = tracekit.StanModel(path, {"N": len(y), "y": y})
        return sample(model, name, **{"warmup": 200} | options)

    return sample_program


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


def test_rejections_bound_the_posterior_are_counted_and_do_not_shorten_the_step(sample, capsys):
    program = PROGRAM.replace("model {", 'model { if (mu < 5) reject("too small: ", mu);')
    with pytest.raises(tracekit.ModelError, match=r"found no start.*too small"):
        sample(program=program, y=Y - Y.mean() + 5)
    trace = sample(program=program, y=Y - Y.mean() + 5, initial_values={"mu": 6}, progress=True)
    assert re.search(r"rejected a point: too small: \S+ \([\d,]+ times", capsys.readouterr().err)
    assert [finding.kind for finding in trace.verdict.findings if finding.is_fault] == [
        "divergences"
    ]
    assert "learns no centring" in trace.verdict.findings[0].message
    found = tracekit.summary(trace, "mu", progress=False).loc["mu"]
    assert abs(found["mean"] - 5 - 0.2 * np.sqrt(2 / np.pi)) < 4.5 * found["mcse_mean"]
    assert trace.sample_stats["n_steps"].mean() < 20


def test_generated_quantities_print_and_may_fail_without_harm_to_the_parameters(sample, capsys):
    program = PROGRAM.replace("normal_rng(0, 1);", 'normal_rng(0, mu); print("noise ", noise);')
    with pytest.warns(tracekit.TracekitWarning, match="quantities are NaN: normal_rng: Scale"):
        found = sample(program=program, draws=200).posterior
    np.testing.assert_array_equal(np.isnan(found["noise"]), found["mu"] < 0)
    assert np.isfinite(found["twice"]).all()
    assert capsys.readouterr().out.count(f"noise {found['noise'].max().item():g}\n") == 1


def test_transformed_parameters_can_be_computed_on_read_and_a_warm_start_keeps_its_metric(
    sample, tmp_path
):
    whole, lean = sample("whole", draws=200), sample("lean", draws=200, deterministics=False)
    assert "twice" not in tracekit.open(tmp_path / "lean.zarr").posterior
    assert_same_bits(whole.posterior, lean.posterior)
    assert_same_bits(whole.log_likelihood, lean.log_likelihood)
    warm = sample("warm", warm_start=whole, warmup=30, chain_method="vectorized", draws=500)
    assert warm.settings["keeps_metric"]
    assert warm.verdict.ok


def test_generated_quantities_that_were_left_out_can_be_computed_later(sample, tmp_path):
    trace = sample(var_names=["mu", "share", "table"], draws=500)
    model = tracekit.StanModel(path := tmp_path / "model.stan", data := {"N": 25, "y": Y})
    assert tracekit.loo(trace, model, progress=False).p == pytest.approx(Y.var(), rel=0.3)
    drawn = tracekit.posterior_predictive(trace, model, progress=False).posterior_predictive
    assert (list(drawn), len(np.unique(drawn["noise"]))) == (["noise"], 1000)
    held_out = tracekit.StanModel(path, {"N": 1, "y": [3]})
    found = tracekit.log_likelihood(trace, held_out, group="new", progress=False)["new"]["log_lik"]
    np.testing.assert_allclose(found[..., 0], stats.norm.logpdf(3, trace.posterior["mu"]))
    path.write_text(PROGRAM.replace("y ~ normal(mu, 1)", "y ~ normal(mu, 2)"))
    with pytest.raises(tracekit.ModelError, match="not the model that was fitted"):
        tracekit.loo(trace, tracekit.StanModel(path, data))


@pytest.mark.skipif(not FOLDER, reason="TRACEKIT_REFERENCE_POSTERIORS is not set")
@pytest.mark.parametrize("name", [model.__name__ for model in MODELS])
def test_the_reference_posteriors_are_within_4_5_monte_carlo_errors(target, name):
    model = tracekit.StanModel(ROOT / f"benchmarks/stan/{name}.stan", f"{FOLDER}/{name}.data.json")
    assert_matches_reference(tracekit.sample(model, target, progress=False), name)


@pytest.mark.both
def test_a_run_that_is_killed_in_warmup_and_while_sampling_equals_an_unbroken_one(tmp_path):
    (tmp_path / "m.stan").write_text(
        PROGRAM.replace("real mu;", "real mu; vector[2000] many;").replace(
            "model {", "model { many ~ std_normal();"
        )
    )
    (tmp_path / "d.json").write_text(json.dumps({"N": len(Y), "y": Y.tolist()}))
    target = tmp_path / "run.zarr"
    flags = "--chains 2 --warmup 1000 --draws 1500 --save-warmup --commit-interval 0.02 --resume"
    given = ["--data", f"{tmp_path}/d.json", *flags.split(), "--var-names", "mu,noise,log_lik"]
    command = [sys.executable, "-m", "tracekit", "sample", tmp_path / "m.stan", target, *given]
    kill_once(lambda: target.exists() and has_warmup(target), *command)
    assert not any(committed(target))
    kill_once(lambda: any(committed(target)), *command)
    assert max(committed(target)) < 1500
    for name in ("run.zarr", "unbroken.zarr"):
        assert main(["sample", f"{tmp_path}/m.stan", f"{tmp_path}/{name}", *given]) == 0
    assert_same_run(tracekit.open(target), tracekit.open(tmp_path / "unbroken.zarr"))


def has_warmup(target):
    with contextlib.suppress(tracekit.TargetError):
        return bool(tracekit.open(target).select_chains([0]).warmup_posterior.sizes["draw"])


def test_an_index_out_of_range_ends_the_run(sample):
    program = PROGRAM.replace("model {", "model { target += share[mu > 0.3 ? 4 : 1];")
    with pytest.raises(tracekit.ModelError, match="out of range"):
        sample(program=program)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"program": PROGRAM.replace("y ~ normal(mu, 1);", "y ~ normal(mu, 1)")},
            "'model.stan', line 7",
        ),
        ({"program": PROGRAM.replace("int N", "int<upper=3> N")}, r"N is 25.*'model.stan', line 2"),
        ({"program": PROGRAM.replace("y; }", "y;\n// k\nint k; }")}, r"variable k .*line 4"),
        ({"program": PROGRAM.replace("real noise", "complex z = mu; real noise")}, "compile_model"),
        (
            {"program": PROGRAM.replace("real noise", "tuple(real, real) t = (1, 2); real noise")},
            "compile_model",
        ),
        ({"y": [np.nan]}, r"found no start.*is nan"),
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
    first, last = PROGRAM.split("generated")
    (tmp_path / "last.inc").write_text(f"// #include gone\ngenerated{last}")
    first = first.replace("data { int N; vector[N] y; }", "#include data.inc")
    (tmp_path / "m.stan").write_text(f'{first}/* generated quantities {{ */ #include "last.inc"')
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

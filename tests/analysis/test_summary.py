"""`tracekit.summary` and its command."""

import csv
import json
import math
import tempfile
import tracemalloc
import warnings
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import tracekit
from support import draws, python, schema, spy_sink, store_arrays
from tracekit.cli import main
from tracekit.diagnostics.series import BATCH_COPIES, Batch
from tracekit.trace import view_of

needs_arviz_1 = pytest.mark.skipif(version("arviz") < "1", reason="ArviZ 1 needs Python 3.12")


def arviz_summary(dataset, **options):
    import arviz

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return arviz.summary(dataset.astype(float), round_to="none", **options)


def assert_agrees(ours, theirs):
    assert (list(ours.index), list(ours.columns)) == (list(theirs.index), list(theirs.columns))
    np.testing.assert_allclose(ours, theirs.astype(float), rtol=1e-6, atol=1e-12)


def awkward(chains, count, seed=0):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(9, chains, count))
    values = {
        f"ar{rho}": signal.lfilter([1], [1, -rho], noise[i])
        for i, rho in enumerate((0, 0.5, 0.99, -0.5, -0.95))
    }
    return values | {
        "ties": np.round(noise[5]).astype("int32"),
        "flag": noise[6] > 0.8,
        "constant": np.full((chains, count), 2.5),
        "nan": np.where(noise[7] == noise[7].max(), np.nan, noise[7]),
        "offset": (1e4 + noise[8]).astype("float32"),
        "apart": noise[0] + 3 * np.arange(chains)[:, None],
        "matrix": rng.standard_cauchy((chains, count, 2, 3)),
    }


@needs_arviz_1
@pytest.mark.parametrize("shape", [(4, 1000), (3, 333), (1, 200), (1, 101), (2, 4), (2, 7), (2, 3)])
def test_the_summary_agrees_with_arviz(target, shape):
    coords = {"town": ["a b", "é"], "day": pd.date_range("2024-02-28", periods=3)}
    trace = store_arrays(target, awkward(*shape), coords, {"matrix": ["town", "day"]})
    assert_agrees(tracekit.summary(trace), arviz_summary(trace.posterior))


def test_the_diagnostics_agree_with_either_generation_of_arviz(target):
    import arviz

    trace = store_arrays(target, awkward(4, 301))
    table = tracekit.summary(trace, ["ar0.99", "ar-0.95", "ties"])
    for name, row in table.iterrows():
        values = trace.posterior[name].values
        assert row["ess_bulk"] == pytest.approx(float(arviz.ess(values)))
        assert row["r_hat"] == pytest.approx(float(arviz.rhat(values)))
        assert row["mcse_mean"] == pytest.approx(np.ravel(arviz.mcse(values))[0])


@needs_arviz_1
@given(st.integers(1, 3), st.integers(4, 40), st.integers(2, 30), st.integers(0, 99))
def test_the_ess_of_short_chains_full_of_ties_agrees_with_arviz(chains, count, levels, seed):
    from arviz_stats.base import array_stats as theirs

    values = np.random.default_rng(seed).integers(levels, size=(5, chains, count)).astype(float)
    with np.errstate(all="ignore"):
        batch = Batch(values)
        np.testing.assert_allclose(batch.ess_bulk(), theirs.ess(values))
        np.testing.assert_allclose(batch.ess_tail(), theirs.ess(values, method="tail", prob=0.89))


@needs_arviz_1
def test_other_intervals_and_nested_r_hat(target):
    from arviz_stats.base import array_stats as theirs

    trace, groups = store_arrays(target, awkward(12, 9)), [2, 0, 1] * 4
    options = {"var_names": ["apart", "ar0.5"], "ci_prob": 0.5, "ci_kind": "hdi"}
    assert_agrees(tracekit.summary(trace, **options), arviz_summary(trace.posterior, **options))
    for given_as, ids in ((groups, groups), (3, sorted(groups))):
        table = tracekit.summary(trace, ["apart", "ar0.5"], superchains=given_as)
        for name, found in table["r_hat_nested"].items():
            expected = theirs.rhat_nested(trace.posterior[name].values, np.array(ids))
            assert found == pytest.approx(expected)


@needs_arviz_1
@pytest.mark.slow
def test_four_awkward_parameters_among_50_000(target):
    odd = awkward(4, 50)
    x = np.random.default_rng(1).normal(size=(4, 50, 50_000)).astype("float32")
    places = [0, 17, 31_000, 49_999]
    x[..., places] = np.stack([odd[n] for n in ("constant", "nan", "ties", "offset")], axis=-1)
    trace = store_arrays(target, {"x": x})
    table, some = tracekit.summary(trace), sorted([*places, *range(1, 50_000, 1999)])
    assert_agrees(table.iloc[some], arviz_summary(trace.posterior.isel(x_dim_0=some)))


def test_the_budget_the_sink_and_the_scratch_space_change_nothing(store, sink, monkeypatch):
    x = np.random.default_rng(0).normal(size=(2, 400, 30, 20))
    trace = store_arrays(store, {"x": x}, sink=sink, memory_budget="3MiB")
    expected = tracekit.summary(store)
    np.testing.assert_allclose(expected["mean"], x.mean(axis=(0, 1)).ravel())
    with pytest.raises(tracekit.BudgetError) as caught:
        tracekit.summary(trace, memory_budget="1MiB")
    for folder in (None, "/no/such/folder"):
        monkeypatch.setattr(tempfile, "tempdir", folder)
        found = tracekit.summary(trace, memory_budget=caught.value.smallest)
        pd.testing.assert_frame_equal(found, expected)


def test_a_long_run_reads_each_value_once(target):
    x = np.random.default_rng(0).normal(size=(1, 4000, 200))
    stored = store_arrays(target, {"x": x}, memory_budget="2MiB")
    chunks = view_of(stored).variables("posterior")["x"].chunks
    regions = []
    trace = tracekit.open(target, spy_sink(read=lambda array, region: regions.append(region)))
    tracekit.summary(trace, memory_budget="10MiB")
    assert {region[2].stop - region[2].start for region in regions} == {chunks[2]}
    columns = 200 // chunks[2] + 1  # The verdict reads the first again, to pair its parameters.
    assert len(regions) == math.ceil(4000 / chunks[1]) * columns


def test_chains_that_share_their_chunks_are_read_together(target):
    x = np.random.default_rng(0).normal(size=(40, 100, 200))
    stored = store_arrays(target, {"x": x}, lockstep=True, memory_budget="4MiB")
    assert view_of(stored).variables("posterior")["x"].chunks[0] == 40
    regions = []
    trace = tracekit.open(target, spy_sink(read=lambda array, region: regions.append(region)))
    table = tracekit.summary(trace, memory_budget="10MiB")
    np.testing.assert_allclose(table["ess_bulk"], Batch(x.transpose(2, 0, 1).copy()).ess_bulk())
    assert {region[0].stop - region[0].start for region in regions if len(region) == 3} == {40}


def test_a_batch_needs_no_more_copies_than_are_planned_for():
    values = np.random.default_rng(0).integers(9, size=(1, 4, 20_001)).astype(float)
    tracemalloc.start()
    batch = Batch(values.copy())
    for name in ("mcse_sd", "r_hat", "ess_bulk", "ess_tail"):
        getattr(batch, name)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= BATCH_COPIES * values.nbytes


def test_an_unfinished_run_and_views_of_it(target):
    with tracekit.TraceWriter(target, schema(3)) as writer:
        writer.append(**draws(0, 0, 12))
        writer.append(**draws(2, 0, 8))
        writer.flush()
        with pytest.raises(tracekit.InputError, match=r"\(12, 0, 8\).*select_chains"):
            tracekit.summary(target)
        view = tracekit.open(target).select_chains([0, 2]).split_warmup(2)
        assert tracekit.summary(view)["mean"]["x[0]"] == 1e6 + 4.5
        assert tracekit.summary(view, group="warmup_sample_stats")["mean"]["lp"] == 1e6 + 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": "tie"}, "Did you mean 'ties'"),
        ({"group": "posterio"}, "Did you mean 'posterior'"),
        ({"ci_prob": 89}, "between 0 and 1"),
        ({"ci_kind": "x"}, "'eti' or 'hdi'"),
        ({"superchains": 3}, "equal groups"),
        ({"trace": xr.Dataset()}, "not a Dataset"),
    ],
)
def test_a_mistake_is_named(target, options, message):
    with pytest.raises(tracekit.TracekitError, match=message):
        tracekit.summary(**{"trace": store_arrays(target, awkward(4, 5)), **options})


def test_the_summary_imports_neither_jax_nor_arviz(target):
    store_arrays(target, awkward(2, 9))
    code = """
        import json, sys, tracekit
        tracekit.summary(sys.argv[1])
        print(json.dumps(list(sys.modules)))
    """
    assert not {"jax", "arviz"} & set(python(code, target))


def test_the_command_shows_the_worst_first_and_writes_every_row_as_text(target, capsys):
    values = awkward(4, 500)
    values["=cmd|'/c calc'!A0\x1b[2J[red]"] = values.pop("apart")
    expected = tracekit.summary(store_arrays(target, values))
    assert main(["summary", str(target), "--rows=3", "-o", str(target.with_suffix(".csv"))]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("  ")[0] for line in lines[1:4]] == [
        "nan",
        r"=cmd|'/c calc'!A0\x1b[2J[red]",
        "ar0.99",
    ]
    assert "3 of 17 rows, scalars first and then the worst" in lines[5]
    with open(target.with_suffix(".csv"), newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert rows[-1]["parameter"].startswith("'=cmd")
    assert [float(row["mean"] or "nan") for row in rows[:8]] == expected["mean"][:8].tolist()
    assert main(["summary", str(target), "--json", "--var-names=nan,ties"]) == 0
    nan, ties = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (nan["mean"], ties["r_hat"]) == (None, expected["r_hat"]["ties"])
    for output in ("table.txt", str(target / "zarr.json"), "/no/such/folder/table.csv"):
        assert main(["summary", str(target), "-o", output]) == 1


@pytest.mark.parametrize("scale", [1e-9, 1e-17, 1e-200, 1e200])
def test_the_diagnostics_do_not_depend_on_scale(target, scale):
    series = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(4, 1000)))
    table = tracekit.summary(store_arrays(target, {"one": series, "scaled": scale * series}))
    pure_numbers = table.columns.isin(["ess_bulk", "ess_tail", "r_hat"])
    expected = table.loc["one"] * np.where(pure_numbers, 1, scale)
    np.testing.assert_allclose(table.loc["scaled"], expected, rtol=1e-9)

"""Labels as coordinates, and the commands `check`, `loo`, `compare` and `predict`."""

import json
import sys

import numpy as np
import pandas as pd
import pytest

import tracekit
from support import store_arrays
from tracekit.cli import main
from tracekit.cli.models import load_model
from tracekit.tables.arguments import read_fit_data
from tracekit.tables.coords import fit_labels

MODELS = """
import numpy as np, numpyro, numpyro.distributions as dist

def observe(mean, y):
    numpyro.sample("y", dist.Normal(mean, 0.1), obs=y)

def counted(shop, n_shop, y=None):
    numpyro.sample("three", dist.Normal().expand([3]))
    with numpyro.plate("shops", n_shop):
        level = numpyro.sample("level", dist.Normal(50, 5))
    observe(level[shop], y)

def largest(shop, y=None):
    observe(numpyro.sample("level", dist.Normal(50, 5).expand([shop.max() + 1]))[shop], y)

def distinct(shop, y=None):
    observe(numpyro.sample("level", dist.Normal(50, 5).expand([len(np.unique(shop))]))[shop], y)

def fixed(shop, y=None):
    observe(numpyro.sample("level", dist.Normal(50, 5).expand([3]))[shop], y)

def rows(size, y=None):
    with numpyro.plate("shop", len(size)):
        observe(numpyro.sample("level", dist.Normal(50, 5)), y)

def sized(n, scale):
    numpyro.sample("x", dist.Normal(0, scale).expand([n]))
"""
LEVELS = {"a": 10.0, "b": 20.0, "c": 30.0}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "m.py").write_text(MODELS)
    (tmp_path / "fit.csv").write_text("shop,y\nc,30\na,10\nb,20\na,10.1\n")
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(command, code=0):
        assert main([*command.split(), "--no-progress"]) == code, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


def labels_for(name, file="fit.csv", **given):
    model = load_model(f"m.py:{name}")
    given = dict.fromkeys(["coords", "dims", "attrs"]) | given
    return fit_labels(model, read_fit_data(model, [file]), given)


def store_fit(name, levels=LEVELS, file="fit.csv"):
    """Store known draws with the labels that `tracekit sample` would give them."""
    labels, posterior = labels_for(name, file), {"level": np.tile([*levels.values()], (2, 200, 1))}
    dims = {"level": [*labels["coords"]][:1] or None}
    posterior |= {"three": np.zeros((2, 200, 3))} if name == "counted" else {}
    observed = {"y": np.ones(4)} if name == "counted" else {}
    return store_arrays(
        "run.zarr", posterior, labels["coords"], dims, labels["attrs"], constants=observed
    )


def test_labels_go_to_the_axes_that_have_an_entry_for_each_and_not_to_those_of_that_length():
    found = labels_for("counted")
    assert (found["coords"], found["dims"]) == ({"shops": ["a", "b", "c"]}, {})
    for name in ("largest", "distinct"):
        found = labels_for(name)
        assert (found["coords"], found["dims"]) == ({"shop": ["a", "b", "c"]}, {"level": ["shop"]})
    assert labels_for("fixed")["coords"] == {}
    assert labels_for("fixed", dims={"level": ["shop"]})["coords"] == {"shop": ["a", "b", "c"]}
    assert labels_for("counted", coords={"shops": [7, 8, 9]})["coords"] == {"shops": [7, 8, 9]}


@pytest.mark.parametrize("name", ["counted", "largest", "fixed"])
def test_predictions_use_the_fits_codes(folder, run, name):
    store_fit(name)
    (folder / "new.csv").write_text("Shop;y\nb;\nb;\n")
    printed = run(f"predict m.py:{name} run.zarr --data new.csv -o out.csv")
    assert printed.split()[:4] == ["Shop", "y", "mean", "sd"]
    np.testing.assert_allclose(pd.read_csv("out.csv")["mean"], [20, 20], atol=0.05)
    assert tracekit.open("run.zarr").predictions["y"].shape == (2, 200, 2)


def test_predictions_stand_beside_every_row_of_the_input(folder, run):
    store_fit("counted")
    (folder / "new.csv").write_text("=id;shop;y;mean\n007;b;;-1,5\n=1+1;;3;\n@x;a;2;\n")
    command = "predict m.py:counted run.zarr --data new.csv"
    assert "--missing drop" in run(command, 1)
    run(f"{command} --missing drop -o out.csv")
    table = pd.read_csv("out.csv", dtype={"'=id": str})
    assert list(table.columns[:6]) == ["'=id", "shop", "y", "mean", "y_mean", "y_sd"]
    assert table["'=id"].tolist() == ["007", "'=1+1", "'@x"]
    assert table["mean"][0] == "-1,5"
    np.testing.assert_allclose(table["y_mean"], [20, np.nan, 10], atol=0.05)
    assert tracekit.open("run.zarr").predictions["y_dim_0"].values.tolist() == [0, 2]
    run(f"{command} --missing drop -o out.json")
    assert json.loads((folder / "out.json").read_text())[1]["y_mean"] is None


def test_a_site_that_has_as_many_entries_as_rows_is_not_put_beside_them(folder, run):
    store_fit("counted")
    (folder / "new.csv").write_text("shop\nc\nc\na\n")
    run("predict m.py:counted run.zarr --data new.csv --var-names level -o out.csv")
    assert pd.read_csv("out.csv")["parameter"].tolist() == ["level[a]", "level[b]", "level[c]"]


@pytest.mark.parametrize("ids", [(4107, 12, 950), (2, 0, 1), (3, 1, 2)])
def test_numbers_label_the_fit_and_new_groups_are_known_by_them(folder, run, ids):
    c, a, b = ids
    (folder / "fit.csv").write_text(f"shop,y\n{c},30\n{a},10\n{b},20\n{a},10.1\n")
    assert store_fit("counted").posterior["level"].sel(shops=c).mean() == 30
    (folder / "new.csv").write_text(f"shop\n77\n{c}\n")
    run("predict m.py:counted run.zarr --data new.csv --new-groups -o out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv")["mean"], [50, 30], atol=1)
    (folder / "new.csv").write_text(f"shop\nx\n{c}\n")
    assert "Give it a number" in run("predict m.py:counted run.zarr --data new.csv --new-groups", 1)


@pytest.mark.slow
def test_the_loop_of_check_fit_edit_and_compare(folder, run):
    (folder / "fit.csv").write_text("shop,y\n7,50\n7,\n7,50.1\n9,49\n9,49.1\n9,49.05\n7,50\n")
    data = "--data fit.csv --missing drop"
    assert "checks of the prior" in run(f"check m.py:counted prior.zarr {data}")
    fit = f"sample m.py:counted run.zarr {data} --chains 2 --resume --overwrite"
    run(fit)
    assert "checks of the fit" in run("check m.py:counted run.zarr --data fit.csv")
    assert "LOO-PIT" in (folder / "report.html").read_text()
    with tracekit.open("run.zarr") as trace:
        assert trace.log_likelihood["y_dim_0"].values.tolist() == [0, 2, 3, 4, 5, 6]
        assert trace.attrs["dropped_rows"] == 1
    by_shop = "loo run.zarr --data fit.csv --groups shop --json"
    assert "Give --model" in run(by_shop, 1)
    found = json.loads(run(f"{by_shop} --model m.py:counted --refit"))
    assert (found["observations"], found["high_k"]) == (2, 0)
    (folder / "fit.csv").write_text("shop,y\n7,50\n7,50.1\n8,49\n")
    run(fit)
    assert tracekit.open("run.zarr").posterior["shops"].values.tolist() == [7, 8]


def test_a_new_group_is_drawn_only_when_asked_for(folder, run):
    store_fit("counted")
    (folder / "new.csv").write_text("shop\nA\nc\n")
    command = "predict m.py:counted run.zarr --data new.csv"
    assert "Did you mean 'a'? For groups that are new" in run(command, 1)
    assert "there is also the label 'a'" in run(f"{command} --new-groups", 1)
    (folder / "new.csv").write_text("shop\nd\nc\n")
    run(f"{command} --new-groups")
    drawn = tracekit.open("run.zarr").predictions["y"]
    np.testing.assert_allclose(drawn.mean(["chain", "draw"]), [50, 30], atol=1)
    np.testing.assert_allclose(drawn.std(["chain", "draw"]), [5, 0.1], rtol=0.15)


@pytest.mark.parametrize(("name", "shop"), [("distinct", "c"), ("fixed", "d")])
def test_a_model_that_has_no_place_for_a_code_is_refused(folder, run, name, shop):
    store_fit(name)
    (folder / "new.csv").write_text(f"shop\n{shop}\n{shop}\n")
    message = run(f"predict m.py:{name} run.zarr --data new.csv --new-groups", 1)
    assert f"no place for '{shop}'" in message
    assert "'n_shop'" in message


def test_a_column_that_the_model_does_not_take_labels_the_plate_of_its_name(folder, run):
    (folder / "fit.csv").write_text("shop,size,y\nc,1,30\na,1,10\nb,1,20\n")
    trace = store_fit("rows", {"c": 30.0, "a": 10.0, "b": 20.0})
    assert trace.posterior["shop"].values.tolist() == ["c", "a", "b"]
    (folder / "new.csv").write_text("shop,size\nb,1\nc,1\n")
    run("predict m.py:rows run.zarr --data new.csv")
    means = tracekit.open("run.zarr").predictions["y"].mean(["chain", "draw"]).to_series()
    assert means.round().to_dict() == {"b": 20, "c": 30}


def test_a_size_that_is_written_as_a_float_is_named(folder, run):
    (folder / "d.json").write_text('{"n": 3.0, "scale": 2.0}')
    message = run("sample m.py:sized run.zarr --data d.json", 1)
    assert message.startswith(
        "Error: The model needs integers in 'n', and the data has floats such as 3.0"
    )


@pytest.mark.slow
def test_a_fit_from_a_spreadsheet_equals_one_from_a_clean_file_and_has_its_labels(folder, run):
    (folder / "excel.csv").write_text("\ufeffSales;\n\nShop;Y\nc;30\na;10\n;\nb;20\na;10,1\n")
    for name in ("fit", "excel"):
        run(f"sample m.py:largest {name}.zarr --data {name}.csv --draws 50 --warmup 150 --chains 1")
    clean, excel = (tracekit.open(f"{name}.zarr").posterior["level"] for name in ("fit", "excel"))
    assert clean.equals(excel)
    assert clean.mean(["chain", "draw"]).to_series().round().to_dict() == LEVELS
    models = "--model m.py:largest --model m.py:largest --data fit.csv"
    rows = json.loads(run(f"compare fit.zarr excel.zarr {models} --json"))
    assert [row["elpd_diff"] for row in rows] == [0, 0]
    alone = json.loads(run("loo fit.zarr --model m.py:largest --data excel.csv --json"))
    assert alone["elpd"] == rows[0]["elpd"]


def store_likelihood(name, shift=0.0, y=None, size=12):
    random = np.random.default_rng(len(name))
    y = np.linspace(-1, 1, size) if y is None else y
    mu = random.normal(shift, 0.2, (2, 400))
    terms = -0.5 * (y - mu[..., None]) ** 2
    data = {"y": y} if name != "bare" else {}
    groups = {"log_likelihood": {"y": terms}}
    return store_arrays(f"{name}.zarr", {"mu": mu}, groups=groups, constants=data)


def test_compare_ranks_with_the_errors_of_the_differences(run):
    shifts = {"bad": 1.0, "good": 0.0, "middling": 0.5}
    results = {f"{n}.zarr": tracekit.loo(store_likelihood(n, s)) for n, s in shifts.items()}
    rows = json.loads(run("compare bad.zarr good.zarr middling.zarr --json"))
    assert [row["trace"] for row in rows] == ["good.zarr", "middling.zarr", "bad.zarr"]
    for row in rows:
        differences = (results[row["trace"]].elpd_i - results["good.zarr"].elpd_i).values
        assert row["elpd"] == pytest.approx(results[row["trace"]].elpd)
        assert row["elpd_diff"] == pytest.approx(differences.sum())
        assert row["se_diff"] == pytest.approx(12**0.5 * differences.std(ddof=1))
    assert sum(row["weight"] for row in rows) == pytest.approx(1)
    assert run("compare bad.zarr good.zarr").splitlines()[1].startswith("good.zarr")
    assert f"{results['bad.zarr'].elpd:.2f}" in run("loo bad.zarr")


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("other", {"size": 11}, "they have 12 and 11 values"),
        ("other", {"y": np.linspace(1, -1, 12)}, "value 1 is -1 and 1"),
        ("bare", {"size": 11}, "they leave out"),
    ],
)
def test_compare_refuses_different_observations(run, name, other, message):
    store_likelihood("first")
    store_likelihood(name, **other)
    assert f"different observations: {message}" in run(f"compare first.zarr {name}.zarr", 1)


def test_compare_says_what_it_cannot_check_and_which_trace_is_at_fault(run, capsys):
    store_likelihood("first")
    store_likelihood("bare")
    store_arrays("none.zarr", {"mu": np.ones((2, 400))})
    assert main(["compare", "first.zarr", "bare.zarr"]) == 0
    assert "not stored in bare.zarr, so only their number" in capsys.readouterr().err
    assert "none.zarr: The trace has no log likelihood" in run("compare first.zarr none.zarr", 1)
    assert "two or more" in run("compare first.zarr", 1)
    assert "--model once for each" in run("compare first.zarr bare.zarr --model m.py:fixed", 1)

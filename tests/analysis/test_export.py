"""`tracekit.export`: the layout of R's posterior package, exact values, and labels as text."""

import csv

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import tracekit
from support import draws, schema, store_arrays
from tracekit.cli import main


def read(path):
    return pd.read_csv(path, engine="pyarrow") if path.suffix == ".csv" else pd.read_parquet(path)


@pytest.fixture(params=["draws.csv", "draws.parquet"])
def output(request, tmp_path):
    return tmp_path / request.param


def test_the_table_has_posteriors_layout_and_the_exact_values(target, output):
    rng = np.random.default_rng(0)
    posterior = {
        "mu": np.array([[np.nan, np.inf, -np.inf], [1e-300, -0.1, 2.0**60]]),
        "theta": rng.normal(size=(2, 3, 2, 2)).astype("f4"),
        "flag": rng.random((2, 3)) < 0.5,
        "count": np.full((2, 3), 2**60 + 1),
        "wave": rng.normal(size=(2, 3)) * (1 + 2j),
        "empty": np.zeros((2, 3, 0)),
    }
    trace = store_arrays(target, posterior, {"shop": ["a", "é"]}, {"theta": [None, "shop"]})
    table = read(tracekit.export(trace, output))
    assert list(table.columns) == [
        *(".chain", ".iteration", ".draw", "mu"),
        *("theta[1,a]", "theta[1,é]", "theta[2,a]", "theta[2,é]"),
        *("flag", "count", "wave[real]", "wave[imag]"),
    ]
    assert table.iloc[:, :3].T.values.tolist() == [
        [1, 1, 1, 2, 2, 2],
        [1, 2, 3] * 2,
        [1, 2, 3, 4, 5, 6],
    ]
    for name in ("mu", "flag", "count"):
        np.testing.assert_array_equal(table[name], posterior[name].ravel())
    assert table["flag"].dtype.kind == "i"
    np.testing.assert_array_equal(
        table["theta[2,a]"].astype("f4"), posterior["theta"][..., 1, 0].ravel()
    )
    np.testing.assert_array_equal(table["wave[imag]"], posterior["wave"].imag.ravel())


@pytest.mark.parametrize(("chains", "count"), [(3, 250), (50, 7)])
def test_strips_that_cross_chains_keep_every_row_in_order(target, output, chains, count):
    x = np.arange(chains * count * 600.0).reshape(chains, count, 600)
    table = read(tracekit.export(store_arrays(target, {"x": x}), output, memory_budget="12MiB"))
    np.testing.assert_array_equal(table.iloc[:, 3:], x.reshape(-1, 600))
    np.testing.assert_array_equal(
        table[".draw"], (table[".chain"] - 1) * count + table[".iteration"]
    )
    assert table[".draw"].tolist() == list(range(1, chains * count + 1))
    assert output.suffix == ".csv" or pq.read_metadata(output).num_row_groups > 1


def test_names_and_labels_stay_text_in_a_spreadsheet(target, tmp_path):
    labels = ["=1+1", 'a,"b"', "two\nlines", "cr\rhere"]
    posterior = {"=cmd()": np.ones((1, 1)), " @x": np.ones((1, 1, 4))}
    trace = store_arrays(target, posterior, {"k": labels}, {" @x": ["k"]})
    with tracekit.export(trace, tmp_path / "draws.csv").open(newline="", encoding="utf-8") as file:
        header, row = csv.reader(file)
    assert header[3:] == ["'=cmd()", *(f"' @x[{label.replace(',', '%2C')}]" for label in labels)]
    assert row == ["1"] * 8
    assert read(tracekit.export(trace, tmp_path / "draws.parquet")).columns[3] == "=cmd()"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([0, 1, 2], ["k=0", "k=1", "k=2"]),
        (range(3), ["k=0", "k=1", "k=2"]),
        ([1, 2, 3], ["1", "2", "3"]),
        ([2, 1, 3], ["k=2", "k=1", "k=3"]),
        (["2020", "2021", "2024"], ["k=2020", "k=2021", "k=2024"]),
        (["Oslo, Norway", "(0, 5]", "5%"], ["Oslo%2C Norway", "(0%2C 5%5D", "5%25"]),
        (["", "a", "b"], ["k=", "k=a", "k=b"]),
    ],
)
def test_no_label_can_be_taken_for_a_position_or_for_two_labels(target, output, labels, expected):
    trace = store_arrays(target, {"x": np.ones((1, 1, 3))}, {"k": labels}, {"x": ["k"]})
    assert list(read(tracekit.export(trace, output)).columns[3:]) == [f"x[{e}]" for e in expected]


def test_columns_never_share_a_name(target, output):
    posterior = {"x": np.ones((1, 1, 2)), "x[1]": np.ones((1, 1))}
    trace = store_arrays(target, posterior, {"k": ["a", "a"]}, {"x": ["k"]})
    with pytest.warns(tracekit.TracekitWarning, match="labels of 'k' repeat"):
        assert list(read(tracekit.export(trace, output, "x")).columns[3:]) == ["x[1]", "x[2]"]
    with pytest.warns(), pytest.raises(tracekit.InputError, match=r"named 'x\[1\]'"):
        tracekit.export(trace, output)


def test_too_many_columns_for_parquet_are_refused_first_with_the_remedy(target, tmp_path):
    trace = store_arrays(target, {"x": np.zeros((1, 4, 8000))})
    (output := tmp_path / "draws.parquet").write_text("earlier")
    with pytest.raises(tracekit.BudgetError, match=r"8,003 columns.*var_names.*\.csv") as refusal:
        tracekit.export(trace, output, memory_budget="16MiB")
    assert output.read_text() == "earlier"
    tracekit.export(trace, tmp_path / "draws.csv", memory_budget="16MiB")
    tracekit.export(trace, output, memory_budget=refusal.value.smallest)
    assert pq.read_metadata(output).num_columns == 8003


def test_a_failure_half_way_leaves_the_earlier_file(target, output):
    trace = store_arrays(target, {"mu": np.arange(40.0).reshape(1, 40)})
    divisor = [1]
    view = trace.derive(lambda p: {"a": p.mu / divisor[0]})
    divisor[0] = None
    output.write_text("earlier")
    with pytest.raises(tracekit.InputError, match="TypeError"):
        tracekit.export(view, output)
    assert output.read_text() == "earlier"
    assert {path.name for path in output.parent.iterdir()} == {output.name, target.name}


def test_the_command_writes_a_group_of_some_chains(target, output, capsys):
    with tracekit.TraceWriter(target, schema(2)) as writer:
        writer.append(**draws(1, 0, 5))
    command = ["export", str(target), str(output), "--group", "sample_stats"]
    assert main(command) == 1
    assert "Not every chain has draws" in capsys.readouterr().err
    assert main([*command, "--chains", "1"]) == 0
    assert read(output)["lp"].tolist() == [1e6 + i for i in range(5)]
    for name, message in [("draws.xlsx", "must end in"), ("s3://bucket/draws.csv", "a local file")]:
        assert main(["export", str(target), name]) == 1
        assert message in capsys.readouterr().err

"""A table is read as its user meant it for this model, or is refused with the cause."""

import decimal

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import tracekit
from support import python
from tracekit.tables.codings import Coding


def observe(mean, y):
    numpyro.sample("y", dist.Normal(mean), obs=y)


def effects(name, count):
    return numpyro.sample(name, dist.Normal().expand([count]))


def matches(home, away, n_home):
    skill = effects("skill", n_home)
    observe(skill[home] - skill[away], 0.0)


def attack_and_defence(home, away, n_home):
    observe(effects("attack", n_home)[home] - effects("defence", n_home)[away], 0.0)


def counted_apart(home, away, n_home, n_away):
    observe(effects("first", n_home)[home] + effects("second", n_away)[away], 0.0)


def counted_by_numpy(home, away):
    matches(home, away, len(np.union1d(home, away)))


def games(home, away):
    return "home,away\n" + "".join(
        f"{one},{other}\n" for one, other in zip(home, away, strict=True)
    )


def teams_of(data, name):
    return "".join(np.array(data.codings[name].labels)[data.kwargs[name]])


@pytest.mark.parametrize(
    ("model", "home", "away"),
    [
        (matches, "BCAB", "CDBD"),
        (matches, "AAB", "CDD"),
        (matches, "CAB", "ABC"),
        (counted_by_numpy, "AAB", "CDD"),
        (attack_and_defence, "BCAB", "CDBD"),
    ],
)
def test_columns_that_share_labels_share_a_coding(read, model, home, away):
    data = read(games(home, away), model=model)
    assert data.codings["home"].labels == data.codings["away"].labels
    assert (teams_of(data, "home"), teams_of(data, "away")) == (home, away)
    assert data.kwargs.get("n_home", 4) == len({*home, *away})


def test_columns_that_only_happen_to_share_some_keep_their_own(read):
    data = read(games("BCAB", "CDBD"), model=counted_apart)
    assert (data.kwargs["n_home"], data.kwargs["n_away"]) == (3, 3)
    answers = read(
        games(["yes", "no", "no", "no"], ["yes", "no", "maybe", "no"]), model=lambda home, away: 0
    )
    assert answers.kwargs["home"].tolist() == [1, 0, 0, 0]


def test_a_table_of_the_teams_gives_their_order(read):
    def with_budgets(home, away, budget, n_team):
        matches(home, away, n_team)

    data = read(games("BCAB", "CDBD"), "team,budget\nD,4\nA,1\nE,5\nC,3\nB,2\n", model=with_budgets)
    assert data.kwargs["budget"][data.kwargs["home"]].tolist() == [2, 3, 1, 2]
    assert data.kwargs["budget"][data.kwargs["away"]].tolist() == [3, 4, 2, 4]


def test_a_new_team_has_one_code_in_both_columns(read):
    fitted = dict.fromkeys(["home", "away"], Coding([*"ABC"]))
    data = read(games("YAA", "XYB"), model=matches, fitted=fitted, new_groups=True)
    assert (data.kwargs["home"][0], data.kwargs["n_home"]) == (data.kwargs["away"][1], 5)


def test_another_spelling_is_refused_in_another_column_and_as_a_new_group(read):
    message = "Row 3 of the column 'away' .* has 'a', and there is also the label 'A'"
    with pytest.raises(tracekit.InputError, match=message):
        read(games("ABC", "BaC"), model=matches)
    fitted = dict.fromkeys(["home", "away"], Coding([*"ABC"]))
    with pytest.raises(tracekit.InputError, match=message):
        read(games("BBC", "BaC"), model=matches, fitted=fitted, new_groups=True)


def test_genotypes_stay_apart_as_an_ordered_category_and_in_later_analyses(read):
    genotypes = ["aa", "Aa", "AA"]
    column = pd.Categorical(genotypes, genotypes, ordered=True)
    data = read(parquet(dose=column, y=[1.0, 2, 3]), model=by_level)
    assert data.codings["dose"].labels == genotypes
    again = read(doses("AA", "aa"), model=by_level, fitted=data.codings)
    assert again.kwargs["dose"].tolist() == [2, 0, 2]


def test_a_resumed_run_keeps_its_codes_unless_they_were_wrong(read):
    kept = {"home": Coding([*"ABC"]), "away": Coding([*"BCD"])}
    assert read(games("BCAB", "CDBD"), model=attack_and_defence, kept=kept).codings == kept
    assert read(games("BCAB", "CDBD"), model=matches, kept=kept).kwargs["n_home"] == 4


def line(dose, y=None):
    observe(numpyro.sample("slope", dist.Normal()) * dose, y)


def standardised(dose, y=None):
    line((dose - np.asarray(dose).mean()) / np.asarray(dose).std(), y)


def counts(dose, y=None):
    numpyro.sample("dose", dist.Poisson(numpyro.sample("rate", dist.HalfNormal())), obs=dose)


def by_level(dose, n_dose, y=None):
    observe(
        effects("level", n_dose)[dose] + numpyro.sample("extra", dist.Normal()) * (dose == 1), y
    )


def category(dose, y=None):
    numpyro.sample("dose", dist.Categorical(logits=effects("logits", 3)), obs=dose)


def doses(*labels):
    return "dose,y\n" + "".join(f"{label},1.5\n" for label in (*labels, labels[0]))


@pytest.mark.parametrize("labels", [("5 mg", "1 g", "20 mg"), ("March", "April", "May")])
def test_labels_are_refused_as_a_quantity_and_valid_as_an_index_or_a_category(read, labels):
    for model in (line, standardised, counts):
        message = (
            f"Row 2 of the column 'dose' .* has '{labels[0]}', which is a label, and the model"
        )
        with pytest.raises(tracekit.InputError, match=message):
            read(doses(*labels), model=model)
    for model in (by_level, category):
        assert read(doses(*labels), model=model).codings["dose"].labels == sorted(labels)


def test_two_labels_are_valid_as_0_and_1(read):
    assert read(doses("yes", "no"), model=line).kwargs["dose"].tolist() == [1, 0, 1]


def renamed_site(dose, outcome=None, weights=None):
    line(dose, outcome)


def test_an_outcome_under_another_name_is_refused(read):
    for model, name in ((line, "y"), (renamed_site, "outcome")):
        message = f"give no '{name}'.* takes 'dose', '{name}'.* the data have 'dose', 'score'"
        with pytest.raises(tracekit.InputError, match=message):
            read("dose,score\n1,2\n3,4\n", model=model)


@pytest.mark.filterwarnings("error")
def test_other_arguments_may_stay_none_and_so_may_an_outcome_if_the_user_says_so(read):
    assert set(read("dose,outcome,id\n1,2,a\n", model=renamed_site).kwargs) == {"dose", "outcome"}
    assert read("dose,score\n1,2\n", '{"y": null}', model=line).kwargs["y"] is None
    with pytest.warns(tracekit.TracekitWarning, match="give no 'y'"):
        read("dose\n1\n", model=line)


@pytest.mark.parametrize(
    "content",
    [
        "shop,price\na,1\n#b,2\nb,3\n",
        "shop,price\na,1\n # b is closed\nb,3\n",
        "id,shop,price\n1,a,1\n#2,b,2\n3,b,3\n",
        "shop price\na 1\n# b 2\nb 3\n",
    ],
)
def test_a_row_that_is_commented_out_is_refused(read, content):
    with pytest.raises(tracekit.InputError, match=r"Row 3 of .* starts with '#'"):
        read(content)


@pytest.mark.parametrize("labels", [("#1", "#2"), ("#1", "other"), ("#ff0000", "#00ff00")])
def test_labels_that_start_with_a_hash_are_data(read, labels):
    content = f"# made by the tills\n# shop,price\n{labels[0]},1\n{labels[1]},2\n"
    assert read(content).codings["shop"].labels == list(labels)


@pytest.mark.parametrize("content", ["y\n1\n\n3\n", "y\r\n1\r\n  \r\n3\r\n", 'y\n1\n""\n'])
def test_an_empty_cell_of_the_only_column_is_a_missing_value(read, content):
    with pytest.raises(tracekit.InputError, match=r"Row 3 of the column 'y' .* is empty"):
        read(content, model=lambda y: None)


def test_empty_rows_around_the_only_column_are_no_values(read):
    assert read("\n\ny\n1\n3\n\n\n", model=lambda y: None).kwargs["y"].tolist() == [1, 3]


@pytest.mark.parametrize(
    "content",
    [
        'shop,price,note\na,1,"two\nlines, and, commas"\nb,2,x\nc,3,\n',
        "shop   price\n  a       1\nb 2\n  c    3  \n",
        "shop,price\na,1,,\nb,2\nc,3,\n",
        'price, shop\n1, "a"\n2, "b"\n3, c',
    ],
)
def test_rows_that_are_padded_unevenly_or_have_several_lines_keep_their_order(read, content):
    data = read(content)
    assert (data.codings["shop"].labels, data.kwargs["price"].tolist()) == ([*"abc"], [1, 2, 3])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (b'b,2,"x\nc,3,y\n', "Row 600,003 .* Check its quotes"),
        (b"b,,x\n", "Row 600,003 of the column 'price'"),
        (b"b,2,x,y\n", "Row 600,003 .* has 4 values"),
        (b"b,2,\xe9\n", "Line 600,003 .* is not UTF-8"),
    ],
)
@pytest.mark.slow
def test_a_fault_far_down_a_file_has_its_row(read, fault, message):
    with pytest.raises(tracekit.InputError, match=message):
        read(b"shop,price,note\n,\n" + b"a,1.5,xyz\n" * 600_000 + fault)


def parquet(**columns):
    pyarrow.parquet.write_table(
        pa.table(columns), buffer := pa.BufferOutputStream(), row_group_size=2
    )
    return buffer.getvalue().to_pybytes()


def test_an_ordered_category_keeps_the_files_own_codes_and_may_be_a_quantity(read):
    dose = pd.Categorical(["high", "none", "high"], ["none", "low", "high"], ordered=True)
    data = read(parquet(dose=dose, y=[1.0, 2, 3]), model=line)
    assert data.kwargs["dose"].tolist() == dose.codes.tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (pa.array([2**63 - 1, -(2**63), 2**53 + 1]), "int64"),
        (pa.array([2**64 - 1, 0, 1], "uint64"), "uint64"),
        (pa.array(map(decimal.Decimal, [2**53 + 1, 0, 1]), pa.decimal128(20, 0)), "int64"),
        (pa.array([0.1, 0.2, 0.3], "float32"), "float32"),
        (pa.array([True, False, True]), "bool"),
    ],
)
def test_parquets_numbers_are_read_as_they_are(read, values, dtype):
    found = read(parquet(y=values), model=lambda y: None).kwargs["y"]
    assert (found.tolist(), found.dtype) == (values.to_pylist(), dtype)


READ_AND_MEASURE = """
    import json, sys, tracekit
    from memory import peak
    from tracekit.tables.arguments import read_fit_data
    import tracekit.tables.parquet_table, tracekit.tables.text_table

    before = peak()
    try:
        found = read_fit_data(lambda y: None, [sys.argv[1]]).kwargs["y"].tolist()
    except tracekit.InputError as error:
        found = str(error)
    print(json.dumps([found, peak() - before]))
"""


@pytest.mark.slow
def test_a_huge_column_that_the_model_does_not_take_is_not_read(tmp_path):
    huge = pa.table({"y": [1, 2], "notes": pa.array(["x" * 2**28, "y"], pa.large_string())})
    pyarrow.parquet.write_table(huge, tmp_path / "d.parquet", compression="zstd")
    found, mib = python(READ_AND_MEASURE, tmp_path / "d.parquet")
    assert (found, mib < 50) == ([1, 2], True)


@pytest.mark.slow
@pytest.mark.parametrize("top", [b"", b"y\n", b"y\n1\n2\n"])
def test_a_huge_file_with_no_line_break_is_refused_in_little_memory(tmp_path, top):
    with open(tmp_path / "d.csv", "wb") as file:
        file.write(top)
        file.writelines([b"1," * 2**19] * 512)
    found, mib = python(READ_AND_MEASURE, tmp_path / "d.csv")
    assert "has a row of over 4.0 MiB" in found
    assert mib < 200


def test_parquet_columns_past_the_limit_are_refused_unread(read, monkeypatch):
    monkeypatch.setattr("tracekit.tables.parquet_table.MAX_BYTES", 100)
    with pytest.raises(tracekit.InputError, match=r"'y' would take .* the limit is 100 B"):
        read(parquet(y=np.zeros(50)), model=lambda y: None)

"""Numbers as labels, missing cells, R's dump format, and columns parted by spaces and tabs."""

import io

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tracekit import InputError, TracekitWarning


def clinics(clinic, n_clinic, days=None):
    pass


def labels_of(data):
    return [data.codings["clinic"].labels[code] for code in data.kwargs["clinic"]]


def parquet(**columns):
    pd.DataFrame(columns).to_parquet(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "clinic,days\n4107,1\n950,2\n4107,3\n",
        "clinic,days\n4107.0,1\n950.0,2\n4107,3\n",
        "clinic;days\n4107,00;1\n950,00;2\n4107,00;3\n",
        "clinic,days\n4 107,1\n950,2\n4 107,3\n",
        parquet(clinic=[4107, 950, 4107], days=[1, 2, 3]),
        parquet(clinic=[4107.0, 950, 4107], days=[1, 2, 3]),
    ],
    ids=["plain", "pandas", "excel", "thousands", "parquet", "parquet floats"],
)
def test_the_numbers_of_a_counted_column_are_labels_in_their_order(read, content):
    data = read(content, model=clinics)
    assert data.codings["clinic"].labels == ["950", "4107"]
    assert (data.kwargs["clinic"].tolist(), data.kwargs["n_clinic"]) == ([1, 0, 1], 2)


@pytest.mark.parametrize(
    "labels", [["007", "010"], ["12", "12b"], ["1.5", "2.5"], ["9" * 20, "9" * 19 + "8"]]
)
def test_labels_that_are_no_plain_integers_stay_as_typed(read, labels):
    rows = "".join(f"{label},1\n" for label in labels * 2)
    assert labels_of(read(f"clinic,days\n{rows}", model=clinics)) == labels * 2


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["007", "7"], "there is also the label '007'"),
        (["1.1", "1.10"], "there is also the label '1.1'"),
        (["1.23457E+11", "5"], "cut off a label's digits"),
        (["4", "4", "Total"], "sum up the others"),
    ],
)
def test_numbers_that_could_merge_or_split_groups_are_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        read("clinic,days\n" + "".join(f"{cell},1\n" for cell in cells), model=clinics)


def test_a_row_of_totals_is_refused_if_only_an_unused_column_names_it(read):
    with pytest.raises(InputError, match=r"Row 4 .* sum up the others"):
        read("patient,clinic,days\np1,4,1\np2,5,2\nTotal,9,3\n", model=clinics)


def test_numbers_stay_indexes_if_a_file_gives_the_count(read):
    data = read("clinic,days\n2,1\n0,2\n", '{"n_clinic": 5}', model=clinics)
    assert (data.kwargs["clinic"].tolist(), data.codings) == ([2, 0], {})


def test_a_model_cannot_compute_with_numbers_that_are_labels(read):
    def trend(year, n_year, y):
        effect = numpyro.sample("effect", dist.Normal().expand([n_year]))
        numpyro.sample("y", dist.Normal(effect[year] + effect[0] * year), obs=y)

    with pytest.raises(InputError, match="also computes with them"):
        read("year,y\n2019,1.5\n2024,2.5\n2019,0.5\n", model=trend)


def test_numbers_that_index_one_array_get_one_coding(read):
    def league(team, rival, n_team, y):
        skill = numpyro.sample("skill", dist.Normal().expand([n_team]))
        numpyro.sample("y", dist.Normal(skill[team] - skill[rival]), obs=y)

    found = read("team,rival,y\n3,1,0.5\n2,1,1.5\n1,2,2.5\n3,7,1.0\n", model=league).kwargs
    assert (found["team"].tolist(), found["rival"].tolist()) == ([2, 1, 0, 2], [0, 0, 1, 3])
    assert found["n_team"] == 4


def test_new_data_and_a_table_about_the_groups_go_by_the_number(read):
    def funded(clinic, n_clinic, funds):
        pass

    data = read("clinic\n950\n4107\n950\n", "clinic,funds\n4107.0,8\n950.0,3\n", model=funded)
    assert data.kwargs["funds"][data.kwargs["clinic"]].tolist() == [3, 8, 3]
    fitted = read("clinic\n950\n4107\n950\n", model=clinics).codings
    assert read("clinic\n4107.0\n", model=clinics, fitted=fitted).kwargs["clinic"].tolist() == [1]
    with pytest.raises(InputError, match="also the label '950'"):
        read("clinic\n0950\n", model=clinics, fitted=fitted, new_groups=True)


GAPS = "shop,price,note,sold\na,1,,5\nb,NA,,6\n,3,x,7\nc,4,,8\n"


def test_missing_cells_are_refused_by_default_and_counted_when_dropped(read):
    with pytest.raises(InputError, match=r"Row 4 .* --missing drop"):
        read(GAPS)
    with pytest.warns(TracekitWarning, match="2 of the 4 rows .* 1 lack 'shop', 1 lack 'price'"):
        data = read(GAPS, drops_missing=True)
    assert (data.kwargs["sold"].tolist(), data.rows.positions.tolist()) == ([5, 8], [0, 3])
    assert data.codings["shop"].labels == ["a", "c"]


@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (["shop,price\na,1\n,2\nb,3\n", '{"sold": [1, 2, 3]}'], "seems to go with the 3 rows"),
        (["shop,sold\na,1\na,2\nb,3\n", "shop,price\na,1\nb,\n"], "Row 3 .* Only rows of"),
        (["shop,price\na,\n,2\n"], "Every row"),
        (["shop,price\na,\nb,2\nc,x\nd,4\n"], "Row 4 of the column 'price'"),
    ],
)
def test_dropping_never_shifts_other_data(read, contents, message):
    with pytest.raises(InputError, match=message):
        read(*contents, drops_missing=True)


@pytest.mark.filterwarnings("ignore::tracekit.TracekitWarning")
@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=30)
@given(st.lists(st.tuples(*[st.none() | st.integers(-5, 5)] * 3), max_size=8))
def test_tables_side_by_side_lose_the_same_rows(read, rows):
    table = pd.DataFrame([*rows, (1, 2, 3)], columns=["shop", "price", "sold"], dtype=float)
    left = table[["shop", "price"]].to_csv(index=False, na_rep="NA")
    data = read(left, parquet(sold=table["sold"]), drops_missing=True)
    assert data.rows.positions.tolist() == table.dropna().index.tolist()
    np.testing.assert_array_equal(pd.DataFrame(data.kwargs)[table.columns], table.dropna())


@pytest.mark.parametrize(
    "content",
    [
        "shop price\tsold\n1 2\t3\n4\t5  6\n",
        "shop  price  sold\n1\t2\t3\n4\t5\t6\n",
        "shop\tprice\tsold\n1\t2\t3\n4 \t 5 6\n",
        "  shop\t\tprice sold\n  1\t\t2 3\n\t4 5\t6\t\n",
        '# made by dump\nshop <- c(1L, 4L)\n`price` <-\nc(2, 5)\n"sold" <- c(3,\n 6)\n',
    ],
)
def test_spaces_with_tabs_and_r_dumps_are_read(read, content):
    found = {name: values.tolist() for name, values in read(content).kwargs.items()}
    assert found == {"shop": [1, 4], "price": [2, 5], "sold": [3, 6]}


def test_a_space_in_a_value_between_tabs_stays(read):
    assert read("shop\tprice\nOld Town\t1\nNew Town\t2\n").codings["shop"].labels[0] == "Old Town"


def test_an_r_dump_has_sizes_matrices_and_gaps(read):
    found = read("shop <- 2\nprice <- structure(c(1,NA,3,4), .Dim = c(2L,2L))\nsold <- TRUE").kwargs
    assert (found["shop"], type(found["shop"]), found["sold"]) == (2, int, True)
    np.testing.assert_array_equal(found["price"], [[1, 3], [np.nan, 4]])

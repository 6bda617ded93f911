"""`--data` with tables: as they are saved, what is refused, and how text becomes codes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tracekit.tables.arguments import read_fit_data
from tracekit.tables.codings import Coding

CLEAN = "shop,price,sold\nOslo,1.5,3\nÅs,1250.25,0\nBergen,-0.125,12\nOslo,2,7\n"
EXPECTED = {"shop": [1, 2, 0, 1], "price": [1.5, 1250.25, -0.125, 2], "sold": [3, 0, 12, 7]}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
ROWS = CLEAN.splitlines()


def with_row_names(first, separator=","):
    lines = [f'{first}"shop","price","sold"', *(f'"{i}",{r}' for i, r in enumerate(ROWS[1:], 1))]
    return "\n".join(lines).replace(",", separator)


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "Excel in Norway": "\ufeff" + SEMICOLONS.replace("\n", "\r\n"),
    "thousands": SEMICOLONS.replace("1250", "1.250"),
    "quoted thousands": CLEAN.replace("1250.25", '"1,250.25"'),
    "spaces between thousands": SEMICOLONS.replace("1250", "1\u00a0250").replace("-", "−"),
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "write.csv": with_row_names('"",'),
    "write.table": with_row_names("", " "),
    "write.table with commas": with_row_names(""),
    "empty rows": "\n\n" + CLEAN.replace("\nÅs", "\n,,\n\n  \nÅs") + ",,\n",
    "a title": "Shop, price and number sold\nExported,2026-01-05,\n\n" + CLEAN,
    "a padded title": "Sales by shop;;\n;;\n" + SEMICOLONS,
    "empty columns": "".join(f",{row},,\n" for row in ROWS),
    "padding": CLEAN.replace(",", " , ").replace("\n", "\r"),
    "other spellings": CLEAN.replace("shop,price", "Shop,PRICE ").replace("Å", "A\u030a"),
    "an unused column with gaps": "".join(f"{r},{n}\n" for r, n in zip(ROWS, "n1  x", strict=True)),
}


def assert_arguments(data, expected):
    assert data.kwargs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(data.kwargs[name], np.array(values), strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_arguments(read, how):
    assert_arguments(data := read(SAVED[how]), EXPECTED)
    assert data.codings["shop"].labels == ["Bergen", "Oslo", "Ås"]


def test_parquet_gives_the_same_and_keeps_the_order_of_ordered_labels(read):
    frame = pd.DataFrame(EXPECTED, index=[5, 3, 9, 1]).astype({"sold": "uint8"})
    frame["shop"] = pd.Categorical(["Oslo", "Ås", "Bergen", "Oslo"], ["Ås", "Oslo", "Bergen", "Z"])
    assert_arguments(read(frame.assign(day=pd.Timestamp("2026")).to_parquet()), EXPECTED)
    ordered = frame.assign(shop=frame.shop.cat.as_ordered())
    assert read(ordered.to_parquet()).codings["shop"].labels == ["Ås", "Oslo", "Bergen", "Z"]
    for bad, message in (
        (frame.assign(price=[1, 2, None, 3]), "Row 3 of the column 'price' .* is missing"),
        (frame.assign(sold=pd.array([1, None, 2, 3], "Int64")), "Row 2 of the column 'sold'"),
        (frame.assign(price=pd.Timestamp("2026")), "'price' .* has the type timestamp"),
    ):
        with pytest.raises(tracekit.InputError, match=message):
            read(bad.to_parquet())


@given(
    st.lists(
        st.floats(allow_nan=False) | st.floats(-999, 999).map(lambda x: round(x, 3)), min_size=1
    ),
    st.sampled_from([(",", "."), ("\t", "."), (";", ","), (";", "."), ("\t", ",")]),
    st.booleans(),
    st.booleans(),
)
def test_numbers_are_read_exactly_or_called_ambiguous(tmp_path_factory, x, marks, index, alone):
    path = tmp_path_factory.mktemp("numbers") / "x.csv"
    frame = pd.DataFrame({"x": x} if alone else {"x": x, "other": 1.5})
    frame.to_csv(path, sep=marks[0], decimal=marks[1], index=index)
    try:
        found = read_fit_data(lambda x: None, [str(path)]).kwargs["x"].tolist()
    except tracekit.InputError as error:
        found = x if "decimals or thousands" in str(error) and marks[0] != "," else error
    assert found == x


def test_one_column_with_decimal_commas_is_not_two_and_truth_values_are_bools(read):
    assert_arguments(read("y\n1,5\n2,25\n3,1\n", model=lambda y: None), {"y": [1.5, 2.25, 3.1]})
    assert_arguments(read("Title\ny\nTRUE\nfalse\n", model=lambda y: None), {"y": [True, False]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1250.25", ""), "Row 3 of the column 'price' in .*0.csv is empty"),
        ("Title\n\n" + CLEAN.replace("Bergen", "NA"), r"Row 6 of the column 'shop' .* \('NA'\)"),
        (
            CLEAN.replace("12\n", "<5\n"),
            "Row 4 of the column 'sold' .* '<5', but other rows have num",
        ),
        (CLEAN.replace("12\n", '"1,200"\n'), "Row 4 .* '1,200', which could have decimals or thou"),
        (SEMICOLONS.replace("12\n", "1.200\n"), "Row 4 .* '1.200', which could have decimals"),
        ("shop\tprice\na\t987\nb\t1.234\n", "Row 3 .* '1.234', which could have decimals"),
        (SEMICOLONS.replace("1,5", "1.5"), "Row 2 .* '1.5', but another row has '1250,25'"),
        (CLEAN.replace("1.5", "1,5"), "Row 2 of .* has 4 values, and the header in row 1 has 3"),
        ("shop,price\na,1,5\nb,2,5\n", "Row 2 of .* has 3 values"),
        (CLEAN + "Source: the tills\n", "Row 6 of .* has 1 value"),
        (CLEAN + "Total,1253.6,22\n", "Row 6 .* seems to sum up"),
        (CLEAN + CLEAN, "Row 6 of the column 'price'"),
        (CLEAN.replace("Bergen", '"Bergen'), "Row 4 .* Check its quotes"),
        ("shop,price\na,12%\nb,7.5%\n", "Row 2 .* '12%', which is a number with a sign or a unit"),
        ("shop,price\na,$1.50\nb,-$2\n", "a number with a sign or a unit"),
        ("shop,price\na,2026-01-05\nb,6 Jan 2026\nc,07/01/2026\n", "a date or a time"),
        ("shop,price\na,99999999999999999999\n", "too large"),
        ("shop,price,price\na,1,2\n", "'price' .* has the name of another"),
        ("shop,Price,PRICE\na,1,2\n", "'Price', 'PRICE' could be 'price'"),
        ("shop,price,solt\na,1,2\n", "has 'solt', but the model takes 'sold'"),
        ("1,2\n3,4\n", "has no table|needs 'shop'"),
        ("", "has no table"),
        (CLEAN.encode("cp1252"), "Line 3 .* is not UTF-8"),
    ],
)
def test_what_is_missing_or_ambiguous_is_refused_by_column_and_row(read, content, message):
    with pytest.raises(tracekit.InputError, match=message):
        read(content)


@pytest.mark.parametrize("label", ["oslo", "Oslo."])
def test_two_spellings_of_a_label_are_refused(read, label):
    with pytest.raises(tracekit.InputError, match=f"Row 5 .* '{label}', and there .* 'Oslo'"):
        read(CLEAN.replace("Oslo,2", f"{label},2"))


def test_punctuation_between_digits_keeps_labels_apart(read):
    content = CLEAN.replace("Oslo,2", "plot 1.12,2").replace("Oslo", "plot 11.2")
    assert {"plot 1.12", "plot 11.2"} < set(read(content).codings["shop"].labels)


def with_areas(shop, n_shop, area, scale=1):
    pass


AREAS = "shop,area\nÅs,30\nTromsø,40\nOslo,10\nBergen,20\n"


def test_a_table_with_a_row_for_each_label_is_joined_in_any_order(read):
    for files in ((CLEAN, AREAS), (AREAS, CLEAN)):
        data = read(*files, '{"scale": 2.0}', model=with_areas)
        assert data.kwargs["area"][data.kwargs["shop"]].tolist() == [10, 30, 20, 10]
        assert (data.kwargs["n_shop"], type(data.kwargs["scale"])) == (4, float)
    with pytest.raises(
        tracekit.InputError, match=r"Row 4 .* 'Bergen', which .*1.csv has no row for"
    ):
        read(CLEAN, AREAS.replace("Bergen", "Bodø"), "{}", model=lambda shop, area: None)
    with pytest.raises(tracekit.InputError, match="both give 'price'"):
        read(CLEAN, '{"price": 1}')


def test_new_data_gets_the_fits_codes(read):
    fitted = {"shop": Coding(["Oslo", "Bergen", "Ås"], has_table=True)}
    files = "shop,sold\nÅs,\nTromsø,NA\nÅs,\n", AREAS, '{"scale": 1}'
    data = read(*files, model=with_areas, fitted=fitted, new_groups=True)
    assert_arguments(data, {"shop": [2, 3, 2], "n_shop": 4, "area": [10, 20, 30, 40], "scale": 1})
    with pytest.raises(tracekit.InputError, match="'Tromsø', which the fit did not have"):
        read(*files, model=with_areas, fitted=fitted)
    with pytest.raises(tracekit.InputError, match="no row for 'Oslo'"):
        read("shop\nÅs\nÅs\n", "shop,area\nÅs,1\nBergen,2\n", model=with_areas, fitted=fitted)
    with pytest.raises(tracekit.InputError, match="in the fit it had labels"):
        read("shop,price\n1,2\n", fitted=fitted)
    with pytest.raises(tracekit.InputError, match="does not say which codes"):
        read(CLEAN, fitted={})

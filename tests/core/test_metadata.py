import datetime
import json
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import example, given
from hypothesis import strategies as st

import tracekit
from support import write
from tracekit import Manifest, Schema, TraceWriter, Variable


def store(target, variables, **options):
    with TraceWriter(target, Schema(chains=1, draws=2, variables=variables, **options)) as writer:
        values = {v.name: np.full((1, 2, *v.shape), i) for i, v in enumerate(variables)}
        writer.append(posterior=values)
    return tracekit.open(target)


def plain(target):
    return xr.open_datatree(target, engine="zarr").load()


names = st.text(min_size=1, max_size=6).filter(lambda name: name not in ("chain", "draw"))


@given(st.lists(names, min_size=2, max_size=5, unique=True))
@example(["k", "a/b", "a.b", "a_b", "A_b", "θ", "a\\b", "a.b~1"])
@example(["../..", "..", ".", "zarr.json", "x" * 300, "x" * 301, "__a", "\0", "\ud800"])
@example(["é", "e\u0301", "É", "Draw", " ", "/"])
def test_names_come_back_exactly(tmp_path_factory, labels):
    target = tmp_path_factory.mktemp("names") / "run.zarr"
    dim, *rest = labels
    trace = store(target, [Variable(name, (2,), dims=(dim,)) for name in rest])
    assert list(trace.posterior.data_vars) == rest
    for i, name in enumerate(rest):
        assert trace.posterior[name].dims == ("chain", "draw", dim)
        assert (trace.posterior[name].values == i).all()
    for tree in (trace.to_datatree(), plain(target)):
        found = sorted(v.values.max() for v in tree["posterior"].to_dataset().data_vars.values())
        assert found == list(range(len(rest)))
    assert [path.name for path in target.parent.iterdir()] == ["run.zarr"]
    folders = [path.name for path in (target / "posterior").iterdir()]
    assert len({unicodedata.normalize("NFD", f).casefold() for f in folders}) == len(folders)


@pytest.mark.parametrize(
    "labels",
    [
        ["Zürich", "東京", ""],
        np.array(["a", "b", "c"]),
        pd.Series(["x", "y", "z"]),
        pd.Categorical(["b", "a", "c"]),
        range(5, 8),
        [0.5, 1.5, np.inf],
        np.array([3, 2, 1], "uint8"),
        pd.date_range("2024-02-28", periods=3),
        pd.date_range("2024-03-30", periods=3, tz="Europe/Oslo"),
        pd.to_datetime(["2024-01-01 00:00:00.000000001", "1970-01-01", None], format="ISO8601"),
        np.array(["2001-01-01", "2002-01-01", "2003-01-01"], "datetime64[D]"),
        pd.period_range("2024-01", periods=3, freq="M"),
        pd.to_timedelta([1, 2, 3], unit="h"),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_coordinates_round_trip_and_select(target, labels):
    posterior = store(target, [Variable("x", 3, dims="k")], coords={"k": labels}).posterior
    expected = pd.Index(labels).tolist()
    assert posterior.indexes["k"].tolist() == expected
    assert posterior["x"].sel(k=expected[1]).shape == (1, 2)
    assert plain(target)["posterior"]["k"].shape == (3,)


def test_dates_are_dates_for_plain_xarray_too(target):
    days = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
    trace = store(target, [Variable("x", 3, dims="day")], coords={"day": days})
    for posterior in (trace.posterior, plain(target)["posterior"]):
        assert posterior["x"].sel(day=slice("2024-01-02", None)).shape == (1, 2, 2)


def test_a_two_level_index_round_trips(target):
    levels = [["nord", "sør"], pd.date_range("2024", periods=2)]
    index = pd.MultiIndex.from_product(levels, names=["the region", "day"])
    trace = store(target, [Variable("x", 4, dims="cell")], coords={"cell": index})
    for posterior in (trace.posterior, trace.to_datatree()["posterior"]):
        assert posterior.indexes["cell"].tolist() == index.tolist()
        assert posterior["x"].sel({"the region": "sør"}).sizes["day"] == 2
    regions = plain(target)["posterior"].coords["the_region"].values.tolist()
    assert regions == ["nord", "nord", "sør", "sør"]


ATTRS = {
    "none": None,
    "flag": True,
    "nested": {"a": {"b": [1, 2.5, None, ("t",)]}, 3: "int key", "$type": "no tag"},
    "single": np.float32(0.1),
    "double": np.float64(0.1),
    "truth": np.bool_(True),
    "array": np.arange(4, dtype="int16").reshape(2, 2),
    "moment": np.datetime64("2024-01-01T12", "h"),
    "infinite": float("-inf"),
    "nan": float("nan"),
    "huge": 2**80,
    "text": "θ\n\0\ud800",
    "when": datetime.datetime(2024, 1, 2, 3),
    "where": Path("data/a.csv"),
    "coordinates": 5,
    "tracekit_manifest": "mine",
    "a/b": b"\x00\xff",
}


def test_attributes_round_trip_with_their_types(target):
    trace = store(target, [Variable("x")], attrs=ATTRS)
    for attrs in (trace.attrs, trace.posterior.attrs, trace.to_datatree().attrs):
        assert {key: repr(attrs[key]) for key in ATTRS} == {k: repr(v) for k, v in ATTRS.items()}
    seen = plain(target)["posterior"].attrs
    assert (seen["double"], seen["flag"], json.loads(seen["array"])) == (
        0.1,
        "true",
        [[0, 1], [2, 3]],
    )


def test_an_attribute_of_an_unknown_type_is_kept_as_text(target):
    with pytest.warns(tracekit.TracekitWarning, match="'span' holds a slice"):
        trace = store(target, [Variable("x")], attrs={"span": slice(1, 2)})
    assert trace.attrs["span"] == "slice(1, 2, None)"


def test_constants_are_stored_once(target):
    variables = [Variable("x"), Variable("y", value=[[1, 2]]), Variable("n", value=2.5)]
    with TraceWriter(target, Schema(chains=1, draws=1, variables=variables)):
        data = tracekit.open(target).observed_data
        assert (data["y"].values.tolist(), data["n"].item()) == ([[1, 2]], 2.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=3), "format 3.*Upgrade"),
        (lambda m: m.update(format_version=1), "fails its checksum"),
        (lambda m: m["counts"].update(posterior=[19, 20]), "fails its checksum"),
        (lambda m: m.pop("checksum"), "damaged"),
        (lambda m: m.update(status="fine"), "damaged"),
        (lambda m: m.pop("counts"), "damaged"),
        (lambda m: m["counts"].update(posterior=[21, 20]), "damaged"),
        (lambda m: m["counts"].update(posterior=[-1, 20]), "damaged"),
        (lambda m: m["counts"].update(posterior=[20]), "damaged"),
        (lambda m: m["layout"]["arrays"][-1].update(name="../../etc"), "damaged"),
        (lambda m: m["layout"]["arrays"][-1].update(dtype="object"), "damaged"),
        (lambda m: m["layout"]["arrays"][-1].update(shards=[0, 1]), "damaged"),
    ],
)
def test_a_manifest_that_is_newer_or_absurd_is_refused(target, change, message):
    write(target)
    text = json.loads((target / "zarr.json").read_text())["attributes"]["tracekit_manifest"]
    assert Manifest.from_json(text).to_json() == text
    document = json.loads(text)
    assert Manifest.from_json(json.dumps(document, indent=1, sort_keys=True)).id == document["id"]
    change(document)
    with pytest.raises(tracekit.FormatError, match=message):
        Manifest.from_json(json.dumps(document))

"""Reading `--data` and JSON options, and matching the data to the model's arguments."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

import tracekit
from tracekit.cli.options import json_option
from tracekit.tables.files import read_data
from tracekit.tables.signature import taken_names

TEXT = (
    '{\r\n "n": 2,\r\n "θ": [[1, 2.5], [NaN, null]],\r\n "i": [0, 1], "b": [true], "no": null\r\n}'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it(tmp_path, encoding):
    (tmp_path / "d.json").write_bytes(TEXT.encode(encoding))
    data = read_data(str(tmp_path / "d.json"))
    np.testing.assert_array_equal(data["θ"], [[1, 2.5], [np.nan, np.nan]])
    assert (type(data["n"]), data["i"].dtype, data["b"].dtype, data["no"]) == (int, int, bool, None)


@given(arrays.arrays("float64", arrays.array_shapes(min_dims=0, max_side=3)))
def test_json_and_npz_give_the_same_values(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("data")
    (folder / "d.json").write_text(json.dumps({"x": values.tolist()}))
    np.savez(folder / "d.npz", x=values)
    for name in ("d.json", "d.npz"):
        np.testing.assert_array_equal(read_data(str(folder / name))["x"], values, strict=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1, "y": [[1, 2], [3]]}', "'y' in .* is ragged"),
        (b'{"y": [1, [2]]}', "'y' in .* is ragged"),
        (b'{"y": [1, "2"]}', "'y' in .* is not numeric"),
        (b'{"y": "text"}', "'y' in .* is not numeric"),
        (b'{"g": {"y": [{"a": 1}]}}', "'g.y' in .* is not numeric"),
        (b'{"y": 1, "y": 2}', "'y' twice"),
        (b'{"y": [1,\n2,]}', "line 2"),
        (b'{"\xe9": 1}', "UTF-8"),
        (b"[1, 2]", "one object"),
        (b"", "not valid JSON"),
        (b"x,y\n1,2\n", "name of a table with .csv"),
    ],
)
def test_bad_json_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "d.json").write_bytes(content)
    with pytest.raises(tracekit.InputError, match=message):
        read_data(str(tmp_path / "d.json"))


@pytest.mark.parametrize("values", [np.array(["a"]), np.array([[1], [1, 2]], object)])
def test_bad_npz_is_refused_by_name(tmp_path, values):
    np.savez(tmp_path / "d.npz", y=values)
    with pytest.raises(tracekit.InputError, match=r"'y' in .* not numeric"):
        read_data(str(tmp_path / "d.npz"))


def test_data_is_matched_to_the_models_parameters():
    def model(x, y=None):
        pass

    with pytest.warns(tracekit.TracekitWarning, match="does not take 'N'"):
        assert taken_names(model, ["x", "N"], []) == ["x"]
    with pytest.raises(tracekit.InputError, match="has 'Y', but the model takes 'y'"):
        taken_names(model, ["x", "Y"], [])
    with pytest.raises(tracekit.InputError, match=r"needs 'x'.*--data"):
        taken_names(model, [], [])
    assert taken_names(lambda **data: None, ["N"], []) == ["N"]


@pytest.mark.parametrize("text", ["{secret: hunter2}", "secret=hunter2"])
def test_a_bad_option_is_not_quoted(text):
    with pytest.raises(tracekit.InputError, match="--storage-options") as caught:
        json_option("--storage-options", text)
    assert "hunter2" not in str(caught.value)

"""The keys of what is stored are the format, so no renaming in the code may change them."""

import json
import zlib

import google_crc32c
import numpy as np
import pytest

import tracekit
from support import draws, schema
from tracekit import ArraySpec, Layout, Manifest
from tracekit.format.checkpoint import load_state
from tracekit.format.manifest import Saved
from tracekit.format.state import encode_state
from tracekit.trace import view_of


def entry(group, name, dims, shape, dtype, role):
    return {
        "group": group,
        "name": name,
        "dims": dims,
        "shape": shape,
        "dtype": dtype,
        "chunks": [1] * len(shape),
        "shards": shape,
        "role": role,
        "label": name.upper(),
        "attrs": {"units": "m"},
    }


DOCUMENT = {
    "format_version": 1,
    "id": "abc",
    "status": "stopped",
    "layout": {
        "attrs": {"note": "plain"},
        "arrays": [
            entry("posterior", "chain", ["chain"], [1], "int64", "range"),
            entry("posterior", "draw", ["draw"], [9], "int64", "range"),
            entry("posterior", "x", ["chain", "draw"], [1, 9], "float32", "draws"),
            entry("tracekit_state", "slots", ["slots"], [400], "uint8", "state"),
        ],
    },
    "counts": {"posterior": [4]},
    "attrs": {"pair": {"$type": "tuple", "value": [1, 2]}},
    "run": {"warmup": 3, "draws": 9},
    "fingerprint": {"sites": {}},
    "progress": {"reason": "callback"},
    "checkpoint": [None, [1, 20, 300]],
    "derived": {"log_likelihood": "token"},
    "writer": "def",
    "rewinds": [{"posterior": 2}],
}


@pytest.mark.parametrize("table", ["AQAAAA==", [[1, 7], None]])
def test_a_manifest_is_read_from_and_written_to_the_pinned_keys(table):
    document = DOCUMENT | {"format_version": 2, "checksums": table, "serial": 5}
    document["replaces"] = ["old", False]
    canonical = json.dumps(document, sort_keys=True, separators=(",", ":"))
    document["checksum"] = zlib.crc32(canonical.encode())
    manifest = Manifest.from_json(json.dumps(document))
    assert manifest.to_json() == json.dumps(document, separators=(",", ":"))
    assert manifest.checksums in (b"\1\0\0\0", ((1, 7), None))
    assert manifest.checkpoint == (None, Saved(slot=1, size=20, checksum=300))
    assert manifest.layout.arrays[2] == ArraySpec(
        group="posterior",
        name="x",
        dims=("chain", "draw"),
        shape=(1, 9),
        dtype="float32",
        chunks=(1, 1),
        shards=(1, 9),
        role="draws",
        label="X",
        attrs={"units": "m"},
    )


def test_optional_keys_have_defaults_and_unknown_ones_are_ignored():
    document = {key: DOCUMENT[key] for key in ("format_version", "id", "status", "counts")}
    arrays = [
        {key: value for key, value in array.items() if key not in ("label", "attrs")}
        for array in DOCUMENT["layout"]["arrays"]
    ]
    manifest = Manifest.from_json(json.dumps({**document, "layout": {"arrays": arrays}, "new": 1}))
    assert manifest == Manifest(
        "abc", "stopped", Layout(manifest.layout.arrays), {"posterior": (4,)}
    )
    assert all((array.label, array.attrs) == (array.name, {}) for array in manifest.layout.arrays)


@pytest.mark.parametrize("key", ["format_version", "id", "status", "layout", "counts"])
def test_a_missing_required_key_is_damage(key):
    with pytest.raises(tracekit.FormatError, match=f"damaged.*{key}"):
        Manifest.from_json(json.dumps({k: v for k, v in DOCUMENT.items() if k != key}))


def test_a_state_is_encoded_as_pinned():
    header = b'{"dict": {"a": {"list": [1, {"tuple": [{"array": ["int16", [2]]}]}]}}}'
    stored = np.concatenate(encode_state({"a": [1, (np.array([1, 2], ">i2"),)]})).tobytes()
    assert stored == len(header).to_bytes(8, "little") + header + b"\1\0\2\0"


def test_the_checkpoint_of_a_trace_writer_has_the_pinned_keys(target):
    with tracekit.TraceWriter(target, schema(1)) as writer:
        writer.append(**draws(0, 0, 2))
        writer.flush(state="mine")
    sink = tracekit.sinks()["zarr"].info.open(tracekit.Target(str(target)), False)
    saved = load_state(sink.manifest(), 0, sink.read)
    sink.close()
    counts = {"posterior": (2,), "sample_stats": (2,)}
    assert saved == {"counts": counts, "state": "mine", "in_step": True}


def test_the_table_of_checksums_is_as_the_format_describes_it(target):
    with tracekit.TraceWriter(target, schema(2, coords={"k": ["a", "ø", "c"]})) as writer:
        writer.append(**draws(1, 0, 2))
    manifest = view_of(writer.finalize()).manifest

    def checksum(place, data):
        return google_crc32c.value(f"{manifest.id} {place} ".encode() + data)

    values = draws(1, 0, 2)
    assert np.frombuffer(manifest.checksums, "<u4").tolist() == [
        checksum("posterior/k 0", b'["a","\\u00f8","c"]'),
        *(0, checksum("posterior/x 1,0,0", values["posterior"]["x"].tobytes())),
        *(0, checksum("sample_stats/lp 1,0", values["sample_stats"]["lp"].tobytes())),
    ]

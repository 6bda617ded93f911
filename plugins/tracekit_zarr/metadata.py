"""The `zarr.json` documents of a trace. The root's one is the commit."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from tracekit import ArraySpec, InputError, Manifest

FILE = "zarr.json"
MANIFEST_ATTRIBUTE = "tracekit_manifest"

Document = dict[str, Any]

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CHECKSUM = {"name": "crc32c"}
# One folder for each array, rather than one for each shard's coordinates.
_KEY_ENCODING = {"name": "default", "configuration": {"separator": "."}}
_HIGHEST_LEVEL = {"zstd": 15, "gzip": 9}  # beyond 15, zstd takes tens of MiB


def compressor(options: Mapping[str, Any]) -> Document | None:
    """The codec that `sink_options` ask for."""
    name, level = options.get("compression"), options.get("level", 3)
    if options.keys() - {"compression", "level"} or name not in (None, *_HIGHEST_LEVEL):
        raise InputError(
            "A Zarr store's sink_options are compression ('zstd' or 'gzip') and level, "
            "as in {'compression': 'zstd', 'level': 3}. Correct them, or leave them out."
        )
    if name is None and "level" not in options:
        return None
    if name is None or type(level) is not int or not 1 <= level <= _HIGHEST_LEVEL[name]:
        raise InputError("level needs a compression, and is from 1 to 9; for zstd, to 15.")
    checksum = {"checksum": False} if name == "zstd" else {}
    return {"name": name, "configuration": {"level": level, **checksum}}


def stored_compressor(array: Any) -> Document | None:
    """Read it from the document of one sharded array: a trace has one for all its arrays."""
    (sharding,) = array["codecs"]
    for codec in sharding["configuration"]["codecs"][1:-1]:
        return compressor({"compression": codec["name"], "level": codec["configuration"]["level"]})
    return None


def array_document(
    array: ArraySpec, shape: tuple[int, ...], compression: Document | None
) -> Document:
    text = array.dtype == "str"
    codecs: list[Any] = [{"name": "vlen-utf8", "configuration": {}} if text else _BYTES, _CHECKSUM]
    grid = array.chunks
    if array.shape and not text:
        codecs[1:1] = [compression] if compression else []
        sharding = {
            "chunk_shape": list(array.chunks),
            "codecs": codecs,
            "index_codecs": [_BYTES, _CHECKSUM],
            "index_location": "end",
        }
        codecs, grid = [{"name": "sharding_indexed", "configuration": sharding}], array.shards
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": "string" if text else array.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(grid)}},
        "chunk_key_encoding": _KEY_ENCODING,
        "fill_value": _fill_value(array.numpy_dtype),
        "codecs": codecs,
        "dimension_names": list(array.dims),
        "attributes": dict(array.attrs),
    }


def _fill_value(dtype: np.dtype[Any]) -> Any:
    """Choose one that draws seldom have.

    When xarray writes an array back, it deletes the chunks that hold nothing else, and those then
    read as damage. With False, that would be `diverging` in every healthy run.
    """
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return {"b": True, "f": "NaN", "c": ["NaN", "NaN"], "O": ""}[dtype.kind]


def is_as_we_encode(text: bytes) -> bool:
    """Return whether tracekit wrote a root document, rather than a library that edited it."""
    return text.startswith(encode(group_document({})).removesuffix(b"}}"))


def is_our_array(node: Document) -> bool:
    """Return whether `array_document` made this document."""
    codecs = json.dumps(node.get("codecs"))
    return node.get("chunk_key_encoding") == _KEY_ENCODING and _CHECKSUM["name"] in codecs


def group_document(attrs: Mapping[str, Any]) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": dict(attrs)}


def claim_document() -> Document:
    """The root before the first commit. It marks whatever is in the folder as ours to remove."""
    return group_document({MANIFEST_ATTRIBUTE: None})


def root_document(manifest: Manifest, compression: Document | None) -> Document:
    """The manifest, with consolidated metadata that shows other readers just what is committed."""
    layout = manifest.layout
    shown = [array for array in layout.arrays if array.role != "state"]
    nodes = {array.group: group_document(layout.attrs) for array in shown}
    nodes |= {a.path: array_document(a, manifest.shape_of(a), compression) for a in shown}
    return consolidated_group({**layout.attrs, MANIFEST_ATTRIBUTE: manifest.to_json()}, nodes)


def consolidated_group(attrs: Mapping[str, Any], nodes: Mapping[str, Document]) -> Document:
    """Make the document of a group that lists these nodes, by their paths within it."""
    listed = {"kind": "inline", "must_understand": False, "metadata": dict(nodes)}
    return {**group_document(attrs), "consolidated_metadata": listed}


def json_value(value: Any) -> Any:
    """Return an attribute that may hold NumPy's types as one that holds only JSON's."""
    return json.loads(
        json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    )


def encode(document: Document) -> bytes:
    """Users' attributes may hold NaN, which zarr-python writes and reads as Python does."""
    return json.dumps(document).encode()

"""The `zarr.json` documents of a trace. The root's one is the commit."""

import json
from collections.abc import Mapping
from typing import Any

from tracekit import ArraySpec, Manifest

FILE = "zarr.json"
MANIFEST_ATTRIBUTE = "tracekit_manifest"

Document = dict[str, Any]

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CHECKSUM = {"name": "crc32c"}
_FILL_VALUES = {"b": False, "i": 0, "u": 0, "f": "NaN", "c": ["NaN", "NaN"], "O": ""}


def array_document(array: ArraySpec, shape: tuple[int, ...]) -> Document:
    text = array.dtype == "str"
    codecs: list[Any] = [{"name": "vlen-utf8", "configuration": {}} if text else _BYTES, _CHECKSUM]
    grid = array.chunks
    if array.shape and not text:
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
        # One folder for each array, rather than one for each shard's coordinates.
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": _FILL_VALUES[array.numpy_dtype.kind],
        "codecs": codecs,
        "dimension_names": list(array.dims),
        "attributes": dict(array.attrs),
    }


def group_document(attrs: Mapping[str, Any]) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": dict(attrs)}


def claim_document() -> Document:
    """The root before the first commit. It marks whatever is in the folder as ours to remove."""
    return group_document({MANIFEST_ATTRIBUTE: None})


def root_document(manifest: Manifest) -> Document:
    """The manifest, with consolidated metadata that shows other readers just what is committed."""
    layout = manifest.layout
    nodes = {group: group_document(layout.attrs) for group in layout.groups}
    nodes |= {a.path: array_document(a, manifest.shape_of(a)) for a in layout.arrays}
    return {
        **group_document({**layout.attrs, MANIFEST_ATTRIBUTE: manifest.to_json()}),
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes},
    }


def encode(document: Document) -> bytes:
    return json.dumps(document, allow_nan=False).encode()

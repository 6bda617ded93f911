"""Making and reading the `zarr.json` documents of a trace. Replacing the root's is the commit."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tracekit.errors import FormatError, InputError, TargetError
from tracekit.format.arrays import ArraySpec
from tracekit.format.manifest import Manifest
from tracekit.sinkkit.files import Files
from tracekit.target import Target

ZARR_JSON = "zarr.json"
MANIFEST_ATTRIBUTE = "tracekit_manifest"
SPARE_MANIFEST = "posterior/draw/tracekit_manifest.json"
"""A second copy, as xarray replaces all of the root's attributes when it adds one.

No library looks inside an array's folder.
"""

Document = dict[str, Any]
"""The parsed JSON of a group, an array or a codec."""

_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_TEXT_CODEC = {"name": "vlen-utf8", "configuration": {}}
_CHECKSUM_CODEC = {"name": "crc32c"}
# This gives one folder for each array, rather than one for each index of a shard.
_KEY_ENCODING = {"name": "default", "configuration": {"separator": "."}}
_MAX_LEVEL = {"zstd": 15, "gzip": 9}  # beyond 15, zstd takes tens of MiB
_MAX_NAMES_SHOWN = 5


def compression_codec(options: Mapping[str, Any]) -> Document | None:
    """Check `sink_options`, and return the codec that they ask for, if any."""
    name, level = options.get("compression"), options.get("level", 3)
    if options.keys() - {"compression", "level"} or name not in (None, *_MAX_LEVEL):
        raise InputError(
            "A Zarr store's sink_options are compression ('zstd' or 'gzip') and level, "
            "as in {'compression': 'zstd', 'level': 3}. Correct them, or leave them out."
        )
    if name is None and "level" not in options:
        return None
    if name is None or type(level) is not int or not 1 <= level <= _MAX_LEVEL[name]:
        raise InputError(
            "In sink_options, level needs a compression, and must be an integer from 1 to 9 for "
            "gzip or from 1 to 15 for zstd."
        )
    checksum = {"checksum": False} if name == "zstd" else {}
    return {"name": name, "configuration": {"level": level, **checksum}}


def array_document(
    array: ArraySpec, shape: tuple[int, ...], compression: Document | None
) -> Document:
    """Return an array's document at this shape. Text and scalars have no shards or compression."""
    is_text = array.dtype == "str"
    codecs: list[object] = [_TEXT_CODEC if is_text else _BYTES_CODEC, _CHECKSUM_CODEC]
    grid = array.chunks
    if array.shape and not is_text:
        sharding = {
            "chunk_shape": list(array.chunks),
            "codecs": [_BYTES_CODEC, compression, _CHECKSUM_CODEC] if compression else codecs,
            "index_codecs": [_BYTES_CODEC, _CHECKSUM_CODEC],
            "index_location": "end",
        }
        codecs, grid = [{"name": "sharding_indexed", "configuration": sharding}], array.shards
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": "string" if is_text else array.dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(grid)}},
        "chunk_key_encoding": _KEY_ENCODING,
        "fill_value": _fill_value(array.numpy_dtype),
        "codecs": codecs,
        "dimension_names": list(array.dims),
        "attributes": dict(array.attrs),
    }


def _fill_value(dtype: np.dtype) -> object:
    """Choose a fill value that draws seldom have.

    When xarray writes an array back, it deletes the chunks that hold nothing else, and those then
    read as damage. With False, that would be `diverging` in every healthy run.
    """
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return {"b": True, "f": "NaN", "c": ["NaN", "NaN"], "O": ""}[dtype.kind]


def is_our_array(node: Document) -> bool:
    """Return whether `array_document` made this document."""
    codecs = json.dumps(node.get("codecs"))
    return node.get("chunk_key_encoding") == _KEY_ENCODING and _CHECKSUM_CODEC["name"] in codecs


def is_trace_root(node: Document) -> bool:
    """Return whether this is the root of a trace, such as one that lies inside another."""
    return MANIFEST_ATTRIBUTE in (node.get("attributes") or {})


def group_document(attrs: Mapping[str, object]) -> Document:
    """Return the document of a group with these attributes."""
    return {"zarr_format": 3, "node_type": "group", "attributes": dict(attrs)}


def consolidated_group(attrs: Mapping[str, object], nodes: Mapping[str, Document]) -> Document:
    """Return the document of a group that lists these nodes, by their paths within it."""
    listed = {"kind": "inline", "must_understand": False, "metadata": dict(nodes)}
    return {**group_document(attrs), "consolidated_metadata": listed}


def encode(document: Document) -> bytes:
    """Serialize a document. Attributes may hold NaN, which zarr-python spells as Python does."""
    return json.dumps(document).encode()


def join(*names: str) -> str:
    """Join the parts of a path. The root's path is the empty string."""
    return "/".join(filter(None, names))


def read_node(files: Files, path: str) -> Document:
    """Read the document of a Zarr v3 group or array. It is empty if there is no valid one."""
    try:
        node = json.loads(files.get(join(path, ZARR_JSON)) or b"")
    except (ValueError, RecursionError):
        return {}
    is_node = isinstance(node, dict) and node.get("node_type") in ("group", "array")
    return node if is_node and isinstance(node.get("attributes") or {}, dict) else {}


def write_node(files: Files, path: str, document: Document) -> None:
    """Store the document of a group or an array."""
    files.put(join(path, ZARR_JSON), encode(document))


class Root(NamedTuple):
    """The root document as it is stored, and the manifest and compression that it records."""

    text: bytes | None
    manifest: Manifest | None = None
    compression: Document | None = None


def read_root(files: Files, target: Target, known: Root | None) -> Root:
    """Read the root, or raise an error that says what is there instead of a trace.

    If its text is the same as that of `known`, then `known` is returned without parsing it again.
    """
    text = files.get(ZARR_JSON)
    if text is None:
        if names := sorted(files.names()):
            shown = ", ".join(map(repr, names[:_MAX_NAMES_SHOWN]))
            raise _not_a_trace(target, f"a folder that holds {shown} but no {ZARR_JSON}")
        return Root(None)
    if known is not None and known.text == text:
        return known
    try:
        document = json.loads(text)
        attrs = dict(document.get("attributes") or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        if MANIFEST_ATTRIBUTE.encode() in text or files.get(SPARE_MANIFEST):
            raise TargetError(
                f"The {ZARR_JSON} of the trace {target} is truncated or damaged: its "
                f"{len(text):,} bytes are not valid JSON. Restore it from a copy."
            ) from None
        raise _not_a_trace(target, f"a folder whose {ZARR_JSON} is not valid JSON") from None
    if MANIFEST_ATTRIBUTE not in attrs:
        if (manifest := _read_spare_manifest(files)) is None:
            raise _not_a_trace(target, "a Zarr store that another program wrote or rewrote")
    elif attrs[MANIFEST_ATTRIBUTE] is None:  # a writer has claimed the folder, but not committed
        return Root(text)
    else:
        manifest = Manifest.from_json(attrs[MANIFEST_ATTRIBUTE])
        # A program that edited the root may have put back attributes that it read long before.
        # It can be told from tracekit by how the text begins.
        is_edited = not text.startswith(encode(group_document({})).removesuffix(b"}}"))
        if is_edited and (spare := _read_spare_manifest(files)) and _is_later(spare, manifest):
            manifest = spare
    try:
        nodes = (document.get("consolidated_metadata") or {}).get("metadata", {})
        array = nodes.get("posterior/draw") or read_node(files, "posterior/draw")
        return Root(text, manifest, _stored_compression(array))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(
            f"The metadata of {target} was damaged or rewritten. Read it with xarray, "
            "or restore it from a copy."
        ) from error


def _stored_compression(array: Document) -> Document | None:
    """Return the compression of one sharded array, which all arrays of its trace share."""
    (sharding,) = array["codecs"]
    if not (codecs := sharding["configuration"]["codecs"][1:-1]):
        return None
    level = codecs[0]["configuration"]["level"]
    return compression_codec({"compression": codecs[0]["name"], "level": level})


def _read_spare_manifest(files: Files) -> Manifest | None:
    """Read the spare manifest, unless another program or version 0.1.0 has resized the trace."""
    if (text := files.get(SPARE_MANIFEST)) is None:
        return None
    manifest = Manifest.from_json(text)
    (draws,) = (array for array in manifest.layout.arrays if array.path == "posterior/draw")
    stored_shape = tuple(read_node(files, draws.path).get("shape", ()))
    return manifest if stored_shape in (draws.shape, manifest.shape_of(draws)) else None


def _is_later(spare: Manifest, in_root: Manifest) -> bool:
    """Return whether the spare manifest is the later of the two.

    Every writer stores the spare one first, except those of version 0.1.0, which have no name.
    """
    has_more = sum(spare.counts["posterior"]) > sum(in_root.counts["posterior"])
    return has_more or in_root.writer not in ("", spare.writer)


def _not_a_trace(target: Target, found: str) -> TargetError:
    """Return the error for a target that holds something else."""
    return TargetError(f"{target} is {found}. It is not a tracekit trace, and is left as it is.")

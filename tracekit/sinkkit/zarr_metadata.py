"""Making and reading the `zarr.json` documents of a trace. Replacing the root's is the commit."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tracekit.errors import SALVAGE_ADVICE, FormatError, InputError, ManifestError, TargetError
from tracekit.format.arrays import ArraySpec
from tracekit.format.manifest import Manifest
from tracekit.format.migrate import is_later_in_format_1, is_spare_outdated
from tracekit.sinkkit.files import Files
from tracekit.target import Target

ZARR_JSON = "zarr.json"
MANIFEST_ATTRIBUTE = "tracekit_manifest"
SPARE_MANIFEST = "posterior/draw/tracekit_manifest.json"
"""A second copy, in case the root is damaged, or xarray replaces its attributes when it adds one.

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
    array: ArraySpec, shape: tuple[int, ...], compression: Document | None, sharded: bool = True
) -> Document:
    """Return an array's document at this shape. Text and scalars have no shards or compression."""
    is_text = array.dtype == "str"
    codecs: list[object] = [_TEXT_CODEC if is_text else _BYTES_CODEC, _CHECKSUM_CODEC]
    grid = array.chunks
    if sharded and array.shape and not is_text:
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
    damage: ManifestError | None = None
    """Why the trace must not be opened. `manifest` is then the spare copy, if that is sound."""


def read_root(files: Files, target: Target, known: Root | None) -> Root:
    """Read the root, or raise an error that says what is there instead of a trace.

    If its text is the same as that of `known`, then `known` is returned without parsing it again.
    """
    text = files.get(ZARR_JSON)
    if text is not None and known is not None and known.text == text and not known.damage:
        return known
    if text is None and not (names := sorted(files.names())):
        return Root(None)
    spare = _read_spare_manifest(files)
    try:
        document, manifest = _parse_root(text, spare)
    except FormatError as error:
        if files.get(ZARR_JSON) != text:  # a writer has replaced the trace meanwhile
            return read_root(files, target, None)
        copies = error.copies if isinstance(error, ManifestError) else [spare] * bool(spare)
        if not copies and not isinstance(error, ManifestError):
            raise
        remedy = SALVAGE_ADVICE if copies else "Restore it from a copy."
        cause = str(error).removesuffix(" Restore it from a copy.")
        damage = ManifestError(
            f"Could not read the {ZARR_JSON} of {target}. {cause} {remedy}", copies
        )
        return Root(text, spare, _compression_of({}, files, target) if spare else None, damage)
    if text is None:
        shown = ", ".join(map(repr, names[:_MAX_NAMES_SHOWN]))
        raise _not_a_trace(target, f"a folder that holds {shown} but no {ZARR_JSON}")
    if document is None:
        raise _not_a_trace(target, f"a folder whose {ZARR_JSON} is not valid JSON")
    if manifest is not None:
        return Root(text, manifest, _compression_of(document, files, target))
    if MANIFEST_ATTRIBUTE not in (document.get("attributes") or {}):
        raise _not_a_trace(target, "a Zarr store that another program wrote or rewrote")
    return Root(text)  # a writer has claimed the folder, but not committed


def _parse_root(
    text: bytes | None, spare: Manifest | None
) -> tuple[Document | None, Manifest | None]:
    """Return the root's document and the manifest that counts. Raise if it is a damaged trace's."""
    try:
        document = json.loads(text or b"")
        attrs = dict(document.get("attributes") or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        if spare is None and MANIFEST_ATTRIBUTE.encode() not in (text or b""):
            return None, None
        cause = "It is missing."
        if text is not None:
            cause = f"It is truncated or damaged: its {len(text):,} bytes are not valid JSON."
        raise ManifestError(cause, [spare] * bool(spare)) from None
    if MANIFEST_ATTRIBUTE not in attrs:
        return document, spare
    # Since format 2, the spare copy is stored after the root and removed before it. So it is ahead
    # only if an older root has been put back.
    can_tell = spare is not None and spare.format_version > 1
    if attrs[MANIFEST_ATTRIBUTE] is None:
        return document, spare if can_tell else None
    manifest = Manifest.from_json(attrs[MANIFEST_ATTRIBUTE])
    if spare is None:
        return document, manifest
    if can_tell and spare.id != manifest.id:
        cause = f"It and {SPARE_MANIFEST} belong to different runs."
        raise ManifestError(cause, [spare, manifest])
    if can_tell or manifest.format_version > 1:
        return document, spare if spare.serial > manifest.serial else manifest
    # A program that edited the root may have put back attributes that it read long before. It can
    # be told from tracekit by how the text begins.
    is_edited = not (text or b"").startswith(encode(group_document({})).removesuffix(b"}}"))
    return document, spare if is_edited and is_later_in_format_1(spare, manifest) else manifest


def _compression_of(document: Document, files: Files, target: Target) -> Document | None:
    """Return the compression that all of a trace's arrays share."""
    try:
        nodes = (document.get("consolidated_metadata") or {}).get("metadata", {})
        array = nodes.get("posterior/draw") or read_node(files, "posterior/draw")
        (sharding,) = array["codecs"]
        if not (codecs := sharding["configuration"]["codecs"][1:-1]):
            return None
        level = codecs[0]["configuration"]["level"]
        return compression_codec({"compression": codecs[0]["name"], "level": level})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(
            f"The metadata of {target} was damaged or rewritten. Read it with xarray, "
            "or restore it from a copy."
        ) from error


def _read_spare_manifest(files: Files) -> Manifest | None:
    """Read the spare manifest, unless it is damaged or outdated."""
    try:
        manifest = Manifest.from_json(files.get(SPARE_MANIFEST) or b"")
    except FormatError:
        return None

    def read_shape(path: str) -> tuple[int, ...]:
        return tuple(read_node(files, path).get("shape", ()))

    return None if is_spare_outdated(manifest, read_shape) else manifest


def _not_a_trace(target: Target, found: str) -> TargetError:
    """Return the error for a target that holds something else."""
    return TargetError(f"{target} is {found}. It is not a tracekit trace, and is left as it is.")

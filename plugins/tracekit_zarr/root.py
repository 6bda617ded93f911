"""Reading the manifest from the root of a Zarr store, or saying what is there instead."""

import json
from typing import NamedTuple

from tracekit import FormatError, Manifest, Target, TargetError
from tracekit_zarr import metadata
from tracekit_zarr.additions import read_node
from tracekit_zarr.files import TICKETS, Files

SPARE_MANIFEST = "posterior/draw/tracekit_manifest.json"
"""xarray replaces all of the root's attributes when it adds one. No library looks in here."""

_NAMES_SHOWN = 5


class Root(NamedTuple):
    """The root document as it is stored, and what it says."""

    text: bytes | None
    manifest: Manifest | None = None
    compression: metadata.Document | None = None


def read_root(files: Files, target: Target, known: Root | None) -> Root:
    """Read the root. If it is the same as `known`, it is not parsed again."""
    text = files.get(metadata.FILE)
    if text is None:
        if names := sorted(set(files.names()) - {TICKETS}):
            shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
            raise _not_a_trace(target, f"a folder that holds {shown} but no {metadata.FILE}")
        return Root(None)
    if known is not None and known.text == text:
        return known
    try:
        document = json.loads(text)
        attrs = dict(document.get("attributes") or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        if metadata.MANIFEST_ATTRIBUTE.encode() in text or files.get(SPARE_MANIFEST):
            raise TargetError(
                f"The {metadata.FILE} of the trace {target} is truncated or damaged: its "
                f"{len(text):,} bytes are not valid JSON. Restore it from a copy."
            ) from None
        raise _not_a_trace(target, f"a folder whose {metadata.FILE} is not valid JSON") from None
    if metadata.MANIFEST_ATTRIBUTE not in attrs:
        if (manifest := _spare_manifest(files)) is None:
            raise _not_a_trace(target, "a Zarr store that another program wrote or rewrote")
    elif (stored := attrs[metadata.MANIFEST_ATTRIBUTE]) is None:
        return Root(text)
    else:
        manifest = Manifest.from_json(stored)
        # A program that edited the root may have put back attributes that it read long before.
        spare = None if metadata.is_as_we_encode(text) else _spare_manifest(files)
        if spare is not None and _is_later(spare, manifest):
            manifest = spare
    try:
        nodes = (document.get("consolidated_metadata") or {}).get("metadata", {})
        array = nodes.get("posterior/draw") or read_node(files, "posterior/draw")
        return Root(text, manifest, metadata.stored_compressor(array))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(
            f"The metadata of {target} was damaged or rewritten. Read it with xarray, "
            "or restore it from a copy."
        ) from error


def _spare_manifest(files: Files) -> Manifest | None:
    """Return None if another program, or version 0.1.0, has changed the trace's length since."""
    if (text := files.get(SPARE_MANIFEST)) is None:
        return None
    manifest, node = Manifest.from_json(text), read_node(files, "posterior/draw") or {}
    (draws,) = (array for array in manifest.layout.arrays if array.path == "posterior/draw")
    lengths = draws.shape, manifest.shape_of(draws)
    return manifest if tuple(node.get("shape", ())) in lengths else None


def _is_later(spare: Manifest, other: Manifest) -> bool:
    """Every writer but those of version 0.1.0, which have no name, stores the spare one first."""
    has_more = sum(spare.counts["posterior"]) > sum(other.counts["posterior"])
    return has_more or other.writer not in ("", spare.writer)


def _not_a_trace(target: Target, found: str) -> TargetError:
    return TargetError(f"{target} is {found}. It is not a tracekit trace, and is left as it is.")

"""Where a trace waits until it replaces another, and what their two manifests say of that."""

import dataclasses
import os
import posixpath
from pathlib import Path

from tracekit.format.manifest import Manifest
from tracekit.target import Target

_MARK = "tracekit-incoming"


def incoming_target(target: Target) -> Target:
    """Return the place for the trace that is to replace the one at `target`.

    On a disk it is in a folder of its own, which hides all of any sink's files from those who may
    not read the target. Where nothing can be put beside the target, it goes inside it.
    """
    if target.scheme is not None:
        return dataclasses.replace(target, location=_beside_url(target.location), replaces=target)
    path = Path(target.location)
    beside, inside = Path(f"{path}.{_MARK}"), path / _MARK
    is_cut_off = os.path.ismount(path) or not os.access(path.parent, os.W_OK)
    goes_inside = os.path.exists(inside) or (is_cut_off and path.is_dir() and not beside.exists())
    location = str((inside if goes_inside else beside) / path.name)
    return dataclasses.replace(target, location=location, given_path=None, replaces=target)


def is_meant_for(incoming: Manifest, present: Manifest | None) -> bool:
    """Return whether an incoming trace is still to take the place of what the target holds."""
    if incoming.replaces is None:
        return False
    return present is None or present.id == incoming.replaces.id or _is_arriving(incoming, present)


def has_displaced(incoming: Manifest, present: Manifest | None) -> bool:
    """Return whether the old trace is gone, and the incoming one not yet whole in its place."""
    is_due = incoming.replaces is not None and incoming.replaces.is_due
    return is_due and (present is None or _is_arriving(incoming, present))


def is_left_over(incoming: Manifest, present: Manifest | None) -> bool:
    """Return whether this is a part of a conversion, or was left by a finished replacement."""
    displaced = present.replaces.id if present and present.replaces else None
    is_second_copy = present is not None and present.id == incoming.id and not present.replaces
    return incoming.replaces is None or incoming.id == displaced or is_second_copy


def describe_wait(incoming: Target) -> str:
    """Say where an unfinished replacement is, and what the user can do about it."""
    return (
        f"The old trace stays at {incoming.replaces} until its replacement at {incoming} is "
        "complete. To remove either of the two now, call tracekit.remove with only='old' or "
        "only='new' (tracekit remove --only)."
    )


def _is_arriving(incoming: Manifest, present: Manifest) -> bool:
    """Return whether the target holds an unfinished copy of the incoming trace."""
    return present.id == incoming.id and present.replaces is not None


def _beside_url(url: str) -> str:
    """Change the name in a URL. A bucket or a host keeps its own, as another could be anyone's."""
    links = url.split("::")
    at = next(i for i, link in enumerate(links) if "://" in link)
    address, mark, query = links[at].partition("?")
    scheme, _, path = address.partition("://")
    path = path.rstrip("/")
    is_bucket = "/" not in path and scheme not in ("memory", "local", "file")
    name = f"{path}/{_MARK}" if is_bucket else f"{path}.{_MARK}{posixpath.splitext(path)[1]}"
    links[at] = f"{scheme}://{name}{mark}{query}"
    return "::".join(links)

"""The folder in which compiled programs are kept from one process to the next."""

import contextlib
import hashlib
import os
import platform
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
from platformdirs.unix import Unix

from tracekit.budget import MIB
from tracekit.models.jax_private import CACHE_ENTRIES, CACHE_WARNING, cache_in

MAX_CACHE_BYTES = 512 * MIB
_FOLDERS_WITH_DATA = "[0-9a-f]" * 12
"""The pattern of the folders of versions before 0.3.0, whose programs could hold data."""


@contextlib.contextmanager
def compile_cache() -> Iterator[Path | None]:
    """Use tracekit's folder as JAX's cache, unless the user has set one up or turned it off.

    The block is given the folder, or None.
    Only what is compiled inside `jax_private.cache_writes` is stored there.
    Warnings are shown when the block ends, except JAX's about the cache. Those mean that a kill
    has cut an entry short. JAX would never replace it, so the cache is emptied.
    """
    config = jax.config.values
    is_users = config["jax_compilation_cache_dir"] or not config["jax_enable_compilation_cache"]
    if (folder := _cache_folder(is_wanted=not is_users)) is None:
        yield None
        return
    caught: list[warnings.WarningMessage] = []
    try:
        with cache_in(folder), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", f".*{CACHE_WARNING}")
            yield folder
    finally:
        others = [warning for warning in caught if CACHE_WARNING not in str(warning.message)]
        for warning in others:
            warnings.showwarning(
                warning.message, warning.category, warning.filename, warning.lineno
            )
        with contextlib.suppress(OSError):  # Another process may be trimming it too.
            _trim(folder, MAX_CACHE_BYTES if others == caught else 0)


def write_entry(path: Path, entry: bytes) -> None:
    """Store an entry whole or not at all. The cache is no reason to fail on a full disk."""
    # Its name is that of an entry, so that what a kill leaves behind is trimmed in time.
    partial = path.with_name(CACHE_ENTRIES.replace("*", f"partial-{uuid.uuid4().hex}"))
    with contextlib.suppress(OSError):
        with partial.open("wb") as file:
            file.write(entry)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def processor(field: str = "model name") -> str:
    """Return a field of /proc/cpuinfo, or the machine's architecture where there is none."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    values = (line.partition(":")[2].strip() for line in lines if line.startswith(field))
    return next(values, platform.machine())


def _cache_folder(*, is_wanted: bool) -> Path | None:
    """Make the cache's folder. Return None if the cache is off or cannot be written."""
    chosen = os.environ.get("TRACEKIT_COMPILE_CACHE")
    is_off = chosen is not None and chosen.lower() in ("", "0", "off")
    try:
        default = Unix("tracekit").user_cache_path / "compiled"
        base = default if is_off or chosen is None else Path(chosen)
        for each in {default, base}:
            _remove_entries_with_data(each)
        if is_off or not is_wanted:
            return None
        # A home folder may be shared by machines that cannot run each other's code.
        machine = hashlib.sha256((processor("flags") + processor("Features")).encode()).hexdigest()
        folder = base / f"programs-{machine[:12]}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _remove_entries_with_data(base: Path) -> None:
    """Delete what earlier versions have cached, on any machine."""
    for folder in base.glob(_FOLDERS_WITH_DATA):
        with contextlib.suppress(OSError):  # Another process may be at it too.
            _trim(folder, 0)
            folder.rmdir()


def _trim(folder: Path, room: int) -> None:
    """Delete empty entries, and the oldest ones beyond `room` bytes."""
    entries = [(path, path.stat()) for path in folder.glob(CACHE_ENTRIES)]
    for path, stat in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        room -= stat.st_size
        if room < 0 or not stat.st_size:
            path.unlink()

"""JAX's persistent cache of compiled programs, for our own compilations only."""

import contextlib
import hashlib
import os
import platform
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from tracekit.budget import MIB

_MOST_BYTES = 512 * MIB


@contextlib.contextmanager
def compile_cache() -> Iterator[None]:
    """A cache that the user has set up in JAX, or turned off there, is left as it is."""
    config = jax.config.values
    theirs = config["jax_compilation_cache_dir"] or not config["jax_enable_compilation_cache"]
    if theirs or (folder := _folder()) is None:
        yield
        return
    ours = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    usual, show, damaged = {name: config[name] for name in ours}, warnings.showwarning, False

    def notice(message: Warning | str, *rest: object) -> None:
        nonlocal damaged
        if "persistent compilation cache" not in str(message):
            return show(message, *rest)  # type: ignore[arg-type]
        damaged = True  # a kill can cut an entry short, and JAX would never replace it
        return None

    try:
        _configure(ours)
        with warnings.catch_warnings():
            warnings.filterwarnings("always", ".*persistent compilation cache")
            warnings.showwarning = notice  # type: ignore[assignment]
            yield
    finally:
        _configure(usual)
        with contextlib.suppress(OSError):  # another process may be tidying it too
            _tidy(folder, 0 if damaged else _MOST_BYTES)


def processor(field: str = "model name") -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    values = (line.partition(":")[2].strip() for line in lines if line.startswith(field))
    return next(values, platform.machine())


def _folder() -> Path | None:
    chosen = os.environ.get("TRACEKIT_COMPILE_CACHE")
    if chosen is not None and chosen.lower() in ("", "0", "off"):
        return None
    try:
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        # A home folder may be shared by machines that cannot run each other's code.
        machine = hashlib.sha256((processor("flags") + processor("Features")).encode()).hexdigest()
        folder = Path(chosen or Path(base, "tracekit", "compiled"), machine[:12])
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()


def _tidy(folder: Path, room: int) -> None:
    entries = [(path, path.stat()) for path in folder.glob("*-cache")]
    for path, stat in sorted(entries, key=lambda entry: -entry[1].st_mtime):
        room -= stat.st_size
        if room < 0 or not stat.st_size:
            path.unlink()

"""Users' names as names that are safe in a file system, in Zarr and in netCDF."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

_MAX_NAME_BYTES = 120  # file systems and netCDF stop at 255
_UNSAFE = re.compile(r'[:*?"<>|#%]|^[. ]|[. ]$')


def stored_names(labels: Iterable[str], without_spaces: Iterable[str] = ()) -> dict[str, str]:
    """Return a distinct stored name for each label, also where the file system ignores case.

    A label that is safe keeps its spelling, unless an earlier one has taken it.
    """
    wanted = {label: _safe(label) for label in labels}
    wanted |= {label: _safe(label.replace(" ", "_")) for label in without_spaces}
    names: dict[str, str] = {}
    taken = set[str]()
    for label in sorted(wanted, key=lambda label: wanted[label] != label):
        numbered = (f"{wanted[label]}~{number}" for number in itertools.count(1))
        candidates = itertools.chain([wanted[label]], numbered)
        names[label] = next(name for name in candidates if _folded(name) not in taken)
        taken.add(_folded(names[label]))
    return names


def _safe(label: str) -> str:
    """Return a label without the characters that some file system or format refuses."""
    name = unicodedata.normalize("NFC", label).replace("/", ".").replace("\\", ".")
    name = "".join(char if char.isprintable() else "_" for char in name)
    name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = re.sub("^__+", "_", _UNSAFE.sub("_", name))  # Zarr reserves the prefix "__"
    return name.replace(".", "_") if _folded(name) == "zarr.json" else name


def _folded(name: str) -> str:
    """Return the form in which a file system that ignores case compares names."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())

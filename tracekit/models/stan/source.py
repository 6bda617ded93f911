"""`tracekit.StanModel`: a Stan program with its data. Importing this file imports no JAX."""

import contextlib
import hashlib
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracekit.errors import InputError, ModelError
from tracekit.models.stan.r_dump import read_r_dump
from tracekit.models.stan.text import (
    has_complex_numbers,
    has_derived_blocks,
    line_of_data,
    with_includes,
    without_generated_quantities,
)
from tracekit.validation import describe, printable, require_package

_DATA_SEED = 1234
"""For the random numbers of `transformed data`. All chains and all resumes must share them."""
_LIBRARY_ENDINGS = (".so", ".dylib")
STAN_ENDINGS = (".stan", *_LIBRARY_ENDINGS)

_NAMES_A_VARIABLE = re.compile(r"(?:name=|unknown int |data variable |check: |Variable: )(\w+)")
_IS_UNSUPPORTED = re.compile(r"^(stanli( compile| prepare_data)?|mir):|MIR interpreter")

_IS_A_BUG = re.compile(
    r"\b(index|gather|range|slice|column|element)\b.*\bout of (range|bounds)|\] out of bounds"
    r"|\b(size|width|shape|dimension|length|row|column) mismatch|must (match in|be the same) size"
    r"|^stanli (compile|write_array)|^mir:"
)
_EXCERPT = re.compile(r"(?s)-{20,}\n(.*?)\n *-{20,}")
_PLACE = re.compile(r"\(in '(.+?)', line (\d+), column (\d+)")

_loaded_libraries: dict[Path, str] = {}
"""The hash that each had. A process cannot load another file from the same path."""


class StanModel:
    """A Stan program with its data, to pass to `sample` in place of a model.

    Both are read now, so a later change to them does not reach a run.

    Args:
        path: A ".stan" file, with any `#include` beside it, or a library compiled by BridgeStan.
        data: A dict, or the path of a file in Stan's JSON format or R's dump format.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        data: Mapping[str, object] | str | os.PathLike[str] | None = None,
    ) -> None:
        for package in ("stanli", "bridgestan", "numba"):
            require_package(package, f"A Stan program needs {package}", extra="stan")
        if not isinstance(path, str | os.PathLike) or not str(path).lower().endswith(STAN_ENDINGS):
            raise InputError("StanModel takes the path of a .stan file, or of a compiled library.")
        file = Path(path).expanduser().resolve()
        if not file.is_file():
            raise InputError(f"There is no model file {str(path)!r}. Check the path.")
        self.source = StanSource(file, _as_json({} if data is None else data))


class StanSource:
    """What a `StanModel` has read. A worker of a cluster needs no file but a compiled library."""

    def __init__(self, path: Path, data: str) -> None:
        self.path, self.data = path, data
        self.is_compiled = path.suffix.lower() in _LIBRARY_ENDINGS
        self._text = "" if self.is_compiled else _read(path)
        self._codes = [] if self.is_compiled else self._translate()
        self.hash = _hash(path.read_bytes() if self.is_compiled else self._codes[-1].encode())

    def load(self) -> list[Any]:
        """Return BridgeStan's models, of which the last has the generated quantities."""
        try:
            if self.is_compiled:
                return [self._load_library()]
            return list(map(self._load_program, self._codes))
        except (RuntimeError, RuntimeWarning, OSError, AttributeError) as error:
            raise self._error(self._with_remedy(str(error))) from None

    def is_fatal(self, message: str) -> bool:
        """Return whether Stan would stop for this error. One code serves all, so the text tells."""
        if place := _PLACE.search(message):
            with contextlib.suppress(InputError, IndexError):  # The program may have been moved.
                line = _read(self.path.parent / place[1]).splitlines()[int(place[2]) - 1]
                if line[int(place[3]) :].startswith("fatal_error"):
                    return True
        return bool(_IS_A_BUG.search(message))

    def _translate(self) -> list[str]:
        """Return stanli's code for the program and, before that, without any generated quantities.

        stanli computes those whenever it is asked for a value, and gives no value if they fail.
        """
        import stanli

        folder = self.path.parent
        try:
            code = stanli.stan_to_mir(self._text, include_paths=folder)
        except RuntimeError as error:
            raise self._error(str(error).replace("'string'", repr(self.path.name))) from None
        whole = with_includes(self._text, lambda name: _read(folder / name))
        if has_complex_numbers(whole):  # stanli may keep just the real part.
            raise self._error(self._with_remedy("stanli: it has no complex numbers"))
        self._has_derived_blocks = has_derived_blocks(whole)
        shorter = without_generated_quantities(whole)
        return [code] if shorter == whole else [stanli.stan_to_mir(shorter), code]

    def _load_program(self, code: str) -> Any:
        import stanli

        bridge = stanli.bridgestan_model(mir=code, data=self.data, seed=_DATA_SEED)
        has_none = bridge.param_num(include_tp=True, include_gq=True) == bridge.param_num()
        if has_none and code == self._codes[-1] and self._has_derived_blocks:
            # stanli leaves out both blocks if it cannot run them, and only its own class says so.
            with warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", "(?s).*quantities are unavailable")
                stanli.Model(mir=code, data=self.data)
        return bridge

    def _load_library(self) -> Any:
        import bridgestan

        if self.hash != _loaded_libraries.setdefault(self.path, _hash(self.path.read_bytes())):
            raise self._error("The file has changed while it was in use. Start Python again.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The version of the compiled model")
            return bridgestan.StanModel(self.path, self.data, seed=_DATA_SEED, warn=False)

    def _with_remedy(self, message: str) -> str:
        """Add to a message what to do, or else the line that declares its variable."""
        if re.search("GLIBCXX|CXXABI", message):
            return (
                f"{message}\nAn older C++ library is loaded already. Start Python with LD_PRELOAD "
                "set to the libstdc++.so.6 of the compiler that built this one."
            )
        named = _NAMES_A_VARIABLE.search(message)
        if named and (line := line_of_data(self._text, named[1])):
            return f"{message} (in {self.path.name!r}, line {line})"
        if _IS_UNSUPPORTED.search(message):
            return (
                f"{message.partition(' | in: ')[0]}\nIf stanli is at fault, compile the program. "
                f"In place of its path, pass bridgestan.compile_model({self.path.name!r}, "
                "make_args=['STAN_THREADS=true'])."
            )
        return message

    def _error(self, message: str) -> ModelError:
        """Return Stan's message in one line, with any excerpt of the program as a note."""
        words = " ".join(_EXCERPT.sub(" ", message).split())
        error = ModelError(printable(f"Stan cannot load {self.path.name}: {words}"))
        for excerpt in _EXCERPT.findall(message):
            error.add_note("\n".join(map(printable, excerpt.splitlines())))
        return error


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(
            f"{str(path)!r} cannot be read: {error.strerror}. Check the path."
        ) from None
    except UnicodeError:
        raise InputError(f"{str(path)!r} is not in UTF-8. Save it in that encoding.") from None


def _as_json(data: Mapping[str, object] | str | os.PathLike[str]) -> str:
    """Return the data as Stan's JSON, in which a number that is not finite is a string."""
    import stanio

    try:
        if isinstance(data, str | os.PathLike):
            text = _read(Path(data))
            data = json.loads(text) if text.lstrip().startswith("{") else read_r_dump(text)
        return json.dumps(json.loads(stanio.dump_stan_json(data), parse_constant=str))
    except InputError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"Stan cannot take these data ({describe(error)}). Give numbers and arrays by name, "
            "in a dict, a JSON file or a file of R's dump."
        ) from None

"""`tracekit.StanModel`: a Stan program with its data. Importing this file imports no JAX."""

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
from tracekit.validation import describe, printable, require_package

_DATA_SEED = 1234
"""For the random numbers of `transformed data`. All chains and all resumes must share them."""
_LIBRARY_ENDINGS = (".so", ".dylib")
STAN_ENDINGS = (".stan", *_LIBRARY_ENDINGS)

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
_NAMES_A_VARIABLE = re.compile(r"(?:name=|unknown int |data variable |check: |Variable: )(\w+)")
_IS_UNSUPPORTED = re.compile(r"unsupported|not supported|MIR interpreter")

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
        import stanli

        self.path, self.data, self._text, self._code = path, data, "", ""
        self.is_compiled = path.suffix.lower() in _LIBRARY_ENDINGS
        if not self.is_compiled:
            self._text = _read(path)
            try:
                self._code = stanli.stan_to_mir(self._text, include_paths=path.parent)
            except RuntimeError as error:
                raise self._error(str(error).replace("'string'", repr(path.name))) from None
        self.hash = _hash(path.read_bytes() if self.is_compiled else self._code.encode())

    def load(self) -> Any:
        """Return BridgeStan's model, which has read and checked the data."""
        try:
            return self._load_library() if self.is_compiled else self._load_program()
        except (RuntimeError, RuntimeWarning, OSError, AttributeError) as error:
            raise self._error(self._with_remedy(str(error))) from None

    def _load_program(self) -> Any:
        import stanli

        bridge = stanli.bridgestan_model(mir=self._code, data=self.data, seed=_DATA_SEED)
        if bridge.param_num(include_tp=True, include_gq=True) == bridge.param_num():
            # stanli leaves out both blocks if it cannot run them, and only its own class says so.
            with warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", "(?s).*quantities are unavailable")
                stanli.Model(mir=self._code, data=self.data)
        return bridge

    def _load_library(self) -> Any:
        import bridgestan

        if self.hash != _loaded_libraries.setdefault(self.path, _hash(self.path.read_bytes())):
            raise self._error("The file has changed while it was in use. Start Python again.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The version of the compiled model")
            return bridgestan.StanModel(self.path, self.data, seed=_DATA_SEED, warn=False)

    def _with_remedy(self, message: str) -> str:
        """Add to a message of stanli's what to do, or else the line that declares its variable."""
        if not self.is_compiled and _IS_UNSUPPORTED.search(message):
            return (
                f"{message.partition(' | in: ')[0]}\nThis program needs a C++ compiler. In place "
                f"of its path, pass bridgestan.compile_model({self.path.name!r}, "
                "make_args=['STAN_THREADS=true'])."
            )
        code = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), self._text)
        named = _NAMES_A_VARIABLE.search(message)
        if named and (found := re.search(rf"(?s)\bdata\s*{{.*?\b{named[1]}\b", code)):
            line = code.count("\n", 0, found.end()) + 1
            return f"{message} (in {self.path.name!r}, line {line})"
        return message

    def _error(self, message: str) -> ModelError:
        lines = f"Stan cannot load {self.path.name}: {message}".strip().splitlines()
        return ModelError("\n".join(map(printable, lines)))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{str(path)!r} cannot be read as UTF-8: {describe(error)}.") from None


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

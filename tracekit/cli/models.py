"""Loading the model that `MODEL.py[:name]` points to, and giving it its data."""

import functools
import importlib.machinery
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracekit.errors import InputError, ModelError, warn
from tracekit.models.frontends import LogDensity, is_pymc
from tracekit.run.stopping import STOPPED
from tracekit.validation import describe, listing, near_match, printable, suggestion

_MODULE = "_tracekit_model"


def load_model(reference: str) -> object:
    """Import the file of `FILE[:name]`, and return its `name`, which is `model` by default."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier() or Path(reference).is_file():
        file, name = reference, "model"
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise InputError(f"There is no model file {file!r}. Check the path.")
    loader = importlib.machinery.SourceFileLoader(_MODULE, str(path))
    spec = importlib.util.spec_from_file_location(_MODULE, path, loader=loader)
    assert spec is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script, so it can import its neighbours
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        if getattr(error, "code", None) == STOPPED:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise ModelError(f"Loading {printable(file)} failed{where}: {describe(error)}.") from error
    if not hasattr(module, name):
        candidates = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == _MODULE
            or hasattr(value, "sample_field")
            or isinstance(value, LogDensity)
            or is_pymc(value)
        ]
        raise InputError(
            f"{printable(file)} defines no {name!r}. {suggestion(name, candidates)} "
            f"Name it as {printable(file)}:NAME."
        )
    return getattr(module, name)


def parameters_of(model: object) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the parameters that a model takes by name, and whether it takes any other too."""
    function: Any = getattr(model, "model", None) if hasattr(model, "sample_field") else model
    if isinstance(model, LogDensity):
        function = functools.partial(model.fn, None)
    while hasattr(function, "process_message") and function.fn is not None:
        function = function.fn  # an effect handler passes its arguments on
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return {}, True
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind == p.VAR_KEYWORD for p in parameters)


def model_kwargs(model: object, data: Mapping[str, object]) -> dict[str, object]:
    """Return the data that the model takes. Files often hold more, such as sizes for Stan."""
    named, open_ended = parameters_of(model)
    unfilled = [name for name in named if name not in data]
    unused = [] if open_ended else [name for name in data if name not in named]
    for name in unused:
        # With the usual `y=None`, a misspelt `y` would silently sample the prior.
        if match := near_match(name, unfilled):
            raise InputError(
                f"The data has {name!r}, but the model takes {match!r}. Rename one of them."
            )
    if missing := [name for name in unfilled if named[name].default is inspect.Parameter.empty]:
        given = f"The data has {listing(data)}." if data else "Pass a file with --data."
        raise InputError(f"The model needs {listing(missing)}. {given}")
    if unused:
        warn(f"The model does not take {listing(unused)}; that data is not used.")
    return {name: value for name, value in data.items() if name not in unused}


def pickle_model_by_value() -> None:
    """Send the code of the model's file and its neighbours to workers, which cannot import it."""
    import cloudpickle

    folder = Path(str(sys.modules[_MODULE].__file__)).parent
    for name, module in list(sys.modules.items()):
        file, top = getattr(module, "__file__", None), name.partition(".")[0]
        near = (folder / top, folder / f"{top}.py")
        if name == _MODULE or (
            file and top != "tracekit" and any(map(Path(file).is_relative_to, near))
        ):
            cloudpickle.register_pickle_by_value(module)

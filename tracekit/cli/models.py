"""Loading the model that `MODEL.py[:name]` points to."""

import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

from tracekit.errors import InputError, ModelError
from tracekit.models.frontends import is_pymc
from tracekit.models.log_density import LogDensity
from tracekit.run.stopping import STOPPED
from tracekit.validation import describe, printable, suggestion

_MODULE = "_tracekit_model"


def load_model(reference: str) -> Any:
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
        own = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == _MODULE
            or hasattr(value, "sample_field")
            or isinstance(value, LogDensity)
            or is_pymc(value)
        ]
        raise InputError(
            f"{printable(file)} defines no {name!r}. {suggestion(name, own)} "
            f"Name it as {printable(file)}:NAME."
        )
    return getattr(module, name)


def send_model_whole() -> None:
    """Workers cannot import the model's file or its neighbours, so their code is sent along."""
    import cloudpickle

    folder = Path(str(sys.modules[_MODULE].__file__)).parent
    for name, module in list(sys.modules.items()):
        file, top = getattr(module, "__file__", None), name.partition(".")[0]
        near = (folder / top, folder / f"{top}.py")
        if name == _MODULE or (
            file and top != "tracekit" and any(map(Path(file).is_relative_to, near))
        ):
            cloudpickle.register_pickle_by_value(module)

"""Loading the model that `MODEL.py[:name]` points to."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Collection, Sequence
from pathlib import Path

from tracekit.errors import InputError, ModelError
from tracekit.format.run_record import PrecisionReason, precision_of, run_of
from tracekit.models.frontends import LogDensity, is_pymc
from tracekit.models.stan.source import STAN_ENDINGS, StanModel
from tracekit.run.stopping import STOPPED
from tracekit.tables.arguments import ModelData, read_new_data
from tracekit.tables.coords import fitted_codings
from tracekit.tables.rows import DROPPED_ATTRIBUTE
from tracekit.trace import Trace, view_of
from tracekit.validation import describe, listing, plural, printable, suggestion

_MODULE = "_tracekit_model"


def load_model(reference: str, precision: str = "float64") -> object:
    """Import the file of `FILE[:name]`, and return its `name`, which is `model` by default.

    The arrays that the file makes with JAX have the given precision.
    """
    if reference.lower().endswith(STAN_ENDINGS):
        raise InputError(
            "Only `sample` takes a Stan program. From Python, pass a tracekit.StanModel."
        )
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
    import jax

    try:
        with jax.enable_x64(precision != "float32"):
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
            or isinstance(value, LogDensity | StanModel)
            or is_pymc(value)
        ]
        raise InputError(
            f"{printable(file)} defines no {name!r}. {suggestion(name, candidates)} "
            f"Name it as {printable(file)}:NAME."
        )
    return getattr(module, name)


def load_for_fit(
    trace: Trace,
    reference: str,
    files: Sequence[str],
    client: object = None,
    *,
    drops: bool | None = None,
    new_groups: bool = False,
    outcomes: Collection[str] = (),
) -> tuple[object, ModelData]:
    """Load a model as the fit did, and its data with the fit's codes.

    Args:
        drops: Whether rows with missing cells are dropped. The default is as in the fit.
    """
    model = load_model(reference, precision_on_import(trace))
    if client is not None:
        pickle_model_by_value()
    return model, read_new_data(
        model,
        files,
        fitted_codings(trace),
        new_groups=new_groups,
        drops_missing=DROPPED_ATTRIBUTE in trace.attrs if drops is None else drops,
        outcomes=outcomes,
    )


def print_codings(data: ModelData, progress: bool) -> None:
    """Say which columns were taken as labels, unless the command is to be quiet."""
    for column, coding in data.codings.items() if progress else ():
        labels = f"{plural(len(coding.labels), 'label')}, coded from 0: {listing(coding.labels)}"
        print(printable(f"{column!r} has {labels}."), file=sys.stderr)


def load_stan_model(path: str, data: Sequence[str]) -> StanModel:
    """Return a Stan program or a compiled library, with its one file of data."""
    if len(data) > 1:
        raise InputError("A Stan program takes one file of data. Join them.")
    return StanModel(path, *data)


def precision_on_import(trace: Trace) -> str:
    """Return the precision in which the model's file was imported when a trace was sampled."""
    manifest = view_of(trace).manifest
    fell_back = (run := run_of(manifest)) and run.precision_reason == PrecisionReason.MODEL
    return "float64" if fell_back else precision_of(manifest)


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

"""`tracekit.pymc_sampler`: a block inside which `pm.sample` runs tracekit.

PyMC lets others supply a store for its draws, but not a sampler. So this is the one place where
tracekit replaces a global of another library.
"""

import contextlib
import functools
import inspect
import itertools
import posixpath
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tracekit.analysis.derived import log_prior
from tracekit.errors import FormatError, InputError, NoTraceError, TargetError, TracekitError, warn
from tracekit.format.fit import fit_of
from tracekit.models.pymc.bambi_private import is_bambi
from tracekit.registry import choose_sink
from tracekit.run.api import sample
from tracekit.target import Location, Target, location_beside, resolve_target
from tracekit.trace import Trace, open_newest, view_of
from tracekit.validation import mapping, require_package, suggestion

_SAMPLE_OPTIONS = [
    name
    for name, parameter in inspect.signature(sample).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
]
_MARK = "tracekit_run"
"""The attribute that says which run of which block a trace is, such as "2 of run.zarr"."""
_replacing = threading.RLock()  # Blocks may nest, but those of two threads could end in any order.


@contextlib.contextmanager
def pymc_sampler(target: Location, **options: Any) -> Iterator[list[Trace]]:
    """Make `pm.sample` run tracekit inside a `with` block, also when a library calls it.

    `pm.sample` returns what it always does, but the draws are read from `target` on demand. So
    the `fit` of Bambi or PyMC-Marketing samples in fixed memory, and can resume. The block yields
    a list, which gets each run's `Trace`.

    These arguments of `pm.sample` are as in PyMC: `draws`, `tune`, `var_names`, `model`,
    `progressbar`, `quiet`, `discard_tuned_samples`, and `target_accept` and `max_treedepth`, also
    inside `nuts` or `nuts_sampler_kwargs`. `chains` is 4 by default, or `cores` if that is given,
    but at least 2. Without a `random_seed`, a new run takes a random one, and a resumed run its
    stored one. Chains start exactly at any `initvals`, which are numbers on a variable's own scale
    or under a name such as `scale_log__`. `idata_kwargs` may have `log_likelihood`, `log_prior`,
    `coords`, `dims` and `save_warmup`, and `init` may be "auto" or "jitter+adapt_diag".

    tracekit runs in place of any `nuts_sampler`, with a warning unless that is "pymc". `n_init`,
    `jitter_max_retries`, `blas_cores`, `mp_ctx`, `progressbar_theme` and
    `compute_convergence_checks` have no effect. Any other argument, such as `step`, `trace` or
    `callback`, is refused by name before sampling.

    Args:
        target: Where to store the first run. After "run.zarr" come "run-2.zarr" and so on.
            With `overwrite=True`, such a name is passed over if it holds anything else.
        options: Those of `sample`, such as `resume=True`. They take precedence over the arguments
            of `pm.sample`, because libraries pass defaults of their own.
    """
    require_package("pymc", "pymc_sampler needs PyMC", extra="pymc")
    for name in options:
        if name not in _SAMPLE_OPTIONS:
            advice = suggestion({"tune": "warmup"}.get(name, name), _SAMPLE_OPTIONS)
            raise InputError(
                f"pymc_sampler takes the options of sample, and not {name!r}. {advice}"
            )
    where = resolve_target(target, options.get("storage_options"))
    choose_sink(where, options.get("sink"))
    runs = _Runs(where, options)
    with _replacing_sample(runs):
        yield runs.traces
    if not runs.was_called:
        warn(
            f"Nothing in the block called pm.sample, so nothing was stored at {where}. tracekit "
            "does not replace a `sample` that was imported from pymc earlier, or another process's."
        )


class _Runs:
    """Runs tracekit for each call of `pm.sample` in one block."""

    def __init__(self, target: Target, options: Mapping[str, Any]) -> None:
        self._target, self._options = target, options
        self._numbers = itertools.count(1)
        self.traces: list[Trace] = []
        self.was_called = False

    def sample(self, arguments: Mapping[str, Any], caller: object) -> object:
        """Sample as these arguments of `pm.sample` ask, and return what PyMC would.

        `caller` is the object whose method has called it, if any.
        """
        from tracekit.integrations.bambi import with_users_intercepts
        from tracekit.integrations.pymc_arguments import as_pymc_result, translate

        self.was_called = True
        call = translate(arguments, self._options)
        location, options = self._target.given_path or self._target.location, call.options
        if (number := next(self._numbers)) > 1:
            mark = f"{number} of {posixpath.basename(str(self._target).rstrip('/'))}"
            location = self._later_location(number, mark)
            options = {**options, "attrs": {**mapping("attrs", options.get("attrs")), _MARK: mark}}
        if "seed" not in options:
            options = {**options, "seed": _stored_or_new_seed(location, options)}
        if is_bambi(caller) and not _resumes_with_the_models_names(location, options):
            call = with_users_intercepts(call._replace(options=options), caller)
            options = call.options
        started = time.monotonic()
        trace = sample(call.model, location, **options)
        self.traces.append(trace)
        if trace.status != "complete":
            _report_early_stop(trace, resolve_target(location))
        if call.log_prior:
            shared = {
                name: options[name] for name in options.keys() & {"memory_budget", "progress"}
            }
            log_prior(trace, call.model, var_names=call.log_prior, **shared)
        return as_pymc_result(trace, call, time.monotonic() - started)

    def _later_location(self, number: int, mark: str) -> str:
        """Return where a later run goes. The user did not name it, so it overwrites only its own.

        That is the numbered location that has this run's mark, or else the first one that is free.
        """
        first = location_beside(self._target, f"-{number}")
        if not self._options.get("overwrite") and not self._options.get("resume"):
            return first
        for location in (location_beside(self._target, f"-{n}") for n in itertools.count(number)):
            try:
                with _open_newest(location, self._options) as stored:
                    found = stored.attrs.get(_MARK)
            except NoTraceError:
                break
            except (TargetError, FormatError):
                found = None
            if found == mark:
                return location
            if location == first and found is not None:
                first = ""
        # A run that an earlier version began has no mark, and a resume checks that it is the same.
        return first if first and self._options.get("resume") else location


@contextlib.contextmanager
def _replacing_sample(runs: _Runs) -> Iterator[None]:
    """Replace `sample` in each of PyMC's modules that offers it, and put it back on any exit."""
    from tracekit.models.pymc.pymc_private import MODULES_WITH_SAMPLE

    if not _replacing.acquire(blocking=False):
        raise TracekitError(
            "Another thread is inside a pymc_sampler block, and pm.sample can lead to only one. "
            "Run the fits one after another, or each in its own process."
        )
    originals = {module: module.sample for module in MODULES_WITH_SAMPLE}
    original, is_open = originals[MODULES_WITH_SAMPLE[0]], True

    @functools.wraps(original)  # PyMC-Marketing reads the signature.
    def replacement(*args: Any, **kwargs: Any) -> object:
        if not is_open:  # A module that was imported inside the block may have kept this function.
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        caller = inspect.stack(context=0)[1].frame.f_locals.get("self")
        return runs.sample({**given.pop("kwargs", {}), **given}, caller)

    try:
        for module in originals:
            vars(module)["sample"] = replacement
        yield
    finally:
        is_open = False
        for module, function in originals.items():
            vars(module)["sample"] = function
        _replacing.release()


def _open_newest(location: str, options: Mapping[str, Any]) -> Trace:
    """Open the run that a resume at this location would continue."""
    return open_newest(location, options.get("sink"), options.get("storage_options"))


def _stored_or_new_seed(location: str, options: Mapping[str, Any]) -> int:
    """Return a random seed, as PyMC takes when it is given none, or that of the run to resume."""
    new_seed = secrets.randbits(31)
    if not options.get("resume"):
        return new_seed
    try:
        with _open_newest(location, options) as stored:
            return int(stored.settings.get("seed", new_seed))
    except NoTraceError:
        return new_seed


def _resumes_with_the_models_names(location: str, options: Mapping[str, Any]) -> bool:
    """Return whether there is a run to resume that has renamed no variable. It keeps its names."""
    if not options.get("resume"):
        return False
    try:
        with _open_newest(location, options) as stored:
            fit = fit_of(view_of(stored).manifest)
    except NoTraceError:
        return False
    return fit is not None and not fit.renamed


def _report_early_stop(trace: Trace, target: Target) -> None:
    """Warn that the caller gets fewer draws than it asked for, or raise if there are none."""
    advice = "Run the block again with resume=True to continue."
    if not trace.draws:
        raise TracekitError(f"The run at {target} stopped before every chain had a draw. {advice}")
    warn(f"The run at {target} stopped early, with {trace.draws:,} draws in each chain. {advice}")

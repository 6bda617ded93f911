"""Saying what is wrong with a model: which site, or which line."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from tracekit.errors import ModelError, TracekitError, TracekitWarning
from tracekit.models.frontends import advice_for
from tracekit.models.numpyro import Problem
from tracekit.models.numpyro_private import compute_log_probs
from tracekit.models.sites import prototype_trace
from tracekit.samplers.kernels import energy_states
from tracekit.validation import describe, printable

_PROBES = 8
_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)


@contextlib.contextmanager
def model_errors(doing: str, model: Any = None) -> Iterator[None]:
    """Report an exception from the model, or from NumPyro, with the user's line if it has one."""
    try:
        yield
    except (TracekitError, TracekitWarning):  # the user may have turned warnings into errors
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        inside = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        where = ""
        if inside:
            where = printable(f"{Path(inside[-1].filename).name}, line {inside[-1].lineno}")
        raise ModelError(
            f"{doing} failed{where and ' at '}{where}: {describe(error)}. {advice_for(model)}"
        ) from error


def check_start(problem: Problem, state: Any, chains: range) -> None:
    """Refuse a start at which the density or its gradient is not finite."""
    width = problem.request.settings.group_size or 1  # the last group may be shorter
    valid = np.ones(len(chains), bool)
    for part in energy_states(state):
        for leaf in jax.tree.leaves((part.potential_energy, part.z, getattr(part, "z_grad", ()))):
            valid &= np.isfinite(np.asarray(leaf)).reshape(width, -1).all(axis=1)[: len(chains)]
    if not valid.all():
        chain = chains[int(valid.argmin())]
        raise bad_site(problem, chain) or ModelError(
            f"Chain {chain} found no start at which the log density and its gradient are finite. "
            "Give initial_values that suit the model."
        )


def bad_site(problem: Problem, chain: int) -> ModelError | None:
    """The error for the first site that is at fault wherever the chain might start."""
    if problem.model is None:
        return None
    given = problem.starting_point(chain)
    order: list[str] = []

    def probe(key: Any) -> Any:
        findings = _probe(problem, given, key)
        order[:] = findings["density"]
        return findings

    try:
        with problem.params_held(), numpyro.validation_enabled(False):
            keys = jax.random.split(problem.key, _PROBES)
            findings = jax.device_get(jax.lax.map(probe, keys))
    except Exception:  # the caller has a more general message
        return None
    always = {
        fault: [name for name in order if name in found and found[name].all()]
        for fault, found in findings.items()
    }
    for name in (name for name in always["support"] if name in given):
        return ModelError(
            f"The initial value of {name!r} is outside the support of its distribution. "
            "Give one that is strictly inside."
        )
    for name in always["density"] + always["support"]:
        if name in always["nan"] and name in problem.names("observed"):
            return ModelError(
                f"The data observed at {name!r} hold NaN. Drop those entries, or fill them with "
                "any valid value and leave them out with numpyro.handlers.mask."
            )
        if name in always["support"] and name in problem.names("observed"):
            return ModelError(
                f"The data observed at {name!r} are outside the support of its distribution. "
                "Check the data, or choose a distribution that allows them."
            )
        return ModelError(
            f"The log density of {name!r} is NaN or infinite at every start that was tried. "
            "Check that site's parameters and data, or give initial_values that suit it."
        )
    for name in always["gradient"]:
        return ModelError(
            f"The gradient with respect to {name!r} is NaN or infinite at every start that was "
            "tried. Look for NaN in masked data or in the unused branch of a jnp.where, or give "
            "other initial_values."
        )
    return None


def _probe(problem: Problem, given: Mapping[str, Any], key: Any) -> dict[str, dict[str, Any]]:
    """For each kind of fault, which sites have it at one possible start."""
    args, kwargs = tuple(problem.request.args), problem.request.kwargs
    trace = prototype_trace(problem.model, key, problem.strategy(given), args, kwargs)
    sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
    fixed = {name: sites[name]["value"] for name in problem.names("discrete", "enumerated")}

    def density(values: dict[str, Any]) -> tuple[Any, Any]:
        terms, _ = compute_log_probs(problem.model, args, kwargs, fixed | values)
        return sum(terms.values(), 0.0), terms

    start = {name: sites[name]["value"] for name in problem.names("continuous")}
    gradient, terms = jax.grad(density, has_aux=True)(start)
    return {
        "density": {name: ~jnp.isfinite(terms[name]) for name in sites},
        "gradient": {name: ~jnp.isfinite(value).all() for name, value in gradient.items()},
        "nan": {name: jnp.isnan(jnp.asarray(site["value"])).any() for name, site in sites.items()},
        "support": {
            name: ~jnp.all(site["fn"].support(jnp.asarray(site["value"])))
            for name, site in sites.items()
        },
    }

"""Translating the arguments of `pm.sample` into tracekit's, and the trace into its result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from tracekit.errors import InputError, warn
from tracekit.trace import Trace
from tracekit.validation import listing, mapping, names_of, suggestion

_RENAMED = {"draws": "draws", "tune": "warmup", "chains": "chains", "var_names": "var_names"}
_NUTS_OPTIONS = {
    "target_accept": "target_accept",
    "max_treedepth": "max_tree_depth",
    "max_tree_depth": "max_tree_depth",  # in NumPyro
    "maxdepth": "max_tree_depth",  # in nutpie
}
_LIBRARY_DEFAULTS = {"draws": 1000, "warmup": 1000, "progress": True, "save_warmup": False}

# These say how PyMC is to run its own sampler. None changes what is sampled or returned.
_WITHOUT_EFFECT = (
    *("n_init", "jitter_max_retries", "blas_cores", "mp_ctx"),
    *("progressbar_theme", "compute_convergence_checks"),
)
_ACCEPTED_VALUES: dict[str, tuple[object, ...]] = {
    "init": ("auto", "jitter+adapt_diag"),
    "nuts_sampler": ("pymc",),
    "return_inferencedata": (True,),
    "keep_warning_stat": (False,),
    "backend": ("jax",),
    "compile_kwargs": ({},),
}
_OTHER_SAMPLERS = ("nutpie", "numpyro", "blackjax")
_ADVICE = {
    "init": "To choose where the chains start, give initvals.",
    "step": "For PyMC's own step methods, use pm.sample(trace=tracekit.pymc_backend(target)).",
    "trace": "The draws go to the block's target.",
    "callback": "pymc_sampler takes a callback of its own, which is called after each commit.",
}


class SampleCall(NamedTuple):
    """What one call of `pm.sample` asks for."""

    model: pm.Model
    options: dict[str, Any]
    """The keyword arguments for `tracekit.sample`. There is no seed if none was given."""
    log_likelihood: list[str]
    """The observed variables whose log likelihood is asked for."""
    log_prior: list[str]
    """The free variables whose log prior is asked for."""
    renamed: Mapping[str, str] = {}
    """The name that a free variable has in the trace, if the caller knows it by another."""


def translate(arguments: Mapping[str, Any], block_options: Mapping[str, Any]) -> SampleCall:
    """Combine the arguments of `pm.sample` with the block's options, or refuse one by name."""
    given = {name: value for name, value in arguments.items() if value is not None}
    model = pm.modelcontext(given.pop("model", None))
    for_result = mapping("idata_kwargs", given.pop("idata_kwargs", None))
    likelihoods = _chosen("log_likelihood", for_result, model.observed_RVs)
    priors = _chosen("log_prior", for_result, model.free_RVs)
    options = (
        _take_sampling_options(given) | _take_nuts_options(given) | _result_options(for_result)
    )
    if likelihoods:
        options["log_likelihood"] = True
    _check_the_rest(given)
    _warn_of_overrides(options, block_options)
    options |= block_options
    stored = names_of("var_names", options.get("var_names"))
    if priors and stored and (missing := [v.name for v in model.free_RVs if v.name not in stored]):
        raise InputError(
            f"log_prior needs every free variable. Add {listing(missing)} to var_names."
        )
    return SampleCall(model, options, likelihoods, priors)


def _take_sampling_options(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the arguments that say what to sample from `given`, and return them as options."""
    options = {ours: given.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in given}
    if isinstance(cores := given.pop("cores", None), int):
        options.setdefault("chains", max(cores, 2))  # as in PyMC
    if "random_seed" in given:
        options["seed"] = _as_seed(given.pop("random_seed"))
    if "initvals" in given:
        values = given.pop("initvals")
        is_by_chain = isinstance(values, Sequence)
        options["initial_values"] = [*map(_by_name, values)] if is_by_chain else _by_name(values)
    is_quiet = given.pop("quiet", False)
    options["progress"] = bool(given.pop("progressbar", True)) and not is_quiet
    options["save_warmup"] = not given.pop("discard_tuned_samples", True)
    return options


def _take_nuts_options(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the settings of NUTS from `given`, where PyMC takes them in any of three places."""
    settings = [(name, given.pop(name)) for name in _NUTS_OPTIONS if name in given]
    for argument in ("nuts", "nuts_sampler_kwargs"):
        for name, value in mapping(argument, given.pop(argument, None)).items():
            if name not in _NUTS_OPTIONS:
                raise _refusal(f"{name} in {argument}", "It takes target_accept and max_treedepth.")
            settings.append((name, value))
    options: dict[str, Any] = {}
    for name, value in settings:
        if options.setdefault(_NUTS_OPTIONS[name], value) != value:
            raise InputError(f"pm.sample was given {name} twice. Keep one of them.")
    return options


def _result_options(for_result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that `idata_kwargs` stands for, apart from the log densities."""
    options = {}
    for name, value in for_result.items():
        if name in ("coords", "dims", "save_warmup"):
            options[name] = value
        elif name not in ("log_likelihood", "log_prior") and value:
            raise _refusal(f"{name} in idata_kwargs", "Leave it out.")
    return options


def _check_the_rest(given: Mapping[str, Any]) -> None:
    """Refuse any remaining argument that asks for something which tracekit would not do."""
    for name, value in given.items():
        if name in _WITHOUT_EFFECT or value in _ACCEPTED_VALUES.get(name, ()):
            continue
        if name == "nuts_sampler" and value in _OTHER_SAMPLERS:
            warn(f"Inside pymc_sampler, tracekit's NUTS runs in place of nuts_sampler={value!r}.")
            continue
        shown = f"{name}={value!r}" if isinstance(value, str | bool) else name
        raise _refusal(shown, _ADVICE.get(name, "Leave it out."))


def _warn_of_overrides(options: Mapping[str, Any], block_options: Mapping[str, Any]) -> None:
    """Warn where the block overrides a number that looks like the user's, and not a default."""
    for name, value in options.items():
        overridden = isinstance(value, int | float) and value != block_options.get(name, value)
        if overridden and value != _LIBRARY_DEFAULTS.get(name):
            warn(
                f"pymc_sampler has {name}={block_options[name]!r}, which is used in place of the "
                f"{value!r} that pm.sample was given."
            )


def _refusal(what: str, advice: str) -> InputError:
    return InputError(f"Inside pymc_sampler, pm.sample cannot honour {what}. {advice}")


def _chosen(group: str, for_result: Mapping[str, Any], variables: Sequence[Any]) -> list[str]:
    """Return the variables that `idata_kwargs` asks a log density of: all, none or a list."""
    known = list(dict.fromkeys(variable.name for variable in variables))  # PyMC 5 may repeat one.
    asked = for_result.get(group)
    if not asked or asked is True:
        return known if asked else []
    names = names_of(group, asked) or []
    for name in names:
        if name not in known:
            raise InputError(f"There is no {group} of {name!r}. {suggestion(name, known)}")
    return names


def _as_seed(random_seed: Any) -> object:
    """Return one number for any of PyMC's kinds of seed. An equal generator gives an equal one."""
    if isinstance(random_seed, int | np.integer):
        return random_seed
    if isinstance(random_seed, np.random.RandomState):
        return int(random_seed.randint(2**31))
    return int(np.random.default_rng(random_seed).integers(2**31))


def _by_name(values: object) -> dict[str, Any]:
    """Return initial values by name. PyMC also takes the variables themselves as keys."""
    return {getattr(key, "name", key): v for key, v in mapping("initvals", values).items()}


def as_pymc_result(trace: Trace, call: SampleCall, seconds: float) -> object:
    """Return a lazy `DataTree` for PyMC 6, or a lazy `InferenceData` for PyMC 5."""
    groups = {name: node.to_dataset() for name, node in trace.to_datatree().children.items()}
    for name, dataset in groups.items():
        renamed = {new: old for old, new in call.renamed.items() if new in dataset}
        groups[name] = dataset.drop_vars(renamed.values(), errors="ignore").rename_vars(renamed)
    if call.log_likelihood:
        groups["log_likelihood"] = groups["log_likelihood"][call.log_likelihood]
    # Libraries read these, and keep the attributes of the root for what they need to load a model.
    attrs = {
        "inference_library_version": pm.__version__,
        "sampling_time": seconds,
        "tuning_steps": trace.settings["warmup"],
    }
    groups = {name: dataset.assign_attrs(attrs) for name, dataset in groups.items()}
    if not pm.__version__.startswith("5."):
        return xr.DataTree.from_dict(groups)
    import arviz

    return arviz.InferenceData(**groups)

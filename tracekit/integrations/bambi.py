"""Storing a Bambi model's intercepts as its user knows them."""

import pymc as pm
import pytensor.tensor as pt

from tracekit.integrations.pymc_arguments import SampleCall
from tracekit.models.pymc.bambi_private import CENTRED, centred_intercepts
from tracekit.models.pymc.renaming import renamed_copy
from tracekit.validation import names_of


def with_users_intercepts(call: SampleCall, backend: object) -> SampleCall:
    """Return the call for a model in which each intercept is the one that `fit` returns.

    That is a deterministic of the sampled one, which gets a name that says that it is centred.
    """
    intercepts = list(centred_intercepts(backend))
    renamed = {each.name: each.name + CENTRED for each in intercepts}
    if not renamed:
        return call
    model = renamed_copy(call.model, renamed)
    for name, coefficients, means in intercepts:
        centred = model[renamed[name]]
        rows = [model[each].reshape((-1, *centred.shape)) for each in coefficients]
        value = centred - pt.tensordot(means, pt.concatenate(rows), axes=1)
        pm.Deterministic(name, value, model, model.named_vars_to_dims.get(renamed[name]))
    options = dict(call.options)
    if asked := names_of("var_names", options.get("var_names")):
        options["var_names"] = [*dict.fromkeys([*asked, *(rv.name for rv in model.free_RVs)])]
    if (given := options.get("initial_values")) is not None:
        chains = [given] if isinstance(given, dict) else given
        chains = [{renamed.get(name, name): each[name] for name in each} for each in chains]
        options["initial_values"] = chains[0] if isinstance(given, dict) else chains
    log_prior = [renamed.get(name, name) for name in call.log_prior]
    return call._replace(model=model, options=options, log_prior=log_prior, renamed=renamed)

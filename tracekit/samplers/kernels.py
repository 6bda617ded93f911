"""NumPyro's kernels as a `Kernel`: its NUTS on any model, and any that the user has made."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.infer import HMC, NUTS, SA, BarkerMH, init_to_uniform
from numpyro.infer.hmc import hmc
from numpyro.infer.mcmc import MCMCKernel

from tracekit.errors import InputError
from tracekit.models.arguments import Call, PyTree
from tracekit.models.interface import Density, Model, Values, fixed_key
from tracekit.models.numpyro.density import NumPyroDensity
from tracekit.models.numpyro.numpyro_private import ParamInfo, change_kernel_option, kernel_option
from tracekit.models.variables import in_present_precision, named_leaves
from tracekit.samplers.description import kernel_settings
from tracekit.samplers.kernel import Kernel, KernelInfo, energy_states
from tracekit.samplers.settings import Request, Settings
from tracekit.samplers.starts import ChainStart
from tracekit.samplers.warm_start import first_step_size, known_or
from tracekit.validation import listing

_CONTINUOUS_KERNELS = HMC | BarkerMH | SA


class StanNUTS(Kernel):
    """NumPyro's NUTS with its own warmup, which is Stan's, on the log density of any model."""

    def __init__(self, model: Model, request: Request) -> None:
        super().__init__(model, request)
        self._nuts = nuts = request.nuts
        self._options = {
            "target_accept_prob": nuts.target_accept,
            "max_tree_depth": nuts.max_tree_depth,
            "step_size": nuts.step_size,
            "adapt_step_size": nuts.adapt_step_size,
            "adapt_mass_matrix": nuts.adapt_mass_matrix,
            "dense_mass": nuts.dense_mass,
            "inverse_mass_matrix": in_present_precision(nuts.inverse_mass_matrix),
        }
        # A run that the user's own NUTS began may be resumed with this, so both are recorded alike.
        strategy = nuts.init_strategy or init_to_uniform
        equivalent = NUTS(lambda: None, init_strategy=strategy, **self._options)
        self.info = _describe(equivalent)._replace(shown=nuts.to_record())

        def potential(*args: object, **kwargs: object) -> Callable[[Values], jax.Array]:
            return lambda position: -model.density.log_density(position, Call(args, kwargs))

        self._init, self._sample = hmc(potential_fn_gen=potential)

    def init(self, start: ChainStart, call: Call) -> PyTree:
        nuts, model = self._nuts, self.model
        options = self._options | {"step_size": first_step_size(nuts, start.warm)}
        if start.warm and nuts.inverse_mass_matrix is None and isinstance(nuts.dense_mass, bool):
            options["inverse_mass_matrix"] = known_or(start.warm.diagonal, 1) ** 2
        if self.settings.keeps_metric:
            options["adapt_mass_matrix"] = False
        if isinstance(nuts.dense_mass, bool):  # A checkpoint has a matrix for each block of sites.
            sites = tuple(sorted(model.names("continuous")))
            options["dense_mass"] = [sites] if nuts.dense_mass else []
        key, search_key = jax.random.split(start.key)
        if start.warm or _is_given(start, self.settings):
            first = start.find(model, call, as_library=True).position
        else:
            first = ParamInfo(*model.density.find_start(search_key, {}, call, as_library=True))
        return self._init(
            first,
            self.settings.warmup,
            **options,
            trajectory_length=None,
            model_args=call.args,
            model_kwargs=call.kwargs,
            rng_key=key,
        )

    def step(self, state: PyTree, call: Call) -> PyTree:
        return self._sample(state, *call)


class ReadyKernel(Kernel):
    """Runs a copy of the user's own `MCMCKernel`, which calls its NumPyro model itself.

    Its positions may be only partly unconstrained, so its `model` has a density that takes those.
    """

    def __init__(self, model: Model, request: Request) -> None:
        self._given = kernel = request.model
        if changed := request.nuts.changed():
            raise InputError(
                f"{listing(changed)} cannot be applied to a ready kernel. "
                "Give the setting to the kernel itself, or pass the model instead."
            )
        if kernel.is_ensemble_kernel:
            raise InputError(
                f"{type(kernel).__name__} moves its chains as one ensemble, which tracekit cannot "
                "run. Use NUTS, or store its draws through tracekit.TraceWriter."
            )
        if isinstance(kernel, _CONTINUOUS_KERNELS) and not (model.sites or request.initial_values):
            raise InputError(
                "A kernel built from a potential_fn needs initial_values: a dict of arrays."
            )
        self._as_written, self._density = model, _KernelsDensity(model, kernel)
        super().__init__(dataclasses.replace(model, density=self._density), request)
        self.info = _describe(kernel)

    def init(self, start: ChainStart, call: Call) -> PyTree:
        model, position = self._as_written, start.hint or None
        if model.sites and _is_given(start, self.settings):
            position = start._replace(warm=None).find(model, call, as_library=True).position
        kernel = _copy_kernel(self._given, {})  # `init` leaves traced values in a kernel.
        with _holding_params(model):
            state = kernel.init(start.key, self.settings.warmup, position, *call)
        self._density.kernel, self._density.unconstrained = (
            kernel,
            [
                name
                for name in model.names("continuous")
                if any(name in part.z for part in energy_states(state))
            ],
        )
        return state

    def step(self, state: PyTree, call: Call) -> PyTree:
        with _holding_params(self.model):
            return self._density.kernel.sample(state, *call)

    def position(self, state: PyTree) -> PyTree:
        return getattr(state, self._given.sample_field)


class _KernelsDensity(Density):
    """A model at the positions of a ready kernel, once that has been started."""

    def __init__(self, model: Model, kernel: MCMCKernel) -> None:
        super().__init__(model.sites)
        self._model, self.kernel = model, kernel
        self.unconstrained: list[str] = []

    def values(self, position: PyTree, call: Call, key: jax.Array) -> Values:
        if isinstance(density := self._model.density, NumPyroDensity) and self.unconstrained:
            return density.values(position, call, key, self.unconstrained)
        with _holding_params(self._model):
            values = self.kernel.postprocess_fn(*call)(position)
        return dict(values) if self.sites else named_leaves(values)

    def log_density(self, position: PyTree, call: Call) -> jax.Array:
        """It has no Jacobian."""
        if not self.sites:
            return self._model.density.log_density(position, call)
        terms = self._model.inspector.terms(self.values(position, call, fixed_key()), call)
        return sum(map(jnp.sum, terms.values()), jnp.zeros(()))


def _is_given(start: ChainStart, settings: Settings) -> bool:
    """Return whether a chain's position must be chosen for NumPyro, and not by it."""
    return bool(start.hint) or settings.chains_per_start > 1


def _holding_params(model: Model) -> contextlib.AbstractContextManager[object]:
    """Return a context in which a kernel that runs the model itself sees this model's params.

    MCMC leaves `numpyro.param` sites as they start, so every program must see the same values.
    """
    params = {name: model.sites[name].value for name in model.names("param")}
    return handlers.substitute(data=params) if params else contextlib.nullcontext()


def _describe(kernel: MCMCKernel) -> KernelInfo:
    depth_limits = None
    if isinstance(inner := getattr(kernel, "inner_kernel", kernel), NUTS):
        limit = kernel_option(inner, "max_tree_depth")
        depth_limits = limit if isinstance(limit, tuple) else (limit, limit)
    return KernelInfo(
        name=type(kernel).__name__,
        fixed=kernel_settings(kernel),
        depth_limits=depth_limits,
        moves_discrete=not isinstance(kernel, _CONTINUOUS_KERNELS),
    )


def _copy_kernel(node: PyTree, copies: dict[int, MCMCKernel]) -> PyTree:
    """Copy a kernel and the kernels inside it. Their models and data are shared."""
    if type(node) in (list, tuple):
        return type(node)(_copy_kernel(item, copies) for item in node)
    if not isinstance(node, MCMCKernel):
        return node
    if id(node) not in copies:
        copies[id(node)] = twin = copy.copy(node)
        vars(twin).update({name: _copy_kernel(part, copies) for name, part in vars(twin).items()})
        for option in ("init_strategy", "inverse_mass_matrix"):
            change_kernel_option(twin, option, in_present_precision)
    return copies[id(node)]

"""The `Kernel` that moves one chain, and the two that NumPyro provides: its NUTS, and any other."""

import abc
import contextlib
import copy
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.infer import HMC, NUTS, SA, BarkerMH, init_to_uniform
from numpyro.infer.hmc import hmc
from numpyro.infer.mcmc import MCMCKernel

from tracekit.errors import InputError, ModelError
from tracekit.models.interface import Call, Model, PyTree, Values, fixed_key, seeded_key
from tracekit.models.numpyro.model import KernelWithoutModel, NumPyroModel
from tracekit.models.numpyro.numpyro_private import ParamInfo, change_kernel_option, kernel_option
from tracekit.models.variables import in_present_precision, named_leaves
from tracekit.samplers.settings import Request
from tracekit.samplers.warm_start import WarmHint, WarmMatch, known_or, move_to
from tracekit.validation import listing

_FIELD_OF_STAT = {
    "energy": "energy",
    "acceptance_rate": "accept_prob",
    "n_steps": "num_steps",
    "diverging": "diverging",
}


def match_warm_start(model: Model, request: Request) -> WarmMatch | None:
    """Return the request's warm start beside the model, if it has one."""
    if request.warm_start is None:
        return None
    given = request.initial_values[0] if request.initial_values else {}
    takes_state = not isinstance(request.model, MCMCKernel)
    return WarmMatch(request.warm_start, model, given, takes_state=takes_state)


class Kernel(abc.ABC):
    """A Markov transition on a model, with its warmup. JAX traces `init` before `step`."""

    def __init__(self, model: Model, request: Request, equivalent: MCMCKernel) -> None:
        self.model, self.settings = model, request.settings
        self.equivalent = equivalent
        """The NumPyro kernel with the same settings, in whose terms a run records them."""
        if (discrete := model.names("discrete")) and isinstance(equivalent, HMC | BarkerMH | SA):
            raise ModelError(
                f"The latent site {discrete[0]!r} is discrete, and {type(equivalent).__name__} "
                "moves only continuous ones. Sum it out by marking it "
                "infer={'enumerate': 'parallel'} (needs funsor), pass the kernel "
                "DiscreteHMCGibbs(NUTS(model)), or give it obs= if it is data."
            )
        self.initial_values = list(map(model.check_initial_values, request.initial_values or ()))
        self._warm = match_warm_start(model, request)
        self.start_hint = functools.cache(self._start_hint)  # PyMC compiles a function for each.
        self.depth_limits: tuple[int, int] | None = None
        """The greatest tree depth in warmup and after it, if the kernel builds trees."""
        if isinstance(inner := getattr(equivalent, "inner_kernel", equivalent), NUTS):
            limit = kernel_option(inner, "max_tree_depth")
            self.depth_limits = limit if isinstance(limit, tuple) else (limit, limit)

    def describe(self) -> dict[str, object]:
        """Return the kernel's entries for `Trace.settings`."""
        return {"kernel": type(self.equivalent).__name__}

    def reset(self) -> None:  # noqa: B027
        """Forget all that an earlier `init` has left in this object."""

    def warm_hint(self, chain: int) -> WarmHint | None:
        """Return the position and the adaptation that a chain takes from another trace, if any."""
        return self._warm.hint(chain, self.settings) if self._warm else None

    def start(
        self, seed: PyTree, chain: PyTree, hint: PyTree, warm: WarmHint | None, call: Call
    ) -> PyTree:
        """Return a chain's first state, given its `start_hint` and its `warm_hint`."""
        key, search_key = self._keys(seed, chain)
        if (hint or self.settings.chains_per_start > 1) and self.model.sites:
            return self.init(key, self.model.find_start(search_key, hint, call).position, call)
        return self.init(key, hint or None, call)

    @abc.abstractmethod
    def init(self, key: jax.Array, position: Values | None, call: Call) -> PyTree:
        """Return the state at a position, or at a random start if there is none."""

    @abc.abstractmethod
    def step(self, state: PyTree, call: Call) -> PyTree:
        """Make one transition, and adapt if it is part of warmup."""

    def learning_state(self, state: PyTree) -> PyTree:
        """Return the part of a state that holds the centring, and a metric's directions."""
        return ()

    def pauses(self) -> list[int]:
        """Return, in order, the iterations of warmup after which `adapt_on_host` must be called."""
        return []

    def adapt_on_host(self, state: PyTree, done: int) -> PyTree:
        """Do a part of warmup that is not compiled, for a whole batch of chains."""
        return state

    def upgrade(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Return the arrays of a stored state in today's form, whichever release stored them."""
        return arrays

    def position(self, state: PyTree) -> PyTree:
        """Return the part of a state from which a draw follows."""
        return getattr(state, self.equivalent.sample_field)

    def values(self, position: PyTree, call: Call, key: jax.Array) -> Values:
        """Return the model's values at a result of `position`."""
        return self.model.values(position, call, key)

    def log_density(self, position: PyTree, call: Call) -> jax.Array:
        """Return the log density at a result of `position`."""
        return self.model.log_density(position, call)

    def _keys(self, seed: PyTree, chain: PyTree) -> tuple[jax.Array, jax.Array]:
        """Return a chain's own key, and the key with which its superchain searches for a start."""
        own, shared = (
            jax.random.split(jax.random.fold_in(seeded_key(seed), number))
            for number in (chain, chain - chain % self.settings.chains_per_start)
        )
        return own[0], shared[1]

    def _start_hint(self, chain: int) -> PyTree:
        chain -= chain % self.settings.chains_per_start
        # The spare chains that fill a short batch start like the last real one.
        given = self.initial_values[: chain + 1]
        values = self._warm.initial_values(chain, self.settings) if self._warm else {}
        return self.model.start_hint(
            values | (given[-1] if given else {}), self.settings.seed, chain
        )


class StanNUTS(Kernel):
    """NumPyro's NUTS with its own warmup, which is Stan's, on the log density of any model."""

    def __init__(self, model: Model, request: Request) -> None:
        self.nuts = nuts = request.nuts
        self._options = {
            "target_accept_prob": nuts.target_accept,
            "max_tree_depth": nuts.max_tree_depth,
            "step_size": nuts.step_size,
            "adapt_step_size": nuts.adapt_step_size,
            "adapt_mass_matrix": nuts.adapt_mass_matrix,
            "dense_mass": nuts.dense_mass,
            "inverse_mass_matrix": in_present_precision(nuts.inverse_mass_matrix),
        }
        strategy = nuts.init_strategy or init_to_uniform
        super().__init__(
            model, request, NUTS(lambda: None, init_strategy=strategy, **self._options)
        )
        self._init, self._sample = hmc(
            potential_fn_gen=lambda *args, **kwargs: self.potential(Call(args, kwargs))
        )

    def describe(self) -> dict[str, object]:
        return super().describe() | {
            "target_accept": self.nuts.target_accept,
            "max_tree_depth": self.nuts.max_tree_depth,
            "step_size": self.nuts.step_size,
            "adapt_step_size": self.nuts.adapt_step_size,
            "adapt_mass_matrix": self.nuts.adapt_mass_matrix,
            "dense_mass": self.nuts.dense_mass,
        }

    def potential(self, call: Call) -> Callable[[Values], jax.Array]:
        """Return the function from a position to minus its log density."""
        return lambda position: -self.model.log_density(position, call)

    def start(
        self, seed: PyTree, chain: PyTree, hint: PyTree, warm: WarmHint | None, call: Call
    ) -> PyTree:
        if warm is None:
            return super().start(seed, chain, hint, warm, call)
        key, search_key = self._keys(seed, chain)
        first = move_to(warm, self.model.find_start(search_key, hint, call), self.model, call)
        options: dict[str, object] = {"step_size": self._first_step_size(warm)}
        if self.nuts.inverse_mass_matrix is None and isinstance(self.nuts.dense_mass, bool):
            options["inverse_mass_matrix"] = known_or(warm.diagonal, 1) ** 2
        return self.init(key, first.position, call, **options)

    def _first_step_size(self, warm: WarmHint | None) -> ArrayLike:
        """Return the user's step size, or else that of a warm start."""
        if warm is None or "step_size" in self.nuts.changed():
            return self.nuts.step_size
        return known_or(warm.step_size, self.nuts.step_size)

    def init(
        self, key: jax.Array, position: Values | None, call: Call, **options: object
    ) -> PyTree:
        key, search_key = jax.random.split(key)
        if self.settings.keeps_metric:
            options["adapt_mass_matrix"] = False
        start = position or ParamInfo(*self.model.find_start(search_key, {}, call))
        dense = self.nuts.dense_mass
        if isinstance(dense, bool):  # NumPyro's checkpoints hold a matrix for each block of sites.
            dense = [tuple(sorted(self.model.names("continuous")))] if dense else []
        return self._init(
            start,
            self.settings.warmup,
            **self._options | options | {"dense_mass": dense},
            trajectory_length=None,
            model_args=call.args,
            model_kwargs=call.kwargs,
            rng_key=key,
        )

    def step(self, state: PyTree, call: Call) -> PyTree:
        return self._sample(state, *call)


class ReadyKernel(Kernel):
    """Runs a copy of the user's own `MCMCKernel`, which calls its NumPyro model itself."""

    def __init__(self, model: Model, request: Request) -> None:
        kernel = request.model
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
        if isinstance(kernel, HMC | BarkerMH | SA) and not (model.sites or request.initial_values):
            raise InputError(
                "A kernel built from a potential_fn needs initial_values: a dict of arrays."
            )
        super().__init__(model, request, kernel)
        self._holding_params = (
            model.holding_params if isinstance(model, NumPyroModel) else contextlib.nullcontext
        )

    def reset(self) -> None:
        self._kernel = _copy_kernel(self.equivalent, {})

    def init(self, key: jax.Array, position: Values | None, call: Call) -> PyTree:
        with self._holding_params():
            state = self._kernel.init(key, self.settings.warmup, position, *call)
        self._unconstrained = [
            name
            for name in self.model.names("continuous")
            if any(name in part.z for part in energy_states(state))
        ]
        return state

    def step(self, state: PyTree, call: Call) -> PyTree:
        with self._holding_params():
            return self._kernel.sample(state, *call)

    def values(self, position: PyTree, call: Call, key: jax.Array) -> Values:
        if isinstance(self.model, NumPyroModel) and self._unconstrained:
            return self.model.values(position, call, key, self._unconstrained)
        with self._holding_params():
            values = self._kernel.postprocess_fn(*call)(position)
        return dict(values) if self.model.sites else named_leaves(values)

    def log_density(self, position: PyTree, call: Call) -> jax.Array:
        """A Gibbs kernel's position is only partly unconstrained, so this has no Jacobian."""
        if isinstance(self.model, KernelWithoutModel) and self.model.potential_fn:
            return -jnp.asarray(self.model.potential_fn(position))
        terms = self.model.log_density_terms(self.values(position, call, fixed_key()), call)
        return sum(map(jnp.sum, terms.values()), jnp.zeros(()))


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


def energy_states(state: PyTree) -> list[PyTree]:
    """Return the state itself, or the parts of a Gibbs state, that move in unconstrained space."""
    if hasattr(state, "potential_energy") and hasattr(state, "z"):
        return [state]
    parts = state if isinstance(state, tuple | list) else ()
    return [found for part in parts for found in energy_states(part)]


def transition_stats(before: PyTree, after: PyTree, depth_limit: ArrayLike | None) -> Values:
    """Return those of ArviZ's sample statistics that a kernel's state can give."""
    old, new = ((energy_states(state) or [state])[-1] for state in (before, after))
    stats = {name: getattr(new, field, None) for name, field in _FIELD_OF_STAT.items()}
    if hasattr(new, "potential_energy"):
        stats = {"lp": -new.potential_energy, **stats}
    # In warmup the new state already holds the step size of the next transition.
    stats["step_size"] = getattr(getattr(old, "adapt_state", None), "step_size", None)
    if depth_limit is not None:
        depth = 8 * new.num_steps.dtype.itemsize - jax.lax.clz(new.num_steps)
        stats |= {"tree_depth": depth, "reached_max_tree_depth": depth >= depth_limit}
    return {name: jnp.asarray(value) for name, value in stats.items() if value is not None}

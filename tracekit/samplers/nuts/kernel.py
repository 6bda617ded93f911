"""tracekit's own NUTS as a `Kernel`, with its trees built in the space that the metric whitens."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from tracekit.models.arguments import Call
from tracekit.models.compiling import computed_once, kernel_ends_at
from tracekit.models.interface import Model, Start, Values, continuous_part, start_at
from tracekit.samplers.description import nuts_settings
from tracekit.samplers.kernel import Kernel, KernelInfo
from tracekit.samplers.nuts import tree
from tracekit.samplers.nuts.centred_model import CentredModel
from tracekit.samplers.nuts.descent import Point, descend
from tracekit.samplers.nuts.integrator import Evaluate
from tracekit.samplers.nuts.metric import Metric
from tracekit.samplers.nuts.modes import Peak, find_peak
from tracekit.samplers.nuts.on_host import WarmupOnHost
from tracekit.samplers.nuts.reparameterization import (
    Reparameterization,
    Reparameterizer,
)
from tracekit.samplers.nuts.state import State
from tracekit.samplers.nuts.warmup import AdaptationState, Outcome, Warmup
from tracekit.samplers.settings import Request
from tracekit.samplers.starts import ChainStart
from tracekit.samplers.states import choose, when
from tracekit.samplers.warm_start import WarmHint, first_step_size, known_or


class FisherNUTS(Kernel):
    """NUTS with the "fisher" or "low_rank" warmup, and with learnt centring.

    Each transition ends with the model's step for any discrete sites, which the next is given.
    """

    def __init__(self, model: Model, request: Request) -> None:
        super().__init__(model, request)
        self._nuts, settings, depth = request.nuts, request.settings, request.nuts.max_tree_depth
        self._depth_limits = depth if isinstance(depth, tuple) else (depth, depth)
        halvings = self._nuts.max_step_halvings
        self.info = KernelInfo(
            name="NUTS",
            fixed=nuts_settings(self._nuts) | {"max_step_halvings": str(halvings)},
            shown=self._nuts.to_record() | {"max_step_halvings": halvings},
            depth_limits=self._depth_limits,
            moves_discrete=model.discrete is not None,
        )
        self._warmup = Warmup(
            lengths=settings.warmup_lengths,
            target_accept=self._nuts.target_accept,
            max_rank=settings.max_rank,
            pooled=settings.pool_adaptation,
            vectorized=settings.vectorized,
            keeps_metric=bool(settings.keeps_metric),
        )
        self.host_adaptation = WarmupOnHost(settings, self._warmup)

    def init(self, start: ChainStart, call: Call) -> State:
        warm, settings, peak, searching = start.warm, self.settings, None, jnp.zeros((), int)
        if settings.seeks_peak:
            first, peak, searching = self._find_start_and_peak(start, call)
        else:
            first = start.find(self.model, call)
        discrete = {name: first.position[name] for name in self.model.names("discrete")}
        first = first._replace(position=continuous_part(first.position))
        if settings.warmup and not settings.keeps_metric:
            first = self._descend(first, discrete, call)
        if unused := self.model.density.unused_elements(call):
            zeroed = {name: jnp.where(unused[name], 0, first.position[name]) for name in unused}
            first = start_at(self.model.density, first.position | zeroed, call)
        potential, gradient, own = first.potential.astype(float), first.gradient, None
        if settings.reparameterized:
            known = warm.centrings if warm else {}
            own, gradient = self._reparameterizer(discrete, call).start(first, known)
        adaptation = self._warmup.start(
            ravel_pytree(gradient)[0], first_step_size(self._nuts, warm)
        )
        state = State(
            i=jnp.zeros((), int),
            z=first.position,
            z_grad=gradient,
            potential_energy=potential,
            energy=potential,
            num_steps=searching,
            num_leaves=jnp.zeros((), int),
            accept_prob=jnp.zeros(()),
            diverging=jnp.array(False),
            adapt_state=_with_warm_metric(adaptation, warm) if warm else adaptation,
            rng_key=start.key,
            reparameterization=own,
            peak=peak,
            discrete=discrete,
        )
        # A compiled loop is recalled by this program, which must so use all that the loop does.
        return self._move_discrete(state, call)

    def position(self, state: State) -> Values:
        return {**state.z, **state.discrete}

    def step(self, state: State, call: Call) -> State:
        key, start, rules, max_depth = self._tree_start(state, call)
        draw = tree.transition(key, self._evaluator(state, call), start, rules, max_depth)
        return self._move_discrete(self._accept(state, draw, call), call)

    def is_in_warmup(self, state: State) -> jax.Array:
        """Return whether the next transition is part of warmup, so that `adapt` must follow it."""
        return state.i < self._warmup.length(state.adapt_state)

    def adapt(self, before: State, after: State, call: Call) -> State:
        """Learn from a transition of warmup."""
        return self.meet(self._learn(before, after, call, has_ended=True), after.i, call)

    def after_warmup(self) -> Kernel:
        if not self._warmup.is_compiled_apart:
            return self
        sampling = copy.copy(self)
        sampling._warmup = dataclasses.replace(self._warmup, is_over=True)
        return sampling

    # Vectorized chains do not call `step`. They run its parts, each chain at its own pace.

    def begin(self, state: State, call: Call) -> tree.Trajectory:
        """Begin the next transition."""
        return tree.begin(*self._tree_start(state, call))

    def advance(self, state: State, trajectory: tree.Trajectory, call: Call) -> tree.Trajectory:
        """Spend two more gradients on the transition that began at `state`."""
        return tree.advance(self._evaluator(state, call), trajectory)

    def finish(self, state: State, draw: tree.Draw, call: Call, has_ended: jax.Array) -> State:
        """Return the state after a transition if that has ended, and otherwise the same state."""
        after = self._accept(state, draw, call)
        if self.model.discrete:
            after = when(has_ended, partial(self._move_discrete, call=call), after)
        learn = partial(self._learn, state, call=call, has_ended=has_ended)
        after = self._warmup.while_it_lasts(state.adapt_state, after.i, learn, after)
        chosen = choose(has_ended, after, state)
        adaptation = chosen.adapt_state._replace(recent=after.adapt_state.recent)
        return chosen._replace(adapt_state=adaptation)

    def warmup_length(self, states: State) -> jax.Array:
        """Return the length of a batch's warmup, as far as it is known."""
        return jnp.max(jnp.asarray(self._warmup.length(states.adapt_state)))

    def meetings(self) -> list[int]:
        """Return, in order, the iterations of warmup after which `meet` must be called."""
        return self._warmup.centring_updates if self.settings.reparameterized else []

    def meet(self, state: State, done: jax.Array, call: Call) -> State:
        """Do the costly part of warmup, if it is due, when all chains have `done` iterations."""
        if (own := state.reparameterization) is None:
            return state
        own, gradient, adaptation = self._reparameterizer(state.discrete, call).recentre_if_due(
            state.z, state.z_grad, own, state.adapt_state, done
        )
        return state._replace(z_grad=gradient, adapt_state=adaptation, reparameterization=own)

    def _tree_start(self, state: State, call: Call) -> tuple[jax.Array, Point, tree.Rules, int]:
        """Return the arguments of `tree.begin` for the next transition."""
        (early, late), done, own = self._depth_limits, state.i + 1, state.reparameterization
        gradient = state.adapt_state.metric.whiten_gradient(ravel_pytree(state.z_grad)[0])
        potential = own.potential if own else state.potential_energy
        in_warmup = self.is_in_warmup(state)
        is_moved = self._is_moved(state, call)
        rules = tree.Rules(
            step_size=state.adapt_state.step_size,
            depth_limit=jnp.where(in_warmup, early, late),
            # Halving would hide from warmup that its step is too long.
            max_halvings=jnp.where(in_warmup, 0, self._nuts.max_step_halvings),
            is_moved=is_moved,
            # Warmup would answer a divergence with a shorter step, which meets the wall too.
            walls_diverge=~in_warmup if self.model.can_reject else None,
        )
        start = Point(0 * _flat_position(state)[0], potential, _only(is_moved, gradient))
        return jax.random.fold_in(state.rng_key, done), start, rules, max(early, late)

    def _is_moved(self, state: State, call: Call) -> jax.Array | None:
        """Return which coordinates are moved. On an unused one, no trajectory would ever turn."""
        if not (unused := self.model.density.unused_elements(call)):
            return None
        none_unused = {name: jnp.zeros(value.shape, bool) for name, value in state.z.items()}
        flat: jax.Array = ravel_pytree(none_unused | unused)[0]
        return ~flat

    def _evaluator(self, state: State, call: Call) -> Evaluate:
        """Return the potential as a function of a whitened displacement from the state."""
        potential = self._potential_with(state.reparameterization, state.discrete, call)
        (start, unravel), metric = _flat_position(state), state.adapt_state.metric
        is_moved = self._is_moved(state, call)

        def evaluate(whitened: jax.Array) -> Point:
            position = computed_once(start + _only(is_moved, metric.displacement(whitened)))
            value, by_site = jax.value_and_grad(potential)(unravel(position))
            # Fused with the flattening, each of the gradient's sums would get only one thread.
            gradient = _only(is_moved, ravel_pytree(kernel_ends_at(by_site))[0])
            gradient = _only(is_moved, metric.whiten_gradient(gradient))
            return Point(whitened, value, kernel_ends_at(gradient))

        return evaluate

    def _accept(self, state: State, draw: tree.Draw, call: Call) -> State:
        """Move to a tree's draw."""
        (start, unravel), metric = _flat_position(state), state.adapt_state.metric
        done, own = state.i + 1, state.reparameterization
        moved, gradient = (draw.point.position != 0).any(), ravel_pytree(state.z_grad)[0]
        displacement = _only(self._is_moved(state, call), metric.displacement(draw.point.position))
        position = jnp.where(moved, start + displacement, start)
        gradient = jnp.where(moved, metric.restore_gradient(draw.point.gradient), gradient)
        point = Start(unravel(position), draw.point.potential, unravel(gradient))
        if own:
            point, own = self._reparameterizer(state.discrete, call).after_draw(point, own)
        return State(
            i=done,
            z=point.position,
            z_grad=point.gradient,
            potential_energy=point.potential,
            energy=draw.energy,
            num_steps=draw.gradients + jnp.where(done == 1, state.num_steps, 0),
            num_leaves=draw.leaves,
            accept_prob=draw.acceptance_sum / draw.leaves,
            diverging=draw.diverged,
            adapt_state=state.adapt_state,
            rng_key=state.rng_key,
            reparameterization=own,
            peak=state.peak,
            discrete=state.discrete,
        )

    def _move_discrete(self, state: State, call: Call) -> State:
        """Take the model's step for its discrete sites, if it has any."""
        if (step := self.model.discrete) is None:
            return state
        key = jax.random.fold_in(jax.random.fold_in(state.rng_key, 0), state.i)  # No tree has 0.
        state = state._replace(discrete=step.move(key, self.position(state), call))
        if not step.changes_density:
            return state
        own = state.reparameterization
        evaluate = jax.value_and_grad(self._potential_with(own, state.discrete, call))
        potential, gradient = evaluate(state.z | own.scores if own else state.z)
        return state._replace(
            z_grad=gradient,
            potential_energy=state.potential_energy + potential - own.potential
            if own
            else potential,
            reparameterization=own and own._replace(potential=potential),
        )

    def _learn(self, before: State, after: State, call: Call, has_ended: jax.Array | bool) -> State:
        """Adapt the step size and the metric, and gather evidence for the centring."""
        position, own = _flat_position(after)[0], after.reparameterization
        outcome = Outcome(
            sample=jnp.stack([position, ravel_pytree(after.z_grad)[0]]),
            moved=(position != _flat_position(before)[0]).any(),
            acceptance=after.accept_prob,
            diverged=after.diverging,
            potential=after.potential_energy,
            leaves=after.num_leaves,
            has_ended=has_ended,
        )
        if own:
            learn = self._reparameterizer(after.discrete, call).learn
            own = learn(after.z, after.z_grad, own, after.i, outcome.moved)
        adaptation = self._warmup.update(after.adapt_state, after.i, outcome)
        return after._replace(adapt_state=adaptation, reparameterization=own)

    def _find_start_and_peak(self, start: ChainStart, call: Call) -> tuple[Start, Peak, jax.Array]:
        """Return the chain's start, the best peak from that and further starts, and the cost."""
        zeros, unravel = ravel_pytree(self.model.sites.zero_position())
        discrete = {}
        if names := self.model.names("discrete"):  # They are summed out, so any values serve.
            proposed = self.model.density.propose_start(start.search_key, start.hint, call)
            discrete = {name: proposed[name] for name in names}
        potential = self._potential_with(None, discrete, call)

        def numbered_start(number: jax.Array) -> Point:
            key = jax.random.fold_in(start.search_key, number)
            found = start._replace(search_key=key).find(self.model, call)
            position = ravel_pytree(continuous_part(found.position))[0]
            gradient = ravel_pytree(found.gradient)[0]
            return Point(position, found.potential.astype(zeros.dtype), gradient)

        first, peak, cost = find_peak(lambda flat: potential(unravel(flat)), numbered_start, zeros)
        position = unravel(first.position) | discrete
        return Start(position, first.potential, unravel(first.gradient)), peak, cost

    def _descend(self, start: Start, discrete: Values, call: Call) -> Start:
        """Bring a start down from a steep slope."""
        potential = self._potential_with(None, discrete, call)
        flat, unravel = ravel_pytree(start.position)
        point = Point(flat, start.potential, ravel_pytree(start.gradient)[0])
        lower = descend(lambda position: potential(unravel(position)), point)
        return Start(unravel(lower.position), lower.potential, unravel(lower.gradient))

    def _reparameterizer(self, discrete: Values, call: Call) -> Reparameterizer:
        assert self.model.hierarchy
        sites = list(map(self.model.position_name, self.settings.reparameterized or ()))
        joint = self.settings.joint_centring
        model = CentredModel(self.model.hierarchy, sites, call, joint, discrete)
        return Reparameterizer(model, self._warmup)

    def _potential_with(
        self, own: Reparameterization | None, discrete: Values, call: Call
    ) -> Callable[[Values], jax.Array]:
        """Return minus the log density, in the coordinates that the chain moves in."""
        if own is None:
            return lambda position: -self.model.density.log_density(position | discrete, call)
        model = self._reparameterizer(discrete, call).model
        return lambda position: -model.log_density(position, own.centrings)


def _only(is_moved: jax.Array | None, vector: jax.Array) -> jax.Array:
    return vector if is_moved is None else jnp.where(is_moved, vector, 0)


def _with_warm_metric(state: AdaptationState, warm: WarmHint) -> AdaptationState:
    """Replace the first guess of the metric with another trace's, wherever that has one."""
    guess = state.metric.scale
    metric = Metric(
        known_or(warm.scale, guess), *map(jnp.asarray, (warm.directions, warm.stretches))
    )
    diagonal = None if state.diagonal is None else known_or(warm.diagonal, guess)
    return state._replace(metric=metric, diagonal=diagonal)


def _flat_position(state: State) -> tuple[jax.Array, Callable[[jax.Array], Values]]:
    """Return the position in the coordinates that the chain moves in, and how to unflatten it."""
    own = state.reparameterization
    flat, unravel = ravel_pytree(state.z | own.scores if own else state.z)
    return flat, unravel

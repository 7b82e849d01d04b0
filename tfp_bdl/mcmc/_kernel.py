"""The base class that adapts a move in the unconstrained space to `tfp.mcmc`."""

from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base import Nest, TensorLike, arguments_in, checks, rounding, warn
from tfp_bdl._keras import probes
from tfp_bdl._rules import Rule, Step
from tfp_bdl.mcmc import _parts, _randomness
from tfp_bdl.mcmc._density import Target, gradient
from tfp_bdl.mcmc._expansion import Expansion
from tfp_bdl.mcmc._parts import (
    Bijectors,
    ChainState,
    KernelResults,
    LogLikelihoodFn,
    LogPriorFn,
    Parts,
    StepSize,
    StepSizeSpec,
)
from tfp_bdl.mcmc._randomness import Randomness

# MERGED _kernel


_FEATURE = "A kernel of `mcmc`"
_STEPS_BEFORE_REPORT = 200
_NON_FINITE_BEFORE_REPORT = 100
_ADAPTERS = (tfp.mcmc.SimpleStepSizeAdaptation, tfp.mcmc.DualAveragingStepSizeAdaptation)

STUCK_ADVICE = (
    "Most likely the steps are too large: lower the proposal's scale or `step_size`, or raise "
    "`alpha`. Check too that the log density is finite at the initial state."
)


class Move(NamedTuple):
    proposed: Parts
    is_accepted: tf.Tensor
    is_finite: tf.Tensor
    results: dict[str, Any]  # The new values of the kernel's own fields.


class Kernel(tfp.mcmc.TransitionKernel):
    """Keeps the counts and the bijector's bookkeeping, which every kernel's results share."""

    def __init__(self, arguments: dict[str, Any], *, smallest_batch: int = 1) -> None:
        """`arguments` are the `locals()` at the top of the subclass's constructor."""
        parameters = arguments_in(arguments)
        self._parameters = parameters
        self._temperature = checks.non_negative("temperature", parameters.get("temperature", 1))
        names = ("log_prior_fn", "log_likelihood_fn", "data", "bijector")
        self._target = Target(*(parameters[n] for n in names), temperature=self._temperature)
        batch_size, seed = parameters["batch_size"], parameters["seed"]
        if self._target.has_data:
            batch_size = self._target.table.check_batch_size(batch_size, minimum=smallest_batch)
        elif batch_size is not None:
            raise ValueError(checks.message("batch_size", "None without `data`", batch_size))
        self._batch_size: Any = batch_size
        self._seed = None if seed is None else checks.seed(seed)
        self._expansion: Expansion | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return dict(self._parameters)

    @property
    def name(self) -> str | None:
        """The `name` given to the constructor, or None."""
        return self._parameters["name"]

    @property
    def is_calibrated(self) -> bool:
        """False: the chain only approximates its target, and `sample_chain` warns of that."""
        return False

    @tf.autograph.experimental.do_not_convert
    def bootstrap_results(self, init_state: ChainState) -> KernelResults:
        """Starts a chain, and checks the shapes that the target's functions return.

        Args:
            init_state: A tensor or a list of them, of known shapes. Leading axes are chains.

        Returns:
            The results that the first `one_step` takes.

        Raises:
            TypeError: Inside one of TFP's kernels that adapt a step size.
        """
        if (adapter := probes.calling_object(_ADAPTERS)) is not None:
            raise TypeError(
                f"`{type(adapter).__name__}` cannot tune `{type(self).__name__}`: it needs exact "
                "acceptance probabilities, which batches of the data do not give. "
                "`AutomaticHamiltonianMonteCarlo` finds its own step sizes."
            )
        with compiling.full_precision(_FEATURE):
            position = self._target.unconstrain(_parts.from_state(init_state))
            chains = self._target.find_chains(position, self._batch_size)
            if self._expansion is not None:
                self._expansion.check_fits(position, chains)
            return self._first_results(
                position,
                chains,
                step=tf.constant(0, tf.int64),
                is_accepted=tf.ones(chains, tf.bool),
                num_accepted=tf.zeros(chains, tf.int64),
                num_non_finite=tf.zeros(chains, tf.int64),
                unconstrained_state=position if self._target.has_bijector else [],
            )

    @tf.autograph.experimental.do_not_convert
    def one_step(
        self,
        current_state: ChainState,
        previous_kernel_results: KernelResults,
        seed: TensorLike = None,
    ) -> tuple[ChainState, KernelResults]:
        """Takes one step of every chain.

        Args:
            current_state: A tensor or a list of them, as given to `bootstrap_results`.
            previous_kernel_results: Those of the last step, or of `bootstrap_results`.
            seed: An integer, which always gives the same step, or a stateless TFP seed. It is
                ignored, with a warning, if the kernel has its own.

        Returns:
            The next state, in the structure of `current_state`, and the next results.
        """
        if seed is not None and self._seed is not None:
            warn("The kernel has a `seed` of its own, so this one is ignored.")
        with tf.name_scope(self.name or type(self).__name__), compiling.full_precision(_FEATURE):
            previous, parts = previous_kernel_results, _parts.from_state(current_state)
            chains = previous.is_accepted.shape
            position = self._position(parts, previous.unconstrained_state, chains)
            key = _randomness.key_from(seed if self._seed is None else self._seed)
            move = self._move(position, chains, previous, Randomness(key, previous.step))
            parts = _parts.select(move.is_accepted, self._target.constrain(move.proposed), parts)
            position = _parts.select(move.is_accepted, move.proposed, position)
            results = previous._replace(
                step=previous.step + 1,
                is_accepted=move.is_accepted,
                num_accepted=previous.num_accepted + tf.cast(move.is_accepted, tf.int64),
                num_non_finite=previous.num_non_finite + tf.cast(~move.is_finite, tf.int64),
                unconstrained_state=position if self._target.has_bijector else [],
                **move.results,
            )
            _report_if_stuck(results, move.is_finite)
            return tf.nest.pack_sequence_as(current_state, parts), results

    def _first_results(
        self, position: Parts, chains: tf.TensorShape, **shared: Any
    ) -> KernelResults:
        raise NotImplementedError

    def _move(
        self,
        position: Parts,
        chains: tf.TensorShape,
        previous: KernelResults,
        randomness: Randomness,
    ) -> Move:
        raise NotImplementedError

    def _expand(self, order: Any) -> None:
        """Sets up the control variates, if any. It reads all the data, so it comes last."""
        state = self._parameters["control_variate_state"]
        if state is not None:
            with compiling.full_precision(_FEATURE):
                self._expansion = Expansion(self._target, state, order)

    def _draw_batch(self, randomness: Randomness) -> Any:
        if not self._target.has_data:
            return None
        table = self._target.table
        if self._batch_size == table.size:
            return table.tensors
        return table.take(randomness.distinct_rows(table.size, self._batch_size))

    def _score(self, position: Parts, batch: Nest, chains: tf.TensorShape) -> Parts:
        """The batch's unbiased estimate of the gradient of the log density."""
        score = gradient(lambda parts: self._target.estimate(parts, batch, chains), position)
        if self._expansion is None:
            return score
        return [a - b for a, b in zip(score, self._expansion.gradient_error(batch), strict=True)]

    def _is_finite_at(self, position: Parts, batch: Nest, chains: tf.TensorShape) -> tf.Tensor:
        estimate = self._target.estimate(position, batch, chains)
        return _parts.are_finite([estimate, *position], chains)

    def _position(self, parts: Parts, remembered: Parts, chains: tf.TensorShape) -> Parts:
        """The remembered position, unless the caller has changed the state since.

        Inverting is not enough: a state that has rounded to its bound has no finite inverse.
        """
        if not self._target.has_bijector:
            return parts
        pairs = zip(self._target.constrain(remembered), parts, strict=True)
        is_unchanged = _parts.all_true([tf.equal(a, b) for a, b in pairs], chains)
        return _parts.select(is_unchanged, list(remembered), self._target.unconstrain(parts))


def _report_if_stuck(results: KernelResults, is_finite: tf.Tensor) -> None:
    if compiling.is_in_xla():
        return  # XLA cannot print; `check_chain` reports afterwards.

    def report(condition: tf.Tensor, fault: str) -> None:
        def say() -> None:
            tf.print(f"A chain has {fault}. {STUCK_ADVICE}")

        tf.cond(tf.reduce_any(condition), say, lambda: None)

    report(
        tf.equal(results.step, _STEPS_BEFORE_REPORT) & tf.equal(results.num_accepted, 0),
        f"not moved in its first {_STEPS_BEFORE_REPORT} steps",
    )
    report(
        ~is_finite & tf.equal(results.num_non_finite, _NON_FINITE_BEFORE_REPORT),
        f"met {_NON_FINITE_BEFORE_REPORT} NaN or infinite log densities",
    )


# MERGED _rule_kernel:
# The one adapter from a `Rule` to `tfp.mcmc`.


class RuleResults(NamedTuple):
    """As `StochasticGradientResults`, with each part's state in place of its velocity."""

    step: tf.Tensor
    is_accepted: tf.Tensor
    num_accepted: tf.Tensor
    num_non_finite: tf.Tensor
    unconstrained_state: Parts
    step_size: tf.Tensor | Parts
    is_sampling: tf.Tensor
    rule_states: list[Any]


class RuleKernel(Kernel):
    """Runs `rule` on each part of the state. The other arguments are those of the SGLD kernel.

    The rule's energy is minus the log density, summed over the data.
    """

    _results_type: Any = RuleResults

    def __init__(
        self,
        rule: Rule[Any],
        log_prior_fn: LogPriorFn,
        log_likelihood_fn: LogLikelihoodFn | None = None,
        data: Nest = None,
        *,
        batch_size: int | None = None,
        step_size: StepSizeSpec,
        temperature: float = 1.0,
        control_variate_state: ChainState = None,
        bijector: Bijectors = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(locals())
        self._rule, self._step_size = rule, StepSize(step_size)
        self._expand(order=1)

    def _first_results(
        self, position: Parts, chains: tf.TensorShape, **shared: Any
    ) -> KernelResults:
        _parts.require_real(position)
        states = [self._first_state(part, chains) for part in position]
        if tf.executing_eagerly():
            self._warn_of_rounding(position, chains, states)
        return self._results_type(**shared, **self._describe(shared["step"], position, states))

    def _move(
        self,
        position: Parts,
        chains: tf.TensorShape,
        previous: KernelResults,
        randomness: Randomness,
    ) -> Move:
        index, states = previous.step, self._states_in(previous, position)
        temperature = tf.constant(self._temperature, position[0].dtype)
        steps = [
            Step(
                index, size, temperature, self._step_size.cycles, chains.rank
            ).cold_while_exploring()
            for size in self._step_size.per_part(index, position)
        ]
        batch = self._draw_batch(randomness)
        gradients = [-score for score in self._score(position, batch, chains)]
        draws = randomness.normals(position)
        moves = list(
            map(self._rule_for(position, chains).update, states, position, gradients, draws, steps)
        )
        proposed = [part + shift for part, (shift, _) in zip(position, moves, strict=True)]
        is_finite = self._is_finite_at(proposed, batch, chains)
        states = _parts.select(
            is_finite, [state for _, state in moves], list(map(self._rule.after_rejection, states))
        )
        return Move(proposed, is_finite, is_finite, self._describe(index, position, states))

    def _warn_of_rounding(self, position: Parts, chains: tf.TensorShape, states: list[Any]) -> None:
        """Compares the start with the move that one standard deviation of noise would make."""
        index, rule = tf.constant(0, tf.int64), self._rule_for(position, chains)
        sizes, moves = self._step_size.per_part(index, position), []
        for part, state, size in zip(position, states, sizes, strict=True):
            temperature = tf.constant(self._temperature, part.dtype)
            step = Step(index, size, temperature, self._step_size.cycles, chains.rank)
            moves.append(rule.update(state, part, tf.zeros_like(part), tf.ones_like(part), step)[0])
        if problem := rounding.problem(position, moves, rounding.FEWEST_GAPS_IN_A_STEP):
            warn(problem)

    def _rule_for(self, position: Parts, chains: tf.TensorShape) -> Rule[Any]:
        """One that depends on the state's shapes must keep the given rule's stages and state."""
        return self._rule

    def _states_in(self, results: KernelResults, position: Parts) -> list[Any]:
        return results.rule_states

    def _fields_for(self, states: list[Any]) -> dict[str, Any]:
        return {"rule_states": states}

    def _first_state(self, part: tf.Tensor, chains: tf.TensorShape) -> Any:
        """A scalar of the rule's state becomes one for each chain."""
        shape = [*chains, *[1] * (part.shape.rank - chains.rank)] if chains.rank else []
        return tf.nest.map_structure(
            lambda field: field if field.shape.rank else tf.fill(shape, field),
            self._rule.init(part),
        )

    def _describe(self, index: tf.Tensor, position: Parts, states: list[Any]) -> dict[str, Any]:
        stages = self._rule.stages(self._step_size.cycles)
        is_sampling = stages.cycles.is_sampling(index) if stages.cycles else tf.constant(True)
        if stages.settling:
            is_sampling &= stages.steps_into_sampling(index) >= stages.settling
        step_size = self._step_size.at(index, position[0].dtype)
        return {"step_size": step_size, "is_sampling": is_sampling, **self._fields_for(states)}

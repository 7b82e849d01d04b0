"""The one adapter from a `Rule` to `tfp.mcmc`."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfp_bdl._base import rounding
from tfp_bdl._base.types import Nest
from tfp_bdl._base.warning import warn
from tfp_bdl.mcmc import _parts
from tfp_bdl.mcmc._aliases import (
    Bijectors,
    ChainState,
    KernelResults,
    LogLikelihoodFn,
    LogPriorFn,
    StepSizeSpec,
)
from tfp_bdl.mcmc._kernel import Kernel, Move
from tfp_bdl.mcmc._parts import Parts
from tfp_bdl.mcmc._randomness import Randomness
from tfp_bdl.mcmc._step_size import StepSize
from tfp_bdl.updates.rule import Rule, Step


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

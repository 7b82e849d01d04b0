"""The base class of the kernels, and the checks of the counts that it keeps for every chain."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base import Nest, TensorLike, arguments_in, checks, configs, rounding, warn
from tfp_bdl._keras import probes
from tfp_bdl._rules import fisher_scoring
from tfp_bdl.mcmc import _parts, _randomness
from tfp_bdl.mcmc._control_variates import Expansion
from tfp_bdl.mcmc._density import Target
from tfp_bdl.mcmc._parts import ChainState, KernelResults, Parts
from tfp_bdl.mcmc._randomness import Randomness

_FEATURE = "A kernel of `mcmc`"
_STEPS_BEFORE_REPORT = 200
_NON_FINITE_BEFORE_REPORT = 100
_HARMLESS_NON_FINITE_SHARE = 0.01
_ADAPTERS = (tfp.mcmc.SimpleStepSizeAdaptation, tfp.mcmc.DualAveragingStepSizeAdaptation)
_STUCK_ADVICE = (
    "Most likely the steps are too large: lower the proposal's scale or `step_size`, or raise "
    "`alpha`. Check too that the log density is finite at the initial state."
)


class Move(NamedTuple):
    """What a subclass proposes and decides in one step."""

    proposed: Parts
    is_accepted: tf.Tensor
    is_finite: tf.Tensor
    results: dict[str, Any]  # The new values of the kernel's own fields.


class Kernel(tfp.mcmc.TransitionKernel):
    """Adapts a move in the unconstrained space to `tfp.mcmc`.

    A subclass defines `_first_results` and `_move`. This class applies the bijector, accepts or
    rejects the move, and updates the five fields with which all results begin.
    """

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

    def __repr__(self) -> str:
        return configs.describe(self, **self._parameters)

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
        """False, since the chain only approximates its target. `sample_chain` warns of that."""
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
            previous_kernel_results: The results of the last step, or of `bootstrap_results`.
            seed: An integer, which always gives the same step, or a stateless TFP seed. It is
                ignored, with a warning, if the kernel has its own seed.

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

    def _set_up_control_variates(self, order: Any) -> None:
        """Reads all the data, so a constructor calls it after checking its other arguments."""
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
        score = _parts.gradient(lambda parts: self._target.estimate(parts, batch, chains), position)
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


def check_chain(results: KernelResults) -> bool:
    """Warns of a chain that never moved, or met a NaN or infinite density in over 1% of its steps.

    For Fisher scoring it also checks that the steps do not overshoot. If you pass everything that
    `sample_chain` returns, it also checks that the states' dtype can resolve their spread.

    Args:
        results: The final or the traced results of a kernel of this module, or everything that
            `sample_chain` returns with `return_final_kernel_results=True`.

    Returns:
        True if it found nothing to warn of.
    """
    states = tf.nest.flatten(getattr(results, "all_states", []))
    results = getattr(results, "final_kernel_results", getattr(results, "trace", results))
    if not hasattr(results, "num_non_finite"):
        raise TypeError(
            "`results` must be the results of a kernel of `tfp_bdl.mcmc`; pass "
            f"`return_final_kernel_results=True` to `sample_chain`. Received: {type(results)}"
        )
    if np.ndim(results.step):
        results = tf.nest.map_structure(lambda trace: trace[-1], results)
    steps, accepted = int(results.step), np.asarray(results.num_accepted)
    stuck, non_finite = np.sum(accepted == 0), np.max(results.num_non_finite)
    faults = []
    if stuck:
        faults.append(f"{stuck} of {accepted.size} chains never moved in {steps} steps.")
    if non_finite > _HARMLESS_NON_FINITE_SHARE * steps:
        faults.append(
            f"Up to {non_finite} of a chain's {steps} proposals had a NaN or infinite log density; "
            "if the state has bounds, give a `bijector`."
        )
    if faults:
        faults.append(_STUCK_ADVICE)
    elif hasattr(results, "fisher") and (
        overshoot := fisher_scoring.describe_overshoot(results.fisher.overshoot)
    ):
        faults.append(overshoot)
    if imprecision := rounding.problem_in_draws(states):
        faults.append(imprecision)
    if faults:
        warn(" ".join(faults))
    return not faults


def _report_if_stuck(results: KernelResults, is_finite: tf.Tensor) -> None:
    if compiling.is_in_xla():
        return  # XLA cannot print; `check_chain` reports afterwards.

    def report(condition: tf.Tensor, fault: str) -> None:
        def say() -> None:
            tf.print(f"A chain has {fault}. {_STUCK_ADVICE}")

        tf.cond(tf.reduce_any(condition), say, lambda: None)

    report(
        tf.equal(results.step, _STEPS_BEFORE_REPORT) & tf.equal(results.num_accepted, 0),
        f"not moved in its first {_STEPS_BEFORE_REPORT} steps",
    )
    report(
        ~is_finite & tf.equal(results.num_non_finite, _NON_FINITE_BEFORE_REPORT),
        f"met {_NON_FINITE_BEFORE_REPORT} NaN or infinite log densities",
    )

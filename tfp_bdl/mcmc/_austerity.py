"""Metropolis-Hastings that decides by a sequential t-test, on only as many rows as it needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from tfp_bdl._backend.on_tensorflow import ops
from tfp_bdl._base import Nest, checks, configs
from tfp_bdl._rules import langevin
from tfp_bdl.mcmc import _parts
from tfp_bdl.mcmc._kernel import Kernel, Move
from tfp_bdl.mcmc._parts import (
    Bijectors,
    ChainState,
    KernelResults,
    LogLikelihoodFn,
    LogPriorFn,
    NewStateFn,
    Parts,
    ProposalFn,
    Schedule,
    StepSize,
    StepSizeSpec,
)
from tfp_bdl.mcmc._randomness import Randomness

# Two rows' log-likelihood differences count as equal within this many machine epsilons.
_ROUNDING_UNITS = 4
_MAX_SQUARED_T = 1e100


class AusterityResults(NamedTuple):
    """The results of a step of `AusterityMetropolisHastings`.

    Attributes:
        step: How many steps have been taken.
        is_accepted: For each chain, whether this step's proposal was accepted.
        num_accepted: For each chain, the proposals accepted so far.
        num_non_finite: For each chain, those rejected for a NaN or infinite density so far.
        unconstrained_state: The state's parts before the bijector. It is empty if there is none.
        num_data_used: For each chain, the rows that this step's test read.
        tolerance: The tolerance of this step's test.
    """

    step: tf.Tensor
    is_accepted: tf.Tensor
    num_accepted: tf.Tensor
    num_non_finite: tf.Tensor
    unconstrained_state: Parts
    num_data_used: tf.Tensor
    tolerance: tf.Tensor

    def __repr__(self) -> str:
        return configs.describe(self)


class LangevinProposal:
    """One step of SGLD, as the `proposal` of `AusterityMetropolisHastings`, which corrects it.

        proposed = state + step_size * score + sqrt(2 step_size) xi

    Here xi is standard normal noise. The score, the gradient of the log density, comes from one
    batch of the kernel's `batch_size`, with its control variates if it has any. That batch also
    gives the reverse move's density; the test reads batches of its own.

    Args:
        step_size: A number, a tensor that broadcasts to the state, a list with one per part, or a
            function of the step. With `schedules.Cyclical` the exploration stages have noise too.
    """

    def __init__(self, step_size: StepSizeSpec) -> None:
        self.step_size = step_size
        self._step_size = StepSize(step_size)

    def __repr__(self) -> str:
        return configs.describe(self)

    def _propose(
        self,
        position: Parts,
        chains: tf.TensorShape,
        step: tf.Tensor,
        score_fn: Callable[[Parts], Parts],
        draws: Parts,
    ) -> tuple[Parts, tf.Tensor]:
        """The proposed position, and log q(current | proposed) - log q(proposed | current)."""
        sizes, score = self._step_size.per_part(step, position), score_fn(position)
        proposed = [
            part + langevin(-slope, draw, step_size=size, temperature=1.0)
            for part, slope, draw, size in zip(position, score, draws, sizes, strict=True)
        ]
        columns = map(_parts.to_float64, (position, proposed, score, score_fn(proposed), sizes))
        # The difference of the two normal densities, with the terms that cancel left out.
        terms = [
            (here + there) * (size * (here - there) / 4 - (new - old) / 2)
            for old, new, here, there, size in zip(*columns, strict=True)
        ]
        return proposed, _parts.total(terms, chains)


class _Proposed(NamedTuple):
    position: Parts
    known_log_ratio: tf.Tensor  # All of the log acceptance ratio that needs no pass over the data.
    is_finite: tf.Tensor


class _Batch(NamedTuple):
    rows: tf.Tensor
    is_real: tf.Tensor


class _Differences(NamedTuple):
    """A batch's log-likelihoods at the proposal less those at the state, `[*chains, examples]`."""

    values: tf.Tensor
    is_real: tf.Tensor  # False for the padding of the last batch.
    is_finite: tf.Tensor
    differs: tf.Tensor  # From the batch's first example, by more than rounding.


class _Decision(NamedTuple):
    """For each chain, whether the mean is above the threshold, and how the test ended."""

    is_made: tf.Tensor
    is_above: tf.Tensor
    is_finite: tf.Tensor
    num_data_used: tf.Tensor


class _Sums(NamedTuple):
    values: tf.Tensor
    squares: tf.Tensor
    has_varied: tf.Tensor


class AusterityMetropolisHastings(Kernel):
    """Metropolis-Hastings that decides by a sequential t-test, on a part of the data.

    Each step reads rows in a fresh random order, `batch_size` at a time, until a t-test is sure of
    the decision that all the rows would give. Each t-test is called a look. Chains share the rows,
    but stop separately. The state may be discrete, and the likelihood need not be differentiable.

    **Give it `control_variate_state`** if the likelihood is differentiable. The plain test needs a
    large share of the data, can be slower than an exact one, and leaves the posterior too wide.

    Korattikara, Chen & Welling 2014, [Austerity in MCMC Land: Cutting the Metropolis-Hastings
    Budget](https://arxiv.org/abs/1304.5299).

    The posterior of the mean of 10,000 values, which is 3.00 +- 0.01:

    >>> import numpy as np, tensorflow as tf, tensorflow_probability as tfp, tfp_bdl as bdl
    >>> data = np.random.default_rng(3).normal(3.0, 1.0, 10_000)
    >>> target = (lambda mean: -(mean**2) / 200, lambda mean, x: -((x - mean) ** 2) / 2, data)
    >>> mode = bdl.mcmc.find_mode(*target, np.float64(0))
    >>> kernel = bdl.mcmc.AusterityMetropolisHastings(
    ...     *target, batch_size=100, tolerance=0.05, seed=0,
    ...     control_variate_state=mode.state, new_state_fn=mode.random_walk_fn(),
    ... )
    >>> draws, rows_read = tf.function(tfp.mcmc.sample_chain, autograph=False)(
    ...     500, mode.state, kernel=kernel, trace_fn=lambda _, results: results.num_data_used
    ... )
    >>> print(f"{np.mean(draws):.2f} +- {np.std(draws):.2f}, {np.median(rows_read):g} rows a step")
    3.00 +- 0.01, 100 rows a step

    Args:
        log_prior_fn: A function from the parts of the state to their log prior, of shape
            `[*chains]`. For a flat prior it may return a Python number.
        log_likelihood_fn: A function `(*state_parts, batch)` that returns each example's
            log-likelihood, of shape `[*chains, examples]`.
        data: A nest of equally long arrays. `batch` holds some of its rows, in the same structure.
        batch_size: The number of rows between looks, at least 2. Their mean must be nearly normal,
            which `check_tails` checks.
        tolerance: The chance of a wrong decision that each look allows, from 0, which is exact, to
            0.5, which reads one batch. It may be a function of the step, such as
            `schedules.Polynomial(0.1, offset=1000)`, so that the bias falls as the run goes on.
        new_state_fn: A symmetric proposal, `(state_parts, seed) -> state_parts`, such as
            `Mode.random_walk_fn()`. The default is `tfp.mcmc.random_walk_normal_fn()`.
        proposal: An asymmetric proposal, in place of `new_state_fn`. It is a `LangevinProposal`, or
            a function `(state_parts, seed)` that returns the new parts and, for each chain,
            `log q(old | new) - log q(new | old)`.
        control_variate_state: A state near the mode, from `find_mode`. The test then estimates only
            what a Taylor expansion about it misses. The constructor reads all the data once, for
            the derivatives, so call it outside `tf.function`.
        control_variate_order: The order of that expansion: 2, for up to 2,000 dimensions, or 1.
        bijector: A TFP bijector, or one per part, from the unconstrained space in which the chain
            moves to that of the state. You give and receive only constrained states.
        seed: If given, it replaces the seed of `sample_chain`. A chain resumed from its results
            then continues exactly, and a chain started afresh repeats the same noise.
        name: The name scope of the kernel's operations.
    """

    def __init__(
        self,
        log_prior_fn: LogPriorFn,
        log_likelihood_fn: LogLikelihoodFn,
        data: Nest,
        *,
        batch_size: int,
        tolerance: float | tf.Tensor | Schedule,
        new_state_fn: NewStateFn | None = None,
        proposal: LangevinProposal | ProposalFn | None = None,
        control_variate_state: ChainState = None,
        control_variate_order: int = 2,
        bijector: Bijectors = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(locals(), smallest_batch=2)
        self._table = self._target.require_data()
        if not (callable(tolerance) or tf.is_symbolic_tensor(tolerance)):
            tolerance = check_tolerance(tolerance)
        if new_state_fn is not None and proposal is not None:
            raise ValueError(checks.message("proposal", "None if `new_state_fn` is set", proposal))
        if not (new_state_fn is None or callable(new_state_fn)):
            raise TypeError(checks.message("new_state_fn", "callable", new_state_fn))
        if not (proposal is None or callable(proposal) or isinstance(proposal, LangevinProposal)):
            raise TypeError(checks.message("proposal", "callable or `LangevinProposal`", proposal))
        self._tolerance = tolerance
        self._new_state_fn = new_state_fn or tfp.mcmc.random_walk_normal_fn()
        self._proposal = proposal
        self._set_up_control_variates(control_variate_order)

    @property
    def is_calibrated(self) -> bool:
        """True only at tolerance 0; otherwise `sample_chain` warns that the chain is inexact."""
        return isinstance(self._tolerance, float) and self._tolerance == 0

    def _first_results(
        self, position: Parts, chains: tf.TensorShape, **shared: Any
    ) -> KernelResults:
        if isinstance(self._proposal, LangevinProposal):
            _parts.require_real(position)
        return AusterityResults(
            **shared,
            num_data_used=tf.zeros(chains, tf.int32),
            tolerance=self._tolerance_at(shared["step"]),
        )

    def _move(
        self,
        position: Parts,
        chains: tf.TensorShape,
        previous: KernelResults,
        randomness: Randomness,
    ) -> Move:
        proposed = self._propose(position, chains, previous.step, randomness)

        def choose(start: tf.Tensor) -> _Batch:
            positions, is_real = self._table.window(start, self._batch_size)
            return _Batch(randomness.test_rows(self._table.size, positions), is_real)

        tolerance = self._tolerance_at(previous.step)
        decision = _decide(
            choose,
            lambda batch: self._differences(position, proposed.position, chains, *batch),
            (randomness.log_uniform(chains) - proposed.known_log_ratio) / self._table.size,
            is_finite=proposed.is_finite,
            num_data=self._table.size,
            batch_size=self._batch_size,
            tolerance=tolerance,
        )
        results = {"num_data_used": decision.num_data_used, "tolerance": tolerance}
        return Move(proposed.position, decision.is_above, decision.is_finite, results)

    def _propose(
        self, position: Parts, chains: tf.TensorShape, step: tf.Tensor, randomness: Randomness
    ) -> _Proposed:
        if isinstance(self._proposal, LangevinProposal):
            batch, draws = self._draw_batch(randomness), randomness.normals(position)
            new, correction = self._proposal._propose(  # noqa: SLF001
                position, chains, step, lambda parts: self._score(parts, batch, chains), draws
            )
        elif self._proposal is not None:
            new, correction = _call_proposal(self._proposal, position, chains, randomness.seed())
        else:
            state = self._new_state_fn(list(position), randomness.seed())
            new, correction = _checked_like(position, state, "new_state_fn"), 0.0
        gain = self._target.log_prior(new, chains) + correction
        if self._expansion is not None:
            gain += self._expansion.total_change(position, new)
        is_finite = tf.math.is_finite(gain) & _parts.are_finite(new, chains)
        return _Proposed(new, gain - self._target.log_prior(position, chains), is_finite)

    def _differences(
        self,
        current: Parts,
        proposed: Parts,
        chains: tf.TensorShape,
        rows: tf.Tensor,
        is_real: tf.Tensor,
    ) -> _Differences:
        """Each row's share of the log acceptance ratio that is still unknown."""
        batch = self._table.take(rows)
        old, new = (self._target.log_likelihood(p, batch, chains) for p in (current, proposed))
        rounding = _ROUNDING_UNITS * np.finfo(tf.as_dtype(new.dtype).as_numpy_dtype).eps
        change = new - old
        differs = tf.abs(change - change[..., :1]) > rounding * (tf.abs(old) + tf.abs(new))
        values = tf.cast(new, tf.float64) - tf.cast(old, tf.float64)
        if self._expansion is not None:
            values -= tf.cast(self._expansion.changes(current, proposed, batch, chains), tf.float64)
        return _Differences(values, is_real, tf.math.is_finite(new), differs)

    def _tolerance_at(self, step: tf.Tensor) -> tf.Tensor:
        value = self._tolerance(step) if callable(self._tolerance) else self._tolerance
        return tf.clip_by_value(tf.reshape(ops.cast(value, tf.float64), []), 0, 0.5)


def check_tolerance(tolerance: Any) -> float:
    rule = "a number in [0, 0.5]"
    if not 0 <= checks.number("tolerance", tolerance, rule) <= 0.5:
        raise ValueError(checks.message("tolerance", rule, tolerance))
    return float(tolerance)


def _decide(
    choose: Callable[[tf.Tensor], _Batch],
    read: Callable[[_Batch], _Differences],
    threshold: tf.Tensor,
    *,
    is_finite: tf.Tensor,
    num_data: int,
    batch_size: int,
    tolerance: tf.Tensor,
) -> _Decision:
    """Tests whether the mean difference over all the rows exceeds `threshold`, for each chain.

    It reads batches until every chain has decided, and each chain keeps its first decision.
    `choose(start)` gives the batch that follows the first `start` rows. Chains for which
    `is_finite` is already false read nothing.
    """
    critical = -tf.math.ndtri(tolerance)

    def look(start: tf.Tensor, batch: _Batch, sums: _Sums, old: _Decision) -> tuple[Any, ...]:
        differences = read(batch)
        values = tf.where(differences.is_real, differences.values, 0)
        sums = _Sums(
            sums.values + tf.reduce_sum(values, -1),
            sums.squares + tf.reduce_sum(tf.square(values), -1),
            sums.has_varied | tf.reduce_any(differences.differs, -1),
        )
        seen = tf.minimum(start + batch_size, num_data)
        count = tf.cast(seen, tf.float64)
        gap = sums.values / count - threshold
        score = _normal_score(_squared_t(gap, sums, count, num_data), count - 1)
        # If all the rows read are equal, their variance is 0 and any gap looks certain, though
        # rare rows still unread may differ. So the test goes on until it has seen one that does.
        is_confident = (score > critical) & sums.has_varied & tf.math.is_finite(sums.values)
        is_finite = tf.reduce_all(differences.is_finite, -1) & ~tf.math.is_nan(gap)
        new = _Decision(
            is_made=is_confident | ~is_finite | tf.equal(seen, num_data),
            is_above=(gap > 0) & is_finite,
            is_finite=is_finite,
            num_data_used=tf.fill(threshold.shape, seen),
        )
        kept = (tf.where(old.is_made, a, b) for a, b in zip(old, new, strict=True))
        # Chosen a look ahead, or XLA would fuse the shuffle into the gather, and not vectorise it.
        return seen, choose(seen), sums, _Decision(*kept)

    zeros, no = tf.zeros_like(threshold), tf.zeros_like(is_finite)
    undecided = _Decision(~is_finite, no, is_finite, tf.zeros(threshold.shape, tf.int32))
    return tf.while_loop(
        lambda *state: ~tf.reduce_all(state[-1].is_made),
        look,
        (tf.constant(0), choose(tf.constant(0)), _Sums(zeros, zeros, no), undecided),
        parallel_iterations=1,
    )[-1]


def _normal_score(squared_t: tf.Tensor, degrees: tf.Tensor) -> tf.Tensor:
    """The z whose normal tail equals Student's tail beyond t.

    This is Hill's expansion (1970, CACM algorithm 395), good to 0.1% from 3 degrees of freedom on.
    The incomplete beta function is an inner loop, which would cost more than the batch.
    """
    a = degrees - 0.5
    b = 48 * tf.square(a)
    y = a * tf.math.log1p(squared_t / degrees)
    series = (((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * tf.square(y) + 100 + b)
    return ((series + y + 3) / b + 1) * tf.sqrt(y)


def _squared_t(gap: tf.Tensor, sums: _Sums, count: tf.Tensor, num_data: int) -> tf.Tensor:
    variance = (sums.squares - tf.square(sums.values) / count) / (count - 1)
    unread_share = 1 - (count - 1) / (num_data - 1)
    squared_error = tf.maximum(variance / count * unread_share, np.finfo(np.float64).tiny)
    return tf.minimum(tf.square(gap) / squared_error, _MAX_SQUARED_T)


def _call_proposal(
    proposal: ProposalFn, position: Parts, chains: tf.TensorShape, seed: tf.Tensor
) -> tuple[Parts, tf.Tensor]:
    result = proposal(list(position), seed)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            "`proposal` must return the pair (state, log correction); a symmetric one goes in "
            f"`new_state_fn`. Received: {result!r}"
        )
    proposed, correction = _checked_like(position, result[0], "proposal"), result[1]
    is_number = isinstance(correction, int | float)
    correction = tf.cast(tf.convert_to_tensor(correction, dtype_hint=tf.float64), tf.float64)
    if not is_number and not correction.shape.is_compatible_with(chains):
        raise ValueError(
            f"`proposal` must return one log correction per chain, in the shape {chains}. "
            f"Received: shape {correction.shape}"
        )
    return proposed, tf.broadcast_to(correction, chains)


def _checked_like(position: Parts, state: ChainState, source: str) -> Parts:
    parts = [tf.convert_to_tensor(part) for part in tf.nest.flatten(state)]
    if len(parts) != len(position) or not all(
        new.dtype == old.dtype and new.shape.is_compatible_with(old.shape)
        for new, old in zip(parts, position, strict=True)
    ):
        raise ValueError(
            f"`{source}` must return parts like the list it is given, {_describe(position)}. "
            f"Received: {_describe(parts)}"
        )
    return [tf.ensure_shape(new, old.shape) for new, old in zip(parts, position, strict=True)]


def _describe(parts: Parts) -> list[str]:
    return [f"{part.dtype.name} of shape {part.shape}" for part in parts]

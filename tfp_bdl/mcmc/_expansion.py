"""Control variates: the Taylor expansion of the log-likelihood about one point.

Its sum over all the data needs only the gradient and Hessian there, computed once. A batch then
has to estimate only what the expansion misses, which near that point is almost nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfp_bdl._backend import Layout
from tfp_bdl._base import Nest, checks
from tfp_bdl.mcmc import _parts
from tfp_bdl.mcmc._density import Target, gradient
from tfp_bdl.mcmc._parts import ChainState, Parts

_MOST_DIMENSIONS = 2000
_CHUNK_ROWS = 2**12
_CHUNK_ELEMENTS = 2**18  # Rows times dimensions: the Hessian takes a backward pass per dimension.


def check_order(name: str, order: Any, dimension: int) -> int:
    if checks.integer(name, order) > 2:
        raise ValueError(checks.message(name, "1 or 2", order))
    if order == 2 and dimension > _MOST_DIMENSIONS:
        rule = f"1 for {dimension} dimensions: a Hessian is limited to {_MOST_DIMENSIONS}"
        raise ValueError(checks.message(name, rule, order))
    return int(order)


def derivatives(function: Callable[[tf.Tensor], tf.Tensor], point: tf.Tensor, order: int) -> Parts:
    """The value at `point` `[*chains, size]`, the gradient and, at order 2, the Hessian."""
    with tf.GradientTape(persistent=order == 2, watch_accessed_variables=False) as outer:
        outer.watch(point)
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(point)
            value = function(point)
        slope = inner.gradient(value, point, unconnected_gradients="zero")
        slope_of_all_chains = tf.reduce_sum(slope, list(range(point.shape.rank - 1)))
    if order == 1:
        return _parts.to_float64([value, slope])
    jacobian = functools.partial(outer.jacobian, slope_of_all_chains, point, "zero")
    try:
        rows = jacobian()
    except ValueError:  # The gradient of a recurrent layer's loop cannot be vectorised.
        rows = jacobian(experimental_use_pfor=False)
    rows = tf.broadcast_to(rows, [point.shape[-1], *point.shape])
    return _parts.to_float64([value, slope, tf.experimental.numpy.moveaxis(rows, 0, -2)])


def sum_over_data(
    target: Target, layout: Layout, point: tf.Tensor, order: int, stride: Any = 1
) -> Parts:
    """`derivatives` of the log-likelihood of every `stride`-th row, a chunk at a time."""
    table, chains = target.table, point.shape[:-1]
    count = min(table.size, _CHUNK_ROWS, _CHUNK_ELEMENTS // layout.size if order == 2 else 2**10)

    def add_chunk(start: tf.Tensor, totals: Parts) -> tuple[tf.Tensor, Parts]:
        rows, is_real = table.window(start, count, stride)
        batch = table.take(rows)

        def log_likelihood(vector: tf.Tensor) -> tf.Tensor:
            values = target.log_likelihood(layout.split(vector), batch, chains)
            return tf.reduce_sum(tf.cast(values, tf.float64) * tf.cast(is_real, tf.float64), -1)

        terms = zip(totals, derivatives(log_likelihood, point, order), strict=True)
        return start + count, [tf.ensure_shape(a + b, a.shape) for a, b in terms]

    zeros = [tf.zeros([*chains, *[layout.size] * rank], tf.float64) for rank in range(order + 1)]
    return tf.while_loop(
        lambda start, _: start * stride < table.size, add_chunk, (0, zeros), parallel_iterations=1
    )[1]


class Expansion:
    """The expansion about `state`, which is one point for all chains, or one for each."""

    def __init__(self, target: Target, state: ChainState, order: Any) -> None:
        target.require_data()
        self._target = target
        self._centre = target.unconstrain(_parts.from_state(state, "control_variate_state"))
        _parts.require_real(self._centre)
        self._chains = target.find_chains(self._centre)
        self._layout = Layout(self._centre, self._chains.rank)
        self._order = check_order("control_variate_order", order, self._layout.size)
        totals = tf.function(
            lambda point: sum_over_data(target, self._layout, point, self._order), autograph=False
        )(self._layout.flatten(self._centre))
        if tf.executing_eagerly() and not _parts.are_finite(totals, tf.TensorShape([])):
            raise ValueError(
                "The log-likelihood and its derivatives must be finite at `control_variate_state`. "
                f"Received: a log-likelihood of {totals[0].numpy()}"
            )
        self._gradient, self._hessian = totals[1], totals[-1]

    def check_fits(self, position: Parts, chains: tf.TensorShape) -> None:
        shared_axes = self._chains.rank <= chains.rank and all(
            mine in (1, theirs)
            for mine, theirs in zip(self._chains[::-1], chains[::-1], strict=False)
        )
        dtypes = [[part.dtype.name for part in parts] for parts in (self._centre, position)]
        same_parts = Layout(position, chains.rank).shapes == self._layout.shapes
        if not (shared_axes and same_parts and dtypes[0] == dtypes[1]):
            raise ValueError(
                "`control_variate_state` must be like the state of one chain, or of all. Received: "
                f"{_parts.shapes(self._centre)} in {dtypes[0]}, for a state of "
                f"{_parts.shapes(position)} in {dtypes[1]}"
            )

    def total_change(self, current: Parts, proposed: Parts) -> tf.Tensor:
        """How much the expansion of all the data rises from `current` to `proposed`."""
        step, middle = (
            tf.cast(self._layout.flatten(parts), tf.float64)
            for parts in self._step_and_middle(current, proposed)
        )
        slope = self._gradient
        if self._order == 2:
            slope += tf.reduce_sum(self._hessian * middle[..., tf.newaxis, :], -1)
        return tf.reduce_sum(slope * step, -1)

    def changes(
        self, current: Parts, proposed: Parts, batch: Nest, chains: tf.TensorShape
    ) -> tf.Tensor:
        """The same for each example: `gradient . step + step . hessian . middle`.

        Give each example's log-likelihood a weight of 1. The batch's change is linear in those
        weights, so its gradient with respect to them is each example's change. Thus no example's
        gradient or Hessian is ever formed.
        """
        step, middle = self._step_and_middle(current, proposed)
        centre = [tf.broadcast_to(a, b.shape) for a, b in zip(self._centre, current, strict=True)]
        centre = [tf.identity(part) for part in centre]
        weights = tf.ones([*chains, tf.nest.flatten(batch)[0].shape[0]], centre[0].dtype)

        def change(weights: Parts) -> tf.Tensor:
            def log_likelihood(position: Parts) -> tf.Tensor:
                values = self._target.log_likelihood(position, batch, chains)
                return tf.cast(values, weights[0].dtype) * weights[0]

            if self._order == 1:
                return _dot(gradient(log_likelihood, centre), step)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(centre)
                slope = _dot(gradient(log_likelihood, centre), step)
            return slope + _dot(tape.gradient(slope, centre, unconnected_gradients="zero"), middle)

        return gradient(change, [weights])[0]

    def gradient_error(self, batch: Nest) -> Parts:
        """By how much the batch overstates the gradient of all the data, at the centre."""
        estimate = gradient(
            lambda position: self._target.scaled_log_likelihood(position, batch, self._chains),
            self._centre,
        )
        exact = self._layout.split(tf.cast(self._gradient, estimate[0].dtype))
        return [a - b for a, b in zip(estimate, exact, strict=True)]

    def _step_and_middle(self, current: Parts, proposed: Parts) -> tuple[Parts, Parts]:
        triples = list(zip(current, proposed, self._centre, strict=True))
        return [b - a for a, b, _ in triples], [((a - c) + (b - c)) / 2 for a, b, c in triples]


def _dot(first: Parts, second: Parts) -> tf.Tensor:
    pairs = zip(first, second, strict=True)
    return tf.add_n([tf.reduce_sum(tf.convert_to_tensor(a) * b) for a, b in pairs])

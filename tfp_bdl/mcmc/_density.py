"""The target density: the user's prior, likelihood and data, with their shapes checked."""

import contextlib
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import bijectors as tfb

from tfp_bdl._base import Nest, checks
from tfp_bdl._data import arrays
from tfp_bdl.mcmc import _parts
from tfp_bdl.mcmc._parts import Bijectors, LogLikelihoodFn, LogPriorFn, Parts

_MAX_ROWS = 2**30
# The most rows that a pass over all the data holds at once.
CHUNK_ROWS = 2**12


class Table:
    """A nest of equally long tensors. A graph takes them as inputs, never as constants."""

    def __init__(self, data: Nest) -> None:
        if data is None or arrays.is_stream(data):
            raise TypeError(
                "`data` must be an array or a nest of arrays, which a kernel reads by row. "
                f"Received: data of type {type(data).__name__}"
            )
        if any(np.isscalar(leaf) for leaf in tf.nest.flatten(data)):
            data = arrays.as_arrays("data", data)  # Lists of numbers are arrays, not structure.
        self.tensors = _as_columns(data)
        lengths = [column.shape[0] for column in tf.nest.flatten(self.tensors)]
        if len(set(lengths)) > 1:
            raise ValueError(
                f"The arrays in `data` must have equally many examples. Received: lengths {lengths}"
            )
        if not lengths or not 0 < lengths[0] <= _MAX_ROWS:
            raise ValueError(
                "`data` must not be empty, nor have more than 2**30 examples. "
                f"Received: lengths {lengths}"
            )
        self.size: int = lengths[0]

    def check_batch_size(self, batch_size: Any, *, minimum: int = 1) -> int:
        if checks.integer("batch_size", batch_size, minimum=minimum) > self.size:
            rule = f"at most the {self.size} examples in `data`"
            raise ValueError(checks.message("batch_size", rule, batch_size))
        return int(batch_size)

    def take(self, rows: tf.Tensor) -> Nest:
        return tf.nest.map_structure(lambda column: tf.gather(column, rows), self.tensors)

    def window(self, start: tf.Tensor, count: int, stride: Any = 1) -> tuple[tf.Tensor, tf.Tensor]:
        """`count` row numbers, padded with the last row, and a mask that is False for padding."""
        positions = (start + tf.range(count)) * stride
        return tf.minimum(positions, self.size - 1), positions < self.size

    def sum_in_chunks(
        self,
        function: Callable[[tf.Tensor, tf.Tensor], Parts],
        zeros: Parts,
        *,
        chunk_rows: int = CHUNK_ROWS,
        stride: Any = 1,
    ) -> Parts:
        """Sums `function(rows, is_real)` over windows that cover every `stride`-th row."""
        count = min(self.size, chunk_rows)

        def add_chunk(start: tf.Tensor, totals: Parts) -> tuple[tf.Tensor, Parts]:
            terms = zip(totals, function(*self.window(start, count, stride)), strict=True)
            return start + count, [tf.ensure_shape(a + b, a.shape) for a, b in terms]

        return tf.while_loop(
            lambda start, _: start * stride < self.size,
            add_chunk,
            (0, zeros),
            parallel_iterations=1,
        )[1]


class Target:
    """The log density as a function of a position: the state's parts before any bijectors."""

    def __init__(
        self,
        log_prior_fn: LogPriorFn,
        log_likelihood_fn: LogLikelihoodFn | None,
        data: Nest,
        bijector: Bijectors,
        *,
        temperature: float = 1.0,
    ) -> None:
        self.has_data = log_likelihood_fn is not None or data is not None
        if not callable(log_prior_fn):
            raise TypeError(checks.message("log_prior_fn", "callable", log_prior_fn))
        if self.has_data:
            if not callable(log_likelihood_fn):
                raise TypeError(checks.message("log_likelihood_fn", "callable", log_likelihood_fn))
            self.table = Table(data)
        self.has_bijector = bijector is not None
        if self.has_bijector and not all(map(_is_simple_bijector, tf.nest.flatten(bijector))):
            rule = "a TFP bijector of one tensor, or a list with one for each part of the state"
            raise TypeError(checks.message("bijector", rule, bijector))
        self._log_prior_fn = log_prior_fn
        self._log_likelihood_fn: Any = log_likelihood_fn
        self._bijector = bijector
        # A kernel divides the whole log density by the temperature. The Jacobian belongs to the
        # change of variables and must not be tempered, so this weight cancels that division.
        self._jacobian_weight = temperature

    def require_data(self) -> Table:
        if not self.has_data:
            raise TypeError("`log_likelihood_fn` and `data` must be given. Received: None for both")
        return self.table

    def constrain(self, position: Parts) -> Parts:
        if not self.has_bijector:
            return position
        return [bijector.forward(part) for bijector, part in self._with_bijectors(position)]

    def unconstrain(self, parts: Parts) -> Parts:
        if not self.has_bijector:
            return parts
        return [bijector.inverse(part) for bijector, part in self._with_bijectors(parts)]

    def find_chains(self, position: Parts, batch_size: int | None = None) -> tf.TensorShape:
        """The shape of the batch of chains, on which the state and both functions must agree."""
        parts = self.constrain(position)
        if self.has_data:
            batch = self.table.take(tf.range(batch_size or min(self.table.size, 2)))
            chains = self._checked_likelihood(parts, batch, None).shape[:-1]
        else:
            chains = tf.convert_to_tensor(self._log_prior_fn(*parts)).shape
        if not chains.is_fully_defined() or any(p.shape[: chains.rank] != chains for p in parts):
            rule = (
                "`log_likelihood_fn` must return the shape [*chains, examples]"
                if self.has_data
                else "`log_prior_fn` must return the shape [*chains]"
            )
            raise ValueError(
                f"{rule}, where `chains` are leading axes of every part of the state. Received: "
                f"chains of shape {chains}, for a state of shapes {_parts.shapes(parts)}"
            )
        self.log_prior(position, chains)
        return chains

    def log_prior(self, position: Parts, chains: tf.TensorShape) -> tf.Tensor:
        """The log prior of a position, with the bijectors' log Jacobians, in float64."""
        value = self._log_prior_fn(*self.constrain(position))
        if isinstance(value, numbers.Real):
            value = tf.constant(value, tf.float64, chains)
        value = tf.cast(value, tf.float64)
        if not value.shape.is_compatible_with(chains):
            raise ValueError(
                f"`log_prior_fn` must return one value per chain, here the shape {chains} that "
                "`log_likelihood_fn` returns before its last axis. Sum over each chain's elements; "
                f"a flat prior may return the Python number 0. Received: shape {value.shape}"
            )
        if self.has_bijector:
            for bijector, part in self._with_bijectors(position):
                jacobian = bijector.forward_log_det_jacobian(part, part.shape.rank - chains.rank)
                value += self._jacobian_weight * tf.cast(jacobian, tf.float64)
        return tf.ensure_shape(value, chains)

    def log_likelihood(self, position: Parts, batch: Nest, chains: tf.TensorShape) -> tf.Tensor:
        """Each example's log-likelihood, of shape `[*chains, examples]`."""
        return self._checked_likelihood(self.constrain(position), batch, chains)

    def scaled_log_likelihood(
        self, position: Parts, batch: Nest, chains: tf.TensorShape
    ) -> tf.Tensor:
        """The batch's unbiased estimate of the sum over all the data, in float64."""
        values = self.log_likelihood(position, batch, chains)
        return tf.cast(tf.reduce_mean(values, -1), tf.float64) * self.table.size

    def estimate(self, position: Parts, batch: Nest, chains: tf.TensorShape) -> tf.Tensor:
        """The batch's unbiased estimate of the log density."""
        value = self.log_prior(position, chains)
        if self.has_data:
            value += self.scaled_log_likelihood(position, batch, chains)
        return value

    def _checked_likelihood(self, parts: Parts, batch: Nest, chains: Any) -> tf.Tensor:
        examples = tf.nest.flatten(batch)[0].shape[0]
        values = tf.convert_to_tensor(self._log_likelihood_fn(*parts, batch))
        expected = (values.shape[:-1] if chains is None else chains).concatenate([examples])
        if not values.shape.is_compatible_with(expected):
            raise ValueError(
                "`log_likelihood_fn` must return one value per chain and example, in the shape "
                f"[*chains, examples]. Received: shape {values.shape}, for a batch of {examples} "
                f"examples and a state of shapes {_parts.shapes(parts)}"
            )
        return tf.ensure_shape(values, expected)

    def _with_bijectors(self, parts: Parts) -> list[tuple[Any, tf.Tensor]]:
        bijectors = tf.nest.flatten(self._bijector)
        if len(bijectors) == 1:
            bijectors *= len(parts)
        if len(bijectors) != len(parts):
            rule = f"one bijector, or one for each of the state's {len(parts)} parts"
            raise ValueError(checks.message("bijector", rule, self._bijector))
        # A bijector's cache would hand back a result that the current tape has not seen.
        return list(zip(bijectors, map(tf.identity, parts), strict=True))


def _as_columns(data: Nest) -> Nest:
    """In `(x, y, sample_weight)`, the targets of weight 0 need not be finite."""
    try:
        return tf.nest.map_structure(_as_column, data)
    except ValueError:
        with contextlib.suppress(ValueError, TypeError), tf.init_scope():
            if isinstance(data, tuple | list) and len(data) == 3:
                targets = arrays.as_tensors(arrays.as_targets(data[1], data[2]))
                return tf.nest.map_structure(_as_column, data[0]), *targets
        raise


def _as_column(values: Any) -> tf.Tensor:
    if tf.is_symbolic_tensor(values):
        if not values.shape.rank or values.shape[0] is None:
            raise ValueError(
                "The tensors in `data` must have a leading axis of known length. "
                f"Received: shape {values.shape}"
            )
        return values
    with tf.init_scope():
        # Keras would read a pandas Series as a column, which then broadcasts against a vector.
        array = arrays.as_arrays("data", values.to_numpy() if hasattr(values, "iloc") else values)
        if array is None:
            raise TypeError("`data` must hold only arrays. Received: None among them")
        return values if isinstance(values, tf.Tensor) else tf.convert_to_tensor(array)


def _is_simple_bijector(value: Any) -> bool:
    return isinstance(value, tfb.Bijector) and not tf.nest.is_nested(value.forward_min_event_ndims)

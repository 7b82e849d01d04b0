"""The formulas of the built-in distributions, which the loss, `Prediction` and `as_model` share."""

import abc
import dataclasses
import math
from typing import ClassVar, NamedTuple, Self

import tensorflow as tf
from keras import ops

from tfp_bdl.likelihoods import _special


class Cdf(NamedTuple):
    """P(Y <= value) is `whole + rest`. Apart, they keep the precision of an upper tail."""

    whole: tf.Tensor  # 0 or 1.
    rest: tf.Tensor
    density: tf.Tensor | None = None  # Of a continuous law.


class Law(abc.ABC):
    """The distribution of each target, given a model's outputs.

    Attributes:
        task: As `Prediction.task`.
        is_discrete: Whether a regression's targets are whole numbers.
        has_moments: Whether its mean and variance are sure to be defined.
    """

    task = "regression"
    is_discrete = False
    has_moments = True

    @abc.abstractmethod
    def log_prob(self, y: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def mean(self) -> tf.Tensor:
        """For a classifier, the class probabilities."""

    @abc.abstractmethod
    def target_shape(self) -> tuple[tf.TensorShape, tf.Tensor]:
        """As far as it is known while tracing, and as a tensor."""

    @abc.abstractmethod
    def arranged(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        """The same law, answering in another dtype, and a regression's in another shape."""

    def variance(self) -> tf.Tensor:
        raise NotImplementedError

    def cdf(self, value: tf.Tensor) -> Cdf:
        """`value` may have more leading axes than the law."""
        raise NotImplementedError

    def tempered(self, temperature: float) -> Self:
        raise NotImplementedError

    def information(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Each parameter that the outputs set, and its Fisher information; empty if unknown.

        The Fisher matrix is diagonal, but for a categorical's: diag(p) - p p'. That gives p.
        """
        return []


@dataclasses.dataclass(frozen=True)
class _Formula(Law):
    """`parameter` has the shape of the mean. Any other tensor broadcasts to it."""

    parameter: tf.Tensor

    def target_shape(self) -> tuple[tf.TensorShape, tf.Tensor]:
        return self.parameter.shape, tf.shape(self.parameter)

    def arranged(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        def arrange(tensor: tf.Tensor) -> tf.Tensor:
            is_reshaped = shape and tensor.ndim
            return ops.cast(
                ops.reshape(self._spread(tensor), shape) if is_reshaped else tensor, dtype
            )

        tensors = {name: arrange(v) for name, v in vars(self).items() if ops.is_tensor(v)}
        return dataclasses.replace(self, **tensors)

    def _is_whole(self, tensor: tf.Tensor) -> bool:
        return tuple(tensor.shape) == tuple(self.parameter.shape)

    def _spread(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor if self._is_whole(tensor) else tensor + ops.zeros_like(self.parameter)


class _LogitLaw(_Formula):
    def tempered(self, temperature: float) -> Self:
        return type(self)(self.parameter / temperature)


class CategoricalLaw(_LogitLaw):
    task = "categorical"

    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return -ops.sparse_categorical_crossentropy(y, self.parameter, from_logits=True)

    def mean(self) -> tf.Tensor:
        return ops.softmax(self.parameter)

    def information(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return [(self.parameter, self.mean())]

    def target_shape(self) -> tuple[tf.TensorShape, tf.Tensor]:
        return self.parameter.shape[:-1], tf.shape(self.parameter)[:-1]


class BernoulliLaw(_LogitLaw):
    task = "binary"

    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return -ops.softplus((1 - 2 * y) * self.parameter)

    def mean(self) -> tf.Tensor:
        return ops.sigmoid(self.parameter)

    def information(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return [(self.parameter, self.mean() * ops.sigmoid(-self.parameter))]


@dataclasses.dataclass(frozen=True)
class _SymmetricLaw(_Formula):
    """A standard distribution, times `scale`, around the mean `parameter`."""

    scale: tf.Tensor
    _power_of_temperature: ClassVar[float] = 0.5

    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return self._log_density((y - self.parameter) / self.scale) - ops.log(self.scale)

    def mean(self) -> tf.Tensor:
        return self.parameter

    def variance(self) -> tf.Tensor:
        return self._spread(self._standard_variance() * ops.square(self.scale))

    def cdf(self, value: tf.Tensor) -> Cdf:
        z = (value - self.parameter) / self.scale
        whole = ops.cast(z > 0, z.dtype)
        sign = 1 - 2 * whole  # `abs` would have no gradient at the median.
        tail, density = self._tail(-sign * z)
        return Cdf(whole, sign * tail, density / self.scale)

    def tempered(self, temperature: float) -> Self:
        return dataclasses.replace(self, scale=self.scale * temperature**self._power_of_temperature)

    def information(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        precision = ops.ones_like(self.parameter) / ops.square(self.scale)
        pairs = zip((self.parameter, self.scale), self._standard_information(), strict=True)
        return [(tensor, each * precision) for tensor, each in pairs if self._is_whole(tensor)]

    @abc.abstractmethod
    def _standard_information(self) -> tuple[float, float]:
        """About the mean, and about the scale."""

    @abc.abstractmethod
    def _log_density(self, z: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def _standard_variance(self) -> float: ...

    @abc.abstractmethod
    def _tail(self, z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """P(Z > z) and the density, for z >= 0."""


class NormalLaw(_SymmetricLaw):
    def _log_density(self, z: tf.Tensor) -> tf.Tensor:
        return -0.5 * ops.square(z) - _special.HALF_LOG_TWO_PI

    def _standard_variance(self) -> float:
        return 1.0

    def _standard_information(self) -> tuple[float, float]:
        return 1.0, 2.0

    def _tail(self, z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return _special.student_tail(z, math.inf)


class LaplaceLaw(_SymmetricLaw):
    _power_of_temperature = 1.0

    def _log_density(self, z: tf.Tensor) -> tf.Tensor:
        return -ops.abs(z) - math.log(2)

    def _standard_variance(self) -> float:
        return 2.0

    def _standard_information(self) -> tuple[float, float]:
        return 1.0, 1.0

    def _tail(self, z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        tail = 0.5 * ops.exp(-z)
        return tail, tail


@dataclasses.dataclass(frozen=True)
class StudentLaw(_SymmetricLaw):
    df: float

    def _log_density(self, z: tf.Tensor) -> tf.Tensor:
        log_spread = ops.log1p(ops.square(z) / self.df)
        return _special.student_constant(self.df) - (self.df + 1) / 2 * log_spread

    def _standard_variance(self) -> float:
        return self.df / (self.df - 2)

    def _standard_information(self) -> tuple[float, float]:
        return (self.df + 1) / (self.df + 3), 2 * self.df / (self.df + 3)

    def _tail(self, z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return _special.student_tail(z, self.df)


class PoissonLaw(_Formula):
    """`parameter` is the logarithm of the rate."""

    is_discrete = True

    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        log_rate = ops.where(
            y > 0, self.parameter, 0.0
        )  # A rate of 0 is sure to give a count of 0.
        return y * log_rate - self.mean() - _special.log_factorial(y)

    def mean(self) -> tf.Tensor:
        return ops.exp(self.parameter)

    variance = mean

    def information(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        return [(self.parameter, self.mean())]

    def cdf(self, value: tf.Tensor) -> Cdf:
        # At most k events happen by a time if the next one, which is Gamma(k + 1), comes later.
        log_rate = ops.maximum(self.parameter, -1000.0)
        is_above, tail = _special.gamma_tail(ops.maximum(value, 0.0) + 1, log_rate)
        is_count = ops.cast(value >= 0, tail.dtype)
        whole = is_count * (1 - ops.cast(is_above, tail.dtype))
        return Cdf(whole, (is_count - 2 * whole) * tail)

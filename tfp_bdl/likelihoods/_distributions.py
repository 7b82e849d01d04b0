"""The formulas of the distributions of labels and of real targets.

The loss, `Prediction` and `as_model` all compute with these, and so agree. They use only `ops`, so
they run on TensorFlow, JAX and NumPy, and need no TFP.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self

from tfp_bdl._backend import ops, tfd
from tfp_bdl._base import Distribution as TfpDistribution
from tfp_bdl._base import Shape, Tensor
from tfp_bdl.likelihoods import _special, _targets


class Cdf(NamedTuple):
    """P(Y <= value) as `whole + rest`. Two terms keep the precision of an upper tail."""

    whole: Tensor  # 0 or 1; for a mixture, their average over its components.
    rest: Tensor
    density: Tensor | None = None  # None for a discrete distribution.


class Distribution(abc.ABC):
    """The distribution of each target, given a model's outputs.

    Attributes:
        task: The same as `Prediction.task`.
        is_discrete: Whether a regression's targets are sure to be whole numbers.
        has_atoms: Whether single values may have a positive probability, if it is not discrete.
        is_joint: Whether `log_prob` gives one value for a whole vector of targets.
        has_moments: Whether the mean and variance are sure to be defined.
        has_exact_cdf: Whether the CDF is sure to be right.
    """

    task = "regression"
    is_discrete = False
    has_atoms = False
    is_joint = False
    has_moments = True
    has_exact_cdf = True

    @abc.abstractmethod
    def to_tfp(self) -> TfpDistribution: ...

    @abc.abstractmethod
    def log_prob(self, y: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def mean(self) -> Tensor:
        """The mean of each target; for a classifier, the class probabilities."""

    @abc.abstractmethod
    def target_shape(self) -> tuple[Shape, Tensor]:
        """The static shape of the targets, and their dynamic shape."""

    @abc.abstractmethod
    def marginals(self, dtype: str, shape: tuple[int, ...] | None = None) -> "Distribution":
        """The marginal of each target, cast to `dtype`. A regression's may also be reshaped."""

    @abc.abstractmethod
    def draw(self, generator: Any) -> Tensor:
        """A sample, without TFP. `generator` has the functions of `jax.random`, less the key."""

    def variance(self) -> Tensor:
        raise NotImplementedError

    def complement(self) -> Tensor:
        """For a binary label, the probability of 0, precise even where that of 1 rounds to 1."""
        raise NotImplementedError

    def mode(self) -> Tensor:
        """A classifier's likeliest labels."""
        raise NotImplementedError

    def location(self) -> Tensor:
        """The logits, or the means."""
        raise NotImplementedError

    def cdf(self, value: Tensor) -> Cdf:
        """`value` may have more leading axes than the distribution."""
        raise NotImplementedError

    def log_survival(self, value: Tensor) -> Tensor:
        """log P(Y > value)."""
        raise NotImplementedError

    def marginal_log_prob(self, y: Tensor, is_read: Tensor) -> Tensor:
        """Terms whose sum over the targets that are read is their marginal log density."""
        return self.log_prob(y)

    def without_unread_gradients(self, is_read: Tensor) -> Self:
        """The same distribution, with no gradient to the parameters of unread targets."""
        return self

    def has_probability_mass(self) -> bool:
        """Whether `log_prob` is the log of a probability, and not of a density."""
        return self.is_discrete

    def has_integer_values(self) -> bool:
        """Like `is_discrete`, but it may find out by sampling, and so cannot be traced."""
        return self.is_discrete

    def precision(self, dtype: str) -> str:
        """The dtype in which `cdf` computes, for values of this `dtype`."""
        return dtype

    def just_below(self, value: Tensor) -> Tensor:
        """The point at which the CDF equals P(Y < value)."""
        return value - 1 if self.is_discrete else _special.just_below(value, value.dtype)

    def of_logarithms(self) -> "Distribution | None":
        """The distribution of the targets' logarithms, if that has the easier quantiles."""
        return None

    def as_normals(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The shares, means and scales of its normal components, on a first axis; or None."""
        return None

    def tempered(self, temperature: float) -> "Distribution | None":
        """The result of temperature scaling; None if there are no logits and no noise scale."""
        return None

    def fisher_information(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that the outputs set, and its Fisher information; empty if unknown.

        The Fisher matrix is diagonal, except for a categorical, where it is diag(p) - p p' and
        this method returns p.
        """
        return []


@dataclasses.dataclass(frozen=True)
class ElementwiseDistribution(Distribution):
    """Independent targets. `parameter` has the shape of the mean; the others broadcast to it."""

    parameter: Tensor

    def target_shape(self) -> tuple[Shape, Tensor]:
        return self.parameter.shape, ops.dynamic_shape(self.parameter)

    def location(self) -> Tensor:
        return self.parameter

    def marginals(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        def arrange(tensor: Tensor) -> Tensor:
            if shape and tensor.ndim:
                tensor = ops.reshape(self._broadcast(tensor), shape)
            return ops.cast(tensor, dtype)

        tensors = {name: arrange(v) for name, v in vars(self).items() if ops.is_tensor(v)}
        return dataclasses.replace(self, **tensors)

    def without_unread_gradients(self, is_read: Tensor) -> Self:
        own = {
            name: v for name, v in vars(self).items() if ops.is_tensor(v) and self._is_per_target(v)
        }
        return dataclasses.replace(
            self, **{name: _targets.stop_unread_gradients(v, is_read) for name, v in own.items()}
        )

    def _is_per_target(self, tensor: Tensor) -> bool:
        return tuple(tensor.shape) == tuple(self.parameter.shape)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_per_target(tensor) else tensor + ops.zeros_like(self.parameter)


class _LogitDistribution(ElementwiseDistribution):
    def tempered(self, temperature: float) -> Self:
        return type(self)(self.parameter / temperature)


class CategoricalDistribution(_LogitDistribution):
    task = "categorical"

    def to_tfp(self) -> TfpDistribution:
        return tfd.Categorical(logits=self.parameter)

    def log_prob(self, y: Tensor) -> Tensor:
        return -ops.cross_entropy(y, self.parameter)

    def draw(self, generator: Any) -> Tensor:
        return generator.categorical(self.parameter)

    def mode(self) -> Tensor:
        return ops.argmax(self.parameter, -1)

    def mean(self) -> Tensor:
        return ops.softmax(self.parameter)

    def fisher_information(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.parameter, self.mean())]

    def target_shape(self) -> tuple[Shape, Tensor]:
        return self.parameter.shape[:-1], ops.dynamic_shape(self.parameter)[:-1]


class BernoulliDistribution(_LogitDistribution):
    task = "binary"

    def to_tfp(self) -> TfpDistribution:
        return tfd.Bernoulli(logits=self.parameter)

    def log_prob(self, y: Tensor) -> Tensor:
        return -ops.softplus((1 - 2 * y) * self.parameter)

    def draw(self, generator: Any) -> Tensor:
        return ops.cast(generator.bernoulli(self.mean()), "int32")

    def mode(self) -> Tensor:
        return self.parameter > 0

    def mean(self) -> Tensor:
        return ops.sigmoid(self.parameter)

    def complement(self) -> Tensor:
        return ops.sigmoid(-self.parameter)

    def fisher_information(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.parameter, self.mean() * self.complement())]


@dataclasses.dataclass(frozen=True)
class _SymmetricDistribution(ElementwiseDistribution):
    """A standard distribution, times `scale`, around the mean `parameter`."""

    scale: Tensor
    _power_of_temperature: ClassVar[float] = 0.5

    def log_prob(self, y: Tensor) -> Tensor:
        return self._log_density((y - self.parameter) / self.scale) - ops.log(self.scale)

    def mean(self) -> Tensor:
        return self.parameter

    def draw(self, generator: Any) -> Tensor:
        return self.parameter + self.scale * self._standard_draw(generator, self.parameter.shape)

    def variance(self) -> Tensor:
        return self._broadcast(self._standard_variance() * ops.square(self.scale))

    def cdf(self, value: Tensor) -> Cdf:
        z = (value - self.parameter) / self.scale
        whole = ops.cast(z > 0, z.dtype)
        sign = 1 - 2 * whole  # `abs` would have no gradient at the median.
        tail, density = self._tail(-sign * z)
        return Cdf(whole, sign * tail, density / self.scale)

    def log_survival(self, value: Tensor) -> Tensor:
        z = (value - self.parameter) / self.scale
        log_tail = self._log_tail(ops.where(z > 0, z, -z))
        return ops.where(z > 0, log_tail, _special.log_complement(log_tail))

    def tempered(self, temperature: float) -> Self:
        return dataclasses.replace(self, scale=self.scale * temperature**self._power_of_temperature)

    def fisher_information(self) -> list[tuple[Tensor, Tensor]]:
        precision = ops.ones_like(self.parameter) / ops.square(self.scale)
        pairs = zip((self.parameter, self.scale), self._standard_information(), strict=True)
        return [(tensor, each * precision) for tensor, each in pairs if self._is_per_target(tensor)]

    @abc.abstractmethod
    def _standard_information(self) -> tuple[float, float]:
        """The Fisher information about the mean and about the scale, at a scale of 1."""

    @abc.abstractmethod
    def _log_density(self, z: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _standard_draw(self, generator: Any, shape: Shape) -> Tensor: ...

    @abc.abstractmethod
    def _standard_variance(self) -> float: ...

    @abc.abstractmethod
    def _tail(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """P(Z > z) and the density, for z >= 0."""

    @abc.abstractmethod
    def _log_tail(self, z: Tensor) -> Tensor: ...


class NormalDistribution(_SymmetricDistribution):
    def to_tfp(self) -> TfpDistribution:
        return tfd.Normal(self.parameter, self.scale)

    def as_normals(self) -> tuple[Tensor, Tensor, Tensor]:
        means = self.parameter[None]
        return ops.ones_like(means), means, self._broadcast(self.scale)[None]

    def _log_density(self, z: Tensor) -> Tensor:
        return -0.5 * ops.square(z) - _special.HALF_LOG_TWO_PI

    def _standard_draw(self, generator: Any, shape: Shape) -> Tensor:
        return generator.normal(shape)

    def _standard_variance(self) -> float:
        return 1.0

    def _standard_information(self) -> tuple[float, float]:
        return 1.0, 2.0

    def _tail(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return _special.student_tail(z, math.inf)

    def _log_tail(self, z: Tensor) -> Tensor:
        return _special.student_log_tail(z, math.inf)


class LaplaceDistribution(_SymmetricDistribution):
    _power_of_temperature = 1.0

    def to_tfp(self) -> TfpDistribution:
        return tfd.Laplace(self.parameter, self.scale)

    def _log_density(self, z: Tensor) -> Tensor:
        return -ops.abs(z) - math.log(2)

    def _standard_draw(self, generator: Any, shape: Shape) -> Tensor:
        return generator.laplace(shape)

    def _standard_variance(self) -> float:
        return 2.0

    def _standard_information(self) -> tuple[float, float]:
        return 1.0, 1.0

    def _tail(self, z: Tensor) -> tuple[Tensor, Tensor]:
        tail = 0.5 * ops.exp(-z)
        return tail, tail

    def _log_tail(self, z: Tensor) -> Tensor:
        return -z - math.log(2)


@dataclasses.dataclass(frozen=True)
class StudentTDistribution(_SymmetricDistribution):
    df: float

    def to_tfp(self) -> TfpDistribution:
        return tfd.StudentT(self.df, self.parameter, self.scale)

    def _log_density(self, z: Tensor) -> Tensor:
        log_spread = ops.log1p(ops.square(z) / self.df)
        return _special.student_constant(self.df) - (self.df + 1) / 2 * log_spread

    def _standard_draw(self, generator: Any, shape: Shape) -> Tensor:
        return generator.t(self.df, shape)

    def _standard_variance(self) -> float:
        return self.df / (self.df - 2)

    def _standard_information(self) -> tuple[float, float]:
        return (self.df + 1) / (self.df + 3), 2 * self.df / (self.df + 3)

    def _tail(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return _special.student_tail(z, self.df)

    def _log_tail(self, z: Tensor) -> Tensor:
        return _special.student_log_tail(z, self.df)


@dataclasses.dataclass(frozen=True)
class LogNormalDistribution(ElementwiseDistribution):
    """`parameter` and `scale` are the mean and standard deviation of the targets' logarithms."""

    scale: Tensor

    def to_tfp(self) -> TfpDistribution:
        return tfd.LogNormal(self.parameter, self.scale)

    def log_prob(self, y: Tensor) -> Tensor:
        return self._log_targets.log_prob(ops.log(y)) - ops.log(y)

    def draw(self, generator: Any) -> Tensor:
        return ops.exp(self._log_targets.draw(generator))

    def mean(self) -> Tensor:
        return ops.exp(self.parameter + 0.5 * ops.square(self.scale))

    def variance(self) -> Tensor:
        return _special.expm1(ops.square(self.scale)) * ops.square(self.mean())

    def cdf(self, value: Tensor) -> Cdf:
        safe, is_positive = ops.where(value > 0, value, 1.0), ops.cast(value > 0, value.dtype)
        whole, rest, density = self._log_targets.cdf(ops.log(safe))
        return Cdf(is_positive * whole, is_positive * rest, is_positive * density / safe)

    def log_survival(self, value: Tensor) -> Tensor:
        log_value = ops.log(ops.where(value > 0, value, 1.0))
        return ops.where(value > 0, self._log_targets.log_survival(log_value), 0.0)

    def of_logarithms(self) -> Distribution:
        return self._log_targets

    def tempered(self, temperature: float) -> Self:
        return dataclasses.replace(self, scale=self.scale * temperature**0.5)

    def fisher_information(self) -> list[tuple[Tensor, Tensor]]:
        return self._log_targets.fisher_information()

    @property
    def _log_targets(self) -> NormalDistribution:
        return NormalDistribution(self.parameter, self.scale)

"""The laws of real targets: a location and a scale."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

from tfp_bdl._backend import ops
from tfp_bdl._backend.late import tfd
from tfp_bdl._base.types import Distribution, Shape, Tensor
from tfp_bdl.likelihoods import _special
from tfp_bdl.likelihoods._laws import Cdf, Formula, Law


@dataclasses.dataclass(frozen=True)
class _SymmetricLaw(Formula):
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
        return self._spread(self._standard_variance() * ops.square(self.scale))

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

    def information(self) -> list[tuple[Tensor, Tensor]]:
        precision = ops.ones_like(self.parameter) / ops.square(self.scale)
        pairs = zip((self.parameter, self.scale), self._standard_information(), strict=True)
        return [(tensor, each * precision) for tensor, each in pairs if self._is_whole(tensor)]

    @abc.abstractmethod
    def _standard_information(self) -> tuple[float, float]:
        """About the mean, and about the scale."""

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


class NormalLaw(_SymmetricLaw):
    def distribution(self) -> Distribution:
        return tfd.Normal(self.parameter, self.scale)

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


class LaplaceLaw(_SymmetricLaw):
    _power_of_temperature = 1.0

    def distribution(self) -> Distribution:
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
class StudentLaw(_SymmetricLaw):
    df: float

    def distribution(self) -> Distribution:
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
class LogNormalLaw(Formula):
    """`parameter` and `scale` are the mean and the deviation of the targets' logarithms."""

    scale: Tensor

    def distribution(self) -> Distribution:
        return tfd.LogNormal(self.parameter, self.scale)

    def log_prob(self, y: Tensor) -> Tensor:
        return self._of_logs.log_prob(ops.log(y)) - ops.log(y)

    def draw(self, generator: Any) -> Tensor:
        return ops.exp(self._of_logs.draw(generator))

    def mean(self) -> Tensor:
        return ops.exp(self.parameter + 0.5 * ops.square(self.scale))

    def variance(self) -> Tensor:
        return _special.expm1(ops.square(self.scale)) * ops.square(self.mean())

    def cdf(self, value: Tensor) -> Cdf:
        safe, is_positive = ops.where(value > 0, value, 1.0), ops.cast(value > 0, value.dtype)
        whole, rest, density = self._of_logs.cdf(ops.log(safe))
        return Cdf(is_positive * whole, is_positive * rest, is_positive * density / safe)

    def log_survival(self, value: Tensor) -> Tensor:
        log_value = ops.log(ops.where(value > 0, value, 1.0))
        return ops.where(value > 0, self._of_logs.log_survival(log_value), 0.0)

    def unwarped(self) -> tuple[Law, Callable[[Tensor], Tensor] | None]:
        return self._of_logs, ops.exp

    def tempered(self, temperature: float) -> Self:
        return dataclasses.replace(self, scale=self.scale * temperature**0.5)

    def information(self) -> list[tuple[Tensor, Tensor]]:
        return self._of_logs.information()

    @property
    def _of_logs(self) -> NormalLaw:
        return NormalLaw(self.parameter, self.scale)

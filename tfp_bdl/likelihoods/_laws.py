"""A law is a distribution's formulas, which the loss, `Prediction` and `as_model` share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from tfp_bdl._backend import ops
from tfp_bdl._backend.late import tfd
from tfp_bdl._base.types import Distribution, Shape, Tensor
from tfp_bdl.likelihoods import _special, _weighting


class Cdf(NamedTuple):
    """P(Y <= value) is `whole + rest`. Apart, they keep the precision of an upper tail."""

    whole: Tensor  # 0 or 1.
    rest: Tensor
    density: Tensor | None = None  # Of a continuous law.


class Law(abc.ABC):
    """The distribution of each target, given a model's outputs.

    Attributes:
        task: As `Prediction.task`.
        is_discrete: Whether a regression's targets are sure to be whole numbers.
        has_atoms: Whether, if they are not, single values may still have a probability.
        is_joint: Whether `log_prob` is of whole vectors.
        has_moments: Whether its mean and variance are sure to be defined.
        has_exact_cdf: Whether its CDF is sure to be right.
    """

    task = "regression"
    is_discrete = False
    has_atoms = False
    is_joint = False
    has_moments = True
    has_exact_cdf = True

    @abc.abstractmethod
    def distribution(self) -> Distribution: ...

    @abc.abstractmethod
    def log_prob(self, y: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def mean(self) -> Tensor:
        """For a classifier, the class probabilities."""

    @abc.abstractmethod
    def target_shape(self) -> tuple[Shape, Tensor]:
        """As far as it is known while tracing, and as a tensor."""

    @abc.abstractmethod
    def arranged(self, dtype: str, shape: tuple[int, ...] | None = None) -> "Law":
        """Each target's own law, in another dtype, and a regression's in another shape."""

    @abc.abstractmethod
    def draw(self, generator: Any) -> Tensor:
        """Each target, without TFP. `generator` has the functions of `jax.random`, less the key."""

    def variance(self) -> Tensor:
        raise NotImplementedError

    def mode(self) -> Tensor:
        """A classifier's likeliest labels."""
        raise NotImplementedError

    def location(self) -> Tensor:
        """The logits, or the means."""
        raise NotImplementedError

    def cdf(self, value: Tensor) -> Cdf:
        """`value` may have more leading axes than the law."""
        raise NotImplementedError

    def log_survival(self, value: Tensor) -> Tensor:
        """log P(Y > value)."""
        raise NotImplementedError

    def log_prob_of_part(self, y: Tensor, is_read: Tensor) -> Tensor:
        """Terms which, added up where `is_read`, are the log density of those targets alone."""
        return self.log_prob(y)

    def gated(self, is_read: Tensor) -> Self:
        """The same law. No gradient reaches the parameters of a target that is not read."""
        return self

    def gives_masses(self) -> bool:
        """Whether `log_prob` is of a probability, and not of a density."""
        return self.is_discrete

    def just_below(self, value: Tensor) -> Tensor:
        """Where the CDF is P(Y < value)."""
        return value - 1 if self.is_discrete else _special.just_below(value, value.dtype)

    def unwarped(self) -> tuple["Law", Callable[[Tensor], Tensor] | None]:
        """A law whose quantiles are easier to find, and the rising map from them to this one's."""
        return self, None

    def tempered(self, temperature: float) -> "Law | None":
        """None if it has neither logits nor a noise to widen."""
        return None

    def information(self) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that the outputs set, and its Fisher information; empty if unknown.

        The Fisher matrix is diagonal, but for a categorical's: diag(p) - p p'. That gives p.
        """
        return []


@dataclasses.dataclass(frozen=True)
class Formula(Law):
    """`parameter` has the shape of the mean. Any other tensor broadcasts to it."""

    parameter: Tensor

    def target_shape(self) -> tuple[Shape, Tensor]:
        return self.parameter.shape, ops.dynamic_shape(self.parameter)

    def location(self) -> Tensor:
        return self.parameter

    def arranged(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        def arrange(tensor: Tensor) -> Tensor:
            is_reshaped = shape and tensor.ndim
            return ops.cast(
                ops.reshape(self._spread(tensor), shape) if is_reshaped else tensor, dtype
            )

        tensors = {name: arrange(v) for name, v in vars(self).items() if ops.is_tensor(v)}
        return dataclasses.replace(self, **tensors)

    def gated(self, is_read: Tensor) -> Self:
        own = {name: v for name, v in vars(self).items() if ops.is_tensor(v) and self._is_whole(v)}
        return dataclasses.replace(
            self, **{name: _weighting.gated_by_target(v, is_read) for name, v in own.items()}
        )

    def _is_whole(self, tensor: Tensor) -> bool:
        return tuple(tensor.shape) == tuple(self.parameter.shape)

    def _spread(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_whole(tensor) else tensor + ops.zeros_like(self.parameter)


class _LogitLaw(Formula):
    def tempered(self, temperature: float) -> Self:
        return type(self)(self.parameter / temperature)


class CategoricalLaw(_LogitLaw):
    task = "categorical"

    def distribution(self) -> Distribution:
        return tfd.Categorical(logits=self.parameter)

    def log_prob(self, y: Tensor) -> Tensor:
        return -ops.cross_entropy(y, self.parameter)

    def draw(self, generator: Any) -> Tensor:
        return generator.categorical(self.parameter)

    def mode(self) -> Tensor:
        return ops.argmax(self.parameter, -1)

    def mean(self) -> Tensor:
        return ops.softmax(self.parameter)

    def information(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.parameter, self.mean())]

    def target_shape(self) -> tuple[Shape, Tensor]:
        return self.parameter.shape[:-1], ops.dynamic_shape(self.parameter)[:-1]


class BernoulliLaw(_LogitLaw):
    task = "binary"

    def distribution(self) -> Distribution:
        return tfd.Bernoulli(logits=self.parameter)

    def log_prob(self, y: Tensor) -> Tensor:
        return -ops.softplus((1 - 2 * y) * self.parameter)

    def draw(self, generator: Any) -> Tensor:
        return ops.cast(generator.bernoulli(self.mean()), "int32")

    def mode(self) -> Tensor:
        return self.parameter > 0

    def mean(self) -> Tensor:
        return ops.sigmoid(self.parameter)

    def information(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.parameter, self.mean() * ops.sigmoid(-self.parameter))]

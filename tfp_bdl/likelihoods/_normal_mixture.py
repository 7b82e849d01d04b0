"""The likelihood of real targets that are skewed or have several peaks."""

import dataclasses
import functools
from typing import Any, Self

import keras

from tfp_bdl._backend import ops, tfd
from tfp_bdl._base import Distribution as TfpDistribution
from tfp_bdl._base import Shape, Tensor, checks
from tfp_bdl.likelihoods import _special, _targets
from tfp_bdl.likelihoods._distributions import Cdf, Distribution, NormalDistribution
from tfp_bdl.likelihoods._families import Scales, WithMinScale


@keras.saving.register_keras_serializable("tfp_bdl.likelihoods")
class NormalMixture(WithMinScale):
    """Real targets that are skewed, heavy-tailed or many-peaked: a mixture of normals.

    There are `3 * components` outputs for each target: all the means, then the raw scales, whose
    softplus is the scale, and then the logits of the components' shares. Within each of those three
    blocks, a target's components are adjacent. Several targets are independent, given the input.

    Two equal peaks, at -2 and 2:

    >>> import tfp_bdl as bdl
    >>> outputs = [[[-2.0, 2.0, -1.0, -1.0, 0.0, 0.0]]]
    >>> prediction = bdl.Prediction(outputs, bdl.likelihoods.NormalMixture(2))
    >>> [round(end.item(), 2) for end in prediction.interval(0.5)]
    [-2.0, 2.0]

    Args:
        components: The number of normals for each target.
        min_scale: Added to each scale, since a component can shrink onto a single target. It is one
            number, or one for each target. If it is 0, `sample` sets it from the targets' spread.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def __init__(self, components: int = 5, *, min_scale: Scales = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.components = checks.integer("components", components)
        self._set_min_scale(min_scale)

    def _built_in_distribution(self, outputs: Tensor) -> Distribution:
        width = outputs.shape[-1]
        if width is not None and (not width or width % (3 * self.components)):
            raise ValueError(
                f"`likelihoods.NormalMixture({self.components})` needs {3 * self.components} "
                "outputs for each target: the means, the raw scales and the logits. "
                f"Received: outputs.shape={outputs.shape}"
            )
        means, raw, logits = map(self._components_first, ops.split(outputs, 3, -1))
        return NormalMixtureDistribution(
            NormalDistribution(means, self._plus_min_scale(_special.softplus(raw))), logits
        )

    def _components_first(self, block: Tensor) -> Tensor:
        """From `[..., targets * components]` to `[components, ..., targets]`."""
        *leading, width = ops.shape(block)
        swapped = ops.swapaxes(ops.reshape(block, [-1, self.components]), 0, 1)
        in_order = ops.reshape(swapped, [-1])  # NumPy would keep a view, with the slow strides.
        return ops.reshape(in_order, [self.components, *leading, width // self.components])


@dataclasses.dataclass(frozen=True)
class NormalMixtureDistribution(Distribution):
    """The components are on the first axis, since a sum along a short last axis is slow."""

    normals: NormalDistribution
    logits: Tensor

    def to_tfp(self) -> TfpDistribution:
        logits, means, scales = (
            ops.stack(ops.unstack(each, self._count), -1)
            for each in (self.logits, self.normals.parameter, self.normals.scale)
        )
        return tfd.MixtureSameFamily(tfd.Categorical(logits=logits), tfd.Normal(means, scales))

    def log_prob(self, y: Tensor) -> Tensor:
        return self._log_average(self.normals.log_prob(y))

    def log_survival(self, value: Tensor) -> Tensor:
        return self._log_average(self.normals.log_survival(value))

    def draw(self, generator: Any) -> Tensor:
        chosen = ops.argmax(self.logits + generator.gumbel(self.logits.shape), 0)
        draws = ops.unstack(self.normals.draw(generator))
        return ops.add_n([ops.where(chosen == k, each, 0.0) for k, each in enumerate(draws)])

    def mean(self) -> Tensor:
        return self._average(self.normals.mean())

    def variance(self) -> Tensor:
        between = ops.square(self.normals.mean() - self.mean())
        return self._average(self.normals.variance() + between)

    def cdf(self, value: Tensor) -> Cdf:
        whole, rest, density = self.normals.cdf(ops.expand_dims(value, -self.logits.ndim))
        return Cdf(self._average(whole), self._average(rest), self._average(density))

    def target_shape(self) -> tuple[Shape, Tensor]:
        return self.logits.shape[1:], ops.dynamic_shape(self.logits)[1:]

    def marginals(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        own = (self._count, *shape) if shape else None
        logits = ops.cast(ops.reshape(self.logits, own) if own else self.logits, dtype)
        return type(self)(self.normals.marginals(dtype, own), logits)

    def without_unread_gradients(self, is_read: Tensor) -> Self:
        is_read = ops.expand_dims(is_read, 0)
        logits = _targets.stop_unread_gradients(self.logits, is_read)
        return type(self)(self.normals.without_unread_gradients(is_read), logits)

    def as_normals(self) -> tuple[Tensor, Tensor, Tensor]:
        odds, total = self._odds
        return odds / total, self.normals.parameter, self.normals.scale

    def tempered(self, temperature: float) -> Self:
        return type(self)(self.normals.tempered(temperature), self.logits)

    @property
    def _count(self) -> int:
        return int(self.logits.shape[0])

    @functools.cached_property
    def _odds(self) -> tuple[Tensor, Tensor]:
        """Each component's share times a constant, and their sum.

        They are tensors, so their first use must not be inside a traced loop.
        """
        odds = ops.exp(self.logits - ops.stop_gradient(ops.amax(self.logits, 0)))
        return odds, ops.sum(odds, 0)

    def _average(self, per_component: Tensor) -> Tensor:
        odds, total = self._odds  # Dividing last makes the average of ones exactly 1.
        return ops.sum(odds * per_component, -self.logits.ndim) / total

    def _log_average(self, logs: Tensor) -> Tensor:
        return _special.log_sum_exp(self.logits + logs) - _special.log_sum_exp(self.logits)

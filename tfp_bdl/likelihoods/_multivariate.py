"""The likelihood of real targets whose noise is correlated."""

import dataclasses
import math
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import ops, tfd
from tfp_bdl._base import Distribution as TfpDistribution
from tfp_bdl._base import Shape, Tensor, TensorLike, checks
from tfp_bdl.likelihoods import _special, _targets
from tfp_bdl.likelihoods._distributions import Distribution, NormalDistribution
from tfp_bdl.likelihoods._likelihood import BuiltIn


@keras.saving.register_keras_serializable("tfp_bdl.likelihoods")
class MultivariateNormal(BuiltIn):
    """Vectors of D real targets, along the last axis, with correlated Gaussian noise.

    Standard deviations and intervals are each target's own; `log_prob` and `sample` are joint. A
    target of weight 0 is marginalised out. Other weights multiply the density of each target given
    those before it.

    >>> import tfp_bdl as bdl
    >>> likelihood = bdl.likelihoods.MultivariateNormal([[1.0, 1.6], [1.6, 4.0]])
    >>> bdl.Prediction([[[0.0, 0.0]]], likelihood).interval(0.9)[1].round(2)
    array([[1.64, 3.29]])

    Args:
        covariance: The covariance of the noise, `[D, D]`; the outputs are then the means. With None
            there are D (D + 3) / 2 outputs: the means, the raw diagonal of the Cholesky factor,
            whose softplus is that diagonal, and the factor's lower entries, row by row.
            `layers.LearnedOutputs(D * (D + 1) // 2)` appends a factor that all examples share.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def __init__(self, covariance: TensorLike | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.covariance = None if covariance is None else _checked(covariance)

    def _built_in_distribution(self, outputs: Tensor) -> Distribution:
        size = self._count_targets(outputs)
        if self.covariance is not None:
            factor = ops.cast(np.linalg.cholesky(self.covariance), outputs.dtype)
            return MultivariateNormalDistribution(outputs, factor)
        means, diagonal = outputs[..., :size], _special.softplus(outputs[..., size : 2 * size])
        below = [outputs[..., 2 * size :]] if size > 1 else []
        entries = ops.concatenate([ops.zeros_like(outputs[..., :1]), diagonal, *below], -1)
        places = np.diag(np.arange(1, size + 1))
        places[np.tril_indices(size, -1)] = np.arange(size + 1, entries.shape[-1])
        return MultivariateNormalDistribution(means, ops.take(entries, places.astype(np.int32), -1))

    def _count_targets(self, outputs: Tensor) -> int:
        width = outputs.shape[-1] or 0
        if self.covariance is not None:
            size, wanted = len(self.covariance), "one output for each row of `covariance`"
            fits = size == width
        else:
            size = (math.isqrt(9 + 8 * width) - 3) // 2
            wanted = "D (D + 3) / 2 outputs for D targets: 2, 5, 9, 14 and so on"
            fits = size > 0 and size * (size + 3) == 2 * width
        if not fits:
            raise ValueError(
                f"`likelihoods.MultivariateNormal` needs {wanted}. "
                f"Received: outputs.shape={outputs.shape}"
            )
        return size


@dataclasses.dataclass(frozen=True)
class MultivariateNormalDistribution(Distribution):
    """`factor` is the lower Cholesky factor of the covariance, for each vector or for all."""

    means: Tensor
    factor: Tensor
    is_joint = True

    def to_tfp(self) -> TfpDistribution:
        return tfd.MultivariateNormalTriL(self.means, self.factor)

    def log_prob(self, y: Tensor) -> Tensor:
        return ops.sum(_conditionals(y - self.means, self.factor), -1)

    def marginal_log_prob(self, y: Tensor, is_read: Tensor) -> Tensor:
        if is_read.ndim < y.ndim or is_read.shape[y.ndim - 1] == 1:
            return self.log_prob(y)
        # `rows @ rows.T` is the covariance of the read targets, with an identity for the others.
        # QR factors it without forming that product, which would lose half of the digits.
        counts = ops.cast(_targets.broadcast_weights(is_read, y), y.dtype)
        rows = ops.concatenate([counts[..., None] * self.factor, ops.diag(1 - counts)], -1)
        factor = ops.swapaxes(ops.triangular_factor(ops.swapaxes(rows, -1, -2)), -1, -2)
        return _conditionals(counts * (y - self.means), factor)

    def draw(self, generator: Any) -> Tensor:
        standard = generator.normal(self.means.shape)
        return self.means + ops.sum(self.factor * standard[..., None, :], -1)

    def mean(self) -> Tensor:
        return self.means

    def target_shape(self) -> tuple[Shape, Tensor]:
        return self.means.shape, ops.dynamic_shape(self.means)

    def marginals(self, dtype: str, shape: tuple[int, ...] | None = None) -> Distribution:
        scales = ops.sqrt(ops.sum(ops.square(ops.cast(self.factor, dtype)), -1))
        return NormalDistribution(ops.cast(self.means, dtype), scales).marginals(dtype, shape)

    def tempered(self, temperature: float) -> Self:
        return dataclasses.replace(self, factor=self.factor * temperature**0.5)


def _conditionals(errors: Tensor, factor: Tensor) -> Tensor:
    """The log density of each target, given those before it."""
    z = ops.solve_lower(factor, errors[..., None])[..., 0]
    log_scales = ops.log(ops.abs(ops.diagonal(factor)))
    return -0.5 * ops.square(z) - log_scales - _special.HALF_LOG_TWO_PI


def _checked(covariance: Any) -> list[list[float]]:
    matrix = np.asarray(covariance, np.float64)
    is_square = matrix.ndim == 2 and 0 < len(matrix) == matrix.shape[1]
    is_symmetric = is_square and np.isfinite(matrix).all() and np.allclose(matrix, matrix.T, atol=0)
    if not is_symmetric or np.linalg.eigvalsh(matrix)[0] <= 0:
        rule = "a symmetric, positive definite matrix; or None, to learn it"
        raise ValueError(checks.message("covariance", rule, covariance))
    return matrix.tolist()

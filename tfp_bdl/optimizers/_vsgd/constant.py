"""Constant VSGD."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._base.types import LearningRate
from tfp_bdl.optimizers._vsgd.gradient_filter import GradientFilter, forgetting_rate
from tfp_bdl.updates import vsgd

_register = keras.saving.register_keras_serializable("tfp_bdl.optimizers")


@_register
class ConstantVSGD(GradientFilter):
    """VSGD with the noise's variance s held at K times the drift's, K being `variance_ratio`.

    With g a batch's gradient, and m and v the true gradient's mean and variance:

        m <- (K m + g) / (K + 1),  v = s / (K + 1)
        w <- w - lr m / (sqrt(m^2 + v) + epsilon)

    So m is Adam's first moment with `beta_1 = K / (K + 1)`, and it needs two slots, as Adam does.

    Chen, Kuzina, Esmaeili & Tomczak 2024, [Variational Stochastic Gradient Descent for Deep Neural
    Networks](https://arxiv.org/abs/2404.06549).

    Fitting a line's slope:

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> x = np.random.default_rng(0).normal(size=(100, 1))
    >>> data = bdl.batches(x, x / 2, batch_size=50, seed=0).repeat()
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> model.compile(bdl.optimizers.ConstantVSGD(), "mse", steps_per_execution=50)
    >>> _ = model.fit(data, steps_per_epoch=600, shuffle=False, verbose=0)
    >>> round(model.get_weights()[0].item(), 1)
    0.5

    Args:
        learning_rate: A number or a schedule. Weight decay aside, no weight moves further in a
            step.
        prior_strength: The weight of the gamma prior on 1 / s, from 1e-20 to 1e10. It also sets
            the fast start.
        variance_ratio: K, from 1e-6 to 1e6.
        kappa: Step t gets the weight `t ** -kappa` in s. In (0.5, 1].
        weight_decay: Decoupled, as in `keras.optimizers.AdamW`.
        epsilon: Keeps the step's divisor from zero.
        fast_start: Whether to start the variances at `prior_strength / (prior_strength + 5e-5)`
            times the paper's, as the authors' VSGD code does. From the paper's, near 1, small
            gradients move the weights little for thousands of steps.
        **kwargs: What every Keras optimizer takes: `name`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor` and `gradient_accumulation_steps`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        *,
        prior_strength: float = 1e-8,
        variance_ratio: float = 30.0,
        kappa: float = 0.81,
        weight_decay: float | None = None,
        epsilon: float = 1e-8,
        fast_start: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate,
            prior_strength=prior_strength,
            variance_ratio=variance_ratio,
            weight_decay=weight_decay,
            epsilon=epsilon,
            fast_start=fast_start,
            **kwargs,
        )
        kappa = forgetting_rate("kappa", kappa)
        self._rule: vsgd.ConstantFilter = vsgd.ConstantFilter(self._prior, kappa, self.epsilon)

    @property
    def kappa(self) -> float:
        """The forgetting rate of the variance: step t has the weight `t ** -kappa`."""
        return self._rule.kappa

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kappa": self.kappa}

    def _mean_drift_noise(self, slots: list[np.ndarray]) -> Sequence[np.ndarray]:
        mean, noise = slots
        return mean, noise / self.variance_ratio, noise

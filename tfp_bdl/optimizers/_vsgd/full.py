"""VSGD."""

from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np

from tfp_bdl._base import checks
from tfp_bdl._base.types import LearningRate
from tfp_bdl._base.warning import BayesWarning, warn
from tfp_bdl.optimizers._vsgd.gradient_filter import GradientFilter, forgetting_rate
from tfp_bdl.updates import vsgd

_register = keras.saving.register_keras_serializable("tfp_bdl.optimizers")

# At this noise-to-drift ratio a new gradient moves the mean by a ten-thousandth.
_STALLED_RATIO = 1e4
_STALLED_SHARE_TO_WARN = 0.1


class _StallWarning(BayesWarning, RuntimeWarning):
    """Programs may filter it as a `RuntimeWarning`."""


@_register
class VSGD(GradientFilter):
    """Variational stochastic gradient descent: a replacement for Adam.

    It takes each batch's gradient g for a noisy view of a true gradient that drifts, and learns
    the variances of the drift, s1, and of the noise, s2, for every weight. With m and v the true
    gradient's mean and variance:

        m <- (s2 m + s1 g) / (s1 + s2),  v = s1 s2 / (s1 + s2)
        w <- w - lr m / (sqrt(m^2 + v) + epsilon)

    It finds one set of weights, not a posterior over them. It keeps three slots, which
    `gradient_estimate` reads.

    By default s2 / s1 is bounded, which the paper's rule does not do. That rule can diverge where
    gradients are near 1 or above: it puts every change in g down to noise, so s2 grows and m stops
    following g.

    Chen, Kuzina, Esmaeili & Tomczak 2024, [Variational Stochastic Gradient Descent for Deep Neural
    Networks](https://arxiv.org/abs/2404.06549).

    Fitting a line's slope:

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> x = np.random.default_rng(0).normal(size=(100, 1))
    >>> data = bdl.batches(x, x / 2, batch_size=50, seed=0).repeat()
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> model.compile(bdl.optimizers.VSGD(), "mse", steps_per_execution=50)
    >>> _ = model.fit(data, steps_per_epoch=600, shuffle=False, verbose=0)
    >>> round(model.get_weights()[0].item(), 1)
    0.5

    Args:
        learning_rate: A number or a schedule. Weight decay aside, no weight moves further in a
            step.
        prior_strength: The weight of the gamma priors on 1 / s1 and 1 / s2, from 1e-20 to 1e10. It
            also sets the fast start. Lower it for gradients far below 0.01, whose steps are short.
        variance_ratio: The prior's s2 / s1, from 1e-6 to 1e6.
        kappa_1: Step t gets the weight `t ** -kappa_1` in s1. In (0.5, 1].
        kappa_2: Step t gets the weight `t ** -kappa_2` in s2. In (0.5, 1].
        max_variance_ratio: A bound on s2 / s1, and so on the steps by which m lags. It is at least
            `variance_ratio`, and `"auto"` is that. None gives the paper's rule, with no bound.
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
        kappa_1: float = 0.81,
        kappa_2: float = 0.9,
        max_variance_ratio: float | Literal["auto"] | None = "auto",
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
        self._rule: vsgd.Filter = vsgd.Filter(
            prior=self._prior,
            kappa_1=forgetting_rate("kappa_1", kappa_1),
            kappa_2=forgetting_rate("kappa_2", kappa_2),
            epsilon=self.epsilon,
            max_variance_ratio=_ratio_bound(max_variance_ratio, self.variance_ratio),
        )

    @property
    def kappa_1(self) -> float:
        """The forgetting rate of the drift's variance: step t has the weight `t ** -kappa_1`."""
        return self._rule.kappa_1

    @property
    def kappa_2(self) -> float:
        """The forgetting rate of the noise's variance: step t has the weight `t ** -kappa_2`."""
        return self._rule.kappa_2

    @property
    def max_variance_ratio(self) -> float | None:
        """The bound on the noise's variance over the drift's, or None."""
        return self._rule.max_variance_ratio

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        """With no bound, warns if s2 / s1 is above 10,000 for more than a tenth of the weights.

        Keras calls it as `fit` ends. In a loop of your own, call it with the trained variables.
        """
        super().finalize_variable_values(var_list)
        share = self._stalled_share() if self.built and self.max_variance_ratio is None else 0
        if share > _STALLED_SHARE_TO_WARN:
            warn(
                f"VSGD has stopped following the gradients of {share:.0%} of the weights, which "
                "can make it diverge. Leave out `max_variance_ratio=None`, or scale the loss down.",
                _StallWarning,
            )

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "kappa_1": self.kappa_1,
            "kappa_2": self.kappa_2,
            "max_variance_ratio": self.max_variance_ratio,
        }

    def _stalled_share(self) -> float:
        stalled = total = 0
        for _, drift, noise in filter(None, self._slots):
            stalled += int(np.count_nonzero(noise.numpy() / _STALLED_RATIO > drift.numpy()))
            total += int(np.prod(noise.shape))
        return stalled / max(total, 1)

    def _mean_drift_noise(self, slots: list[np.ndarray]) -> Sequence[np.ndarray]:
        return slots


def _ratio_bound(value: Any, least: float) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) and value == "auto":
        return least
    rule = f"'auto', None, or a finite number no less than variance_ratio={least:g}"
    if checks.number("max_variance_ratio", value, rule) < least:
        raise ValueError(checks.message("max_variance_ratio", rule, value))
    return float(value)

"""VSGD and Constant VSGD as Keras optimizers."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import keras
import numpy as np

from tfp_bdl._backend import is_variable, path_of, steps_taken
from tfp_bdl._base import BayesWarning, LearningRate, checks, configs, warn
from tfp_bdl._rules import vsgd
from tfp_bdl.optimizers._rule_optimizer import RuleOptimizer

# The authors' code adds this to the prior's shape, which takes the first variance from 1 to 2e-4.
_FAST_START_SHAPE = 5e-5
# At this noise-to-drift ratio a new gradient moves the mean by a ten-thousandth.
_STALLED_RATIO = 1e4
_STALLED_SHARE_TO_WARN = 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class GradientEstimate:
    """What VSGD has inferred about one variable's gradient, as arrays of the variable's shape.

    As in `VSGD`, s1 is the variance of the true gradient's drift, and s2 that of a batch's noise.

    Attributes:
        mean: m, the estimate of the true gradient.
        variance: s1 + s2, the variance that VSGD expects of the next batch's gradient about `mean`.
            It is too large for small gradients, by default those under 0.01: it falls slowly from
            its start, and the prior holds it up.
        noise_share: s2 / (s1 + s2), the part of `variance` put down to noise, and so the weight
            that the next step gives the old `mean`. Gradients inform only the sum s1 + s2, so read
            this as a momentum, not as a measurement of the noise.
        posterior_variance: v, the true gradient's variance once the next batch has been seen. The
            next step uses it.
    """

    mean: np.ndarray
    variance: np.ndarray
    noise_share: np.ndarray
    posterior_variance: np.ndarray

    def __repr__(self) -> str:
        return configs.describe(self)


class GradientFilter(RuleOptimizer):
    """An optimizer that infers the true gradient from noisy ones. `VSGD` has the arguments."""

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        prior_strength: float,
        variance_ratio: float,
        epsilon: float,
        fast_start: bool,
        weight_decay: float | None,
        **kwargs: Any,
    ) -> None:
        if is_variable(learning_rate):
            rule = "a number or a schedule; to follow a variable, pass `lambda: variable`"
            raise TypeError(checks.message("learning_rate", rule, learning_rate))
        if not callable(learning_rate):
            learning_rate = checks.non_negative("learning_rate", learning_rate)
        if weight_decay is not None and not is_variable(weight_decay):
            weight_decay = checks.non_negative("weight_decay", weight_decay)
        if not isinstance(fast_start, bool):
            raise TypeError(checks.message("fast_start", "True or False", fast_start))
        super().__init__(learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        # Within these bounds no variance starts at, or decays to, zero or infinity in float32.
        self._prior_strength = _between("prior_strength", prior_strength, 1e-20, 1e10)
        self._variance_ratio = _between("variance_ratio", variance_ratio, 1e-6, 1e6)
        self._epsilon = checks.non_negative("epsilon", epsilon)
        self._fast_start = fast_start

    @property
    def prior_strength(self) -> float:
        """The weight of the gamma prior on the inverse variances."""
        return self._prior_strength

    @property
    def variance_ratio(self) -> float:
        """The noise's variance over the drift's: the prior's in VSGD, fixed in Constant VSGD."""
        return self._variance_ratio

    @property
    def epsilon(self) -> float:
        """What is added to the square root that divides each step."""
        return self._epsilon

    @property
    def fast_start(self) -> bool:
        """Whether the variances start small, and not at the paper's values near 1."""
        return self._fast_start

    def gradient_estimate(self, variable: keras.Variable) -> GradientEstimate:
        """What has been inferred so far about a variable's gradient.

        Under `mixed_float16`, call it on `model.optimizer.inner_optimizer`.

        Args:
            variable: One that this optimizer trains, such as `layer.kernel`.

        Returns:
            A `GradientEstimate`. It is a copy, which later steps do not change.

        Raises:
            ValueError: Before the first step, or if this optimizer does not train `variable`.
        """
        slots = self._slots_of(variable)
        mean, drift, noise = self._mean_drift_noise([np.array(slot.numpy()) for slot in slots])
        variance = drift + noise
        return GradientEstimate(mean, variance, noise / variance, drift * (noise / variance))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "prior_strength": self.prior_strength,
            "variance_ratio": self.variance_ratio,
            "epsilon": self.epsilon,
            "fast_start": self.fast_start,
        }

    @property
    def _prior(self) -> vsgd.GammaPrior:
        shape = self.prior_strength + (_FAST_START_SHAPE if self.fast_start else 0)
        return vsgd.GammaPrior(shape, self.prior_strength, self.variance_ratio)

    def _mean_drift_noise(self, slots: list[np.ndarray]) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def _has_slots(self, variable: keras.Variable) -> bool:
        return not getattr(variable, "overwrite_with_gradient", False)

    def _slots_of(self, variable: keras.Variable) -> list[keras.Variable]:
        if not is_variable(variable):
            rule = "a variable, such as `layer.kernel`"
            raise TypeError(checks.message("variable", rule, variable))
        if not self.built or not steps_taken(self):
            raise ValueError(f"{type(self).__name__} has seen no gradient yet: train first.")
        try:
            slots = self._slots[self._get_variable_index(variable)]
        except KeyError:
            slots = []
        if not slots:
            name = path_of(variable)
            raise ValueError(checks.message("variable", "one that this optimizer trains", name))
        return slots


class _StallWarning(BayesWarning, RuntimeWarning):
    """A `BayesWarning` that can also be filtered as a `RuntimeWarning`."""


@keras.saving.register_keras_serializable("tfp_bdl.optimizers")
class VSGD(GradientFilter):
    """Variational stochastic gradient descent: a replacement for Adam.

    VSGD treats each batch's gradient g as a noisy view of a true gradient that drifts, and learns
    the variances of the drift, s1, and of the noise, s2, for every weight. With m and v the true
    gradient's mean and variance:

        m <- (s2 m + s1 g) / (s1 + s2),  v = s1 s2 / (s1 + s2)
        w <- w - lr m / (sqrt(m^2 + v) + epsilon)

    VSGD finds one set of weights, not a posterior over them. It keeps three slots, which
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
            kappa_1=_forgetting_rate("kappa_1", kappa_1),
            kappa_2=_forgetting_rate("kappa_2", kappa_2),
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
        """Warns if s2 / s1 is unbounded, and above 10,000 for more than a tenth of the weights.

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


@keras.saving.register_keras_serializable("tfp_bdl.optimizers")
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
        kappa = _forgetting_rate("kappa", kappa)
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


def _forgetting_rate(name: str, value: Any) -> float:
    rule = "a number in (0.5, 1], for which the variances converge"
    if not 0.5 < checks.number(name, value, rule) <= 1:
        raise ValueError(checks.message(name, rule, value))
    return float(value)


def _between(name: str, value: Any, low: float, high: float) -> float:
    rule = f"a positive number from {low:g} to {high:g}"
    if not low <= checks.number(name, value, rule) <= high:
        raise ValueError(checks.message(name, rule, value))
    return float(value)


def _ratio_bound(value: Any, least: float) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) and value == "auto":
        return least
    rule = f"'auto', None, or a finite number no less than variance_ratio={least:g}"
    if checks.number("max_variance_ratio", value, rule) < least:
        raise ValueError(checks.message("max_variance_ratio", rule, value))
    return float(value)

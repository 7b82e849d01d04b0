"""What both VSGDs have in common, and what they have inferred."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops, updating
from tfp_bdl._backend.variables import is_variable, path_of, steps_taken
from tfp_bdl._base import checks
from tfp_bdl._base.types import LearningRate, Tensor
from tfp_bdl.optimizers._rule_optimizer import RuleOptimizer
from tfp_bdl.updates import vsgd
from tfp_bdl.updates.rule import Step

# The authors' code adds this to the prior's shape, which takes the first variance from 1 to 2e-4.
_FAST_START_SHAPE = 5e-5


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

    def _update(
        self,
        _tag: None,
        variable: Any,
        slots: list[Any],
        gradient: Tensor,
        iterations: Tensor,
        learning_rate: Tensor,
    ) -> None:
        dtype = slots[0].dtype
        step = Step(iterations, ops.cast(learning_rate, dtype))
        moved = self._rule.update(
            self._read(slots), variable, ops.cast(gradient, dtype), None, step
        )
        updating.write(variable, slots, lambda: moved)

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


def forgetting_rate(name: str, value: Any) -> float:
    rule = "a number in (0.5, 1], for which the variances converge"
    if not 0.5 < checks.number(name, value, rule) <= 1:
        raise ValueError(checks.message(name, rule, value))
    return float(value)


def _between(name: str, value: Any, low: float, high: float) -> float:
    rule = f"a positive number from {low:g} to {high:g}"
    if not low <= checks.number(name, value, rule) <= high:
        raise ValueError(checks.message(name, rule, value))
    return float(value)

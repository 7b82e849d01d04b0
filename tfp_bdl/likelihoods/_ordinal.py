"""The likelihood of ordered classes."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, checks
from tfp_bdl.likelihoods import _special
from tfp_bdl.likelihoods._distributions import CategoricalDistribution, Distribution
from tfp_bdl.likelihoods._families import OneOfClasses


@keras.saving.register_keras_serializable("tfp_bdl.likelihoods")
class Ordinal(OneOfClasses):
    """One of K ordered classes, such as a rating: P(Y <= k) = sigmoid(cutpoint[k] - score).

    It is a classifier, whose targets are labels from 0 to K - 1, or one-hot rows. A model that ends
    in `Dense(1)` and `layers.LearnedOutputs(K - 1)` shares its cutpoints among the examples, which
    is the proportional-odds model. One that ends in `Dense(K)` lets them vary.

    >>> import tfp_bdl as bdl
    >>> bdl.Prediction([[[0.0]]], bdl.likelihoods.Ordinal([-1.0, 1.0])).mean().round(2)
    array([[0.27, 0.46, 0.27]])

    Args:
        cutpoints: K - 1 increasing numbers; the one output is then the score. With None there are K
            outputs: the score, the first cutpoint, and the raw gaps to the next ones, whose
            softplus is the gap.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def __init__(self, cutpoints: Sequence[float] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cutpoints = None if cutpoints is None else _checked(cutpoints)

    def _built_in_distribution(self, outputs: Tensor) -> Distribution:
        return CategoricalDistribution(self._log_probabilities(outputs))

    def _log_probabilities(self, outputs: Tensor) -> Tensor:
        score, (cutpoints, log_gaps) = outputs[..., :1], self._cutpoints(outputs)
        # sigmoid(b) - sigmoid(a) is sigmoid(b) sigmoid(-a) (1 - exp(a - b)), where nothing cancels.
        below = -_special.log1p_exp(score - cutpoints)
        above = -_special.log1p_exp(cutpoints - score)
        between = [] if log_gaps is None else [below[..., 1:] + above[..., :-1] + log_gaps]
        return ops.concatenate([below[..., :1], *between, above[..., -1:]], -1)

    def _cutpoints(self, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The cutpoints, and log(1 - exp(-gap)) for each gap between them, or None."""
        if (outputs.shape[-1] == 1) != (self.cutpoints is not None):
            raise ValueError(
                "`likelihoods.Ordinal` needs one output if it has `cutpoints`, and otherwise one "
                "for each class, as `layers.LearnedOutputs(classes - 1)` adds to a score. "
                f"Received: outputs.shape={outputs.shape}, cutpoints={self.cutpoints}"
            )
        if self.cutpoints is not None:
            log_gaps = np.log(-np.expm1(-np.diff(self.cutpoints)))
            fixed = [ops.cast(e, outputs.dtype) for e in (self.cutpoints, log_gaps)]
            return fixed[0], fixed[1] if log_gaps.size else None
        if outputs.shape[-1] == 2:
            return outputs[..., 1:], None
        raw = outputs[..., 2:]
        steps = ops.concatenate([outputs[..., 1:2], _special.log1p_exp(raw)], -1)
        return ops.cumsum(steps, -1), -_special.log1p_exp(-raw)

    def _count_classes(self, outputs: Tensor) -> Any:
        fixed = self.cutpoints
        return super()._count_classes(outputs) if fixed is None else len(fixed) + 1

    def _probabilities_error(self) -> str | None:
        return (
            "`likelihoods.Ordinal` takes a score and cutpoints, but the model ends in a "
            "softmax or sigmoid. Remove that activation."
        )


@keras.saving.register_keras_serializable("tfp_bdl.likelihoods")
class RankedOrdinal(Ordinal):
    """For labels that are not numbered in their order: the label `i` has the place `ranks[i]`."""

    def __init__(
        self, ranks: Sequence[int], cutpoints: Sequence[float] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(cutpoints, **kwargs)
        self.ranks = list(ranks)

    def _built_in_distribution(self, outputs: Tensor) -> Distribution:
        by_rank = ops.unstack(self._log_probabilities(outputs), len(self.ranks), -1)
        return CategoricalDistribution(ops.stack([by_rank[rank] for rank in self.ranks], -1))


def _checked(cutpoints: Any) -> list[float]:
    rule = "a list of rising numbers, one fewer than the classes; or None, to learn them"
    if np.ndim(cutpoints) != 1 or not len(cutpoints):
        raise ValueError(checks.message("cutpoints", rule, cutpoints))
    values = [checks.number("cutpoints", each, rule) for each in cutpoints]
    if (np.diff(values) <= 0).any():
        raise ValueError(checks.message("cutpoints", rule, cutpoints))
    return values

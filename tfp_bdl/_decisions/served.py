"""The decisions that `as_model` adds to a posterior's summaries."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._data import Groups
from tfp_bdl._decisions import classes
from tfp_bdl.likelihoods import Mixture, ends_at


class _Thresholds:
    """An array for each head, or None."""

    def __init__(self, thresholds: Sequence[Any], groups: Sequence[Any] | None = None) -> None:
        self.thresholds = [None if each is None else np.array(each) for each in thresholds]
        self.groups = Groups(*groups) if groups else None

    def get_config(self) -> dict[str, Any]:
        thresholds = [None if each is None else each.tolist() for each in self.thresholds]
        return {"thresholds": thresholds, "groups": list(self.groups) if self.groups else None}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**config)


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class Covering(_Thresholds):
    """Intervals and sets. The thresholds have a first axis of groups, as `Scores` gives them."""

    def __call__(
        self, head: int, mixture: Mixture, summaries: dict[str, Tensor], groups: Tensor | None
    ) -> dict[str, Tensor]:
        table: Any = self.thresholds[head]
        own, is_unknown = ops.cast(table, mixture.dtype), None
        if groups is not None:
            groups = ops.cast(groups, "int32")  # An export also traces every input as a float.
            is_unknown = ops.reshape(groups >= len(table), [-1] + [1] * (table.ndim - 1))
            own = ops.take(own, ops.minimum(groups, len(table) - 1))
        if not mixture.is_regression:
            found = classes.sets(mixture.class_probabilities(), own)
            found = found if is_unknown is None else found | is_unknown
            return {"set": without_lone_label(found, mixture.task)}
        deviates = own[..., 0] + mixture.zeros()
        ends = ends_at(mixture, deviates, largest=table.max())
        if is_unknown is not None:
            ends = tuple(ops.where(is_unknown[..., 0], float("nan"), each) for each in ends)
        return dict(zip(("low", "high"), ends, strict=True))


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class Abstaining(_Thresholds):
    """The answers, and where to withhold them."""

    def __call__(
        self, head: int, mixture: Mixture, summaries: dict[str, Tensor], groups: Tensor | None
    ) -> dict[str, Tensor]:
        if mixture.is_regression:
            answers, doubts = summaries["mean"], summaries["stddev"]
        else:
            answers, doubts = classes.answers_and_doubts(mixture.class_probabilities())
        threshold = ops.cast(self.thresholds[head], mixture.dtype)
        return {"answer": answers, "doubt": doubts, "abstain": ~(doubts < threshold)}


def without_lone_label(sets: Tensor, task: str) -> Tensor:
    """A binary classifier with one output has the sets of a categorical one."""
    return sets[:, 0] if task == "binary" and tuple(sets.shape[1:]) == (1, 2) else sets

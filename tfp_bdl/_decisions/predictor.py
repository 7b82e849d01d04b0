"""A posterior or a fitted estimator, read in one way."""

from typing import Any, NamedTuple, Self

import numpy as np

from tfp_bdl._base import Inputs, Nest, Targets, Verbose, checks
from tfp_bdl._data import Groups, read_table, real_targets, streams
from tfp_bdl._posterior import (
    BATCH_SIZE,
    Posterior,
    draws_of,
    read_draws,
    require_posterior_likelihood,
)
from tfp_bdl.likelihoods import Prediction, Scorer, class_probabilities


class Head(NamedTuple):
    """One output's prediction, and its targets if they were asked for."""

    name: str
    prediction: Prediction
    y: np.ndarray | None

    @property
    def is_regression(self) -> bool:
        return self.prediction.task == "regression"

    def probabilities(self) -> np.ndarray:
        """`[examples, ..., classes]`."""
        return require_finite(class_probabilities(self.prediction))

    def groups(self, positions: np.ndarray | None) -> np.ndarray:
        """The position of each example's group. Without groups, all are in the first."""
        count = len(self.prediction)
        if positions is not None and len(positions) != count:
            raise ValueError(
                f"`groups` must have a label for each of the {count} examples. Received: "
                f"{len(positions)} labels"
            )
        return np.zeros(count, int) if positions is None else positions

    def targets(self) -> np.ndarray:
        """Checked: real ones in the shape of the mean, or the position of each label's class."""
        scorer = Scorer(self.prediction, self.y)
        y = scorer.checked_targets()
        if self.is_regression:
            return scorer.real_targets()
        is_one_hot = self.prediction.task == "categorical" and y.ndim == self.probabilities().ndim
        return y.argmax(axis=-1) if is_one_hot else y.astype(int)


class Predictor(NamedTuple):
    """An estimator's answers are in its own terms: its labels, and no axis for a lone target."""

    posterior: Posterior
    is_estimator: bool = False
    classes: np.ndarray | None = None

    @classmethod
    def of(cls, source: Any) -> Self:
        if isinstance(source, Posterior):
            require_posterior_likelihood(source.likelihood)
            return cls(source)
        if not isinstance(getattr(source, "posterior_", None), Posterior):
            rule = "a `tfp_bdl.Posterior`, or an estimator of `tfp_bdl.sklearn` that is fitted"
            raise TypeError(checks.message("posterior", rule, source))
        return cls(source.posterior_, True, getattr(source, "classes_", None))

    @classmethod
    def from_json(cls, posterior: Posterior, stored: dict[str, Any]) -> Self:
        labels = stored["classes"] and np.array(stored["classes"], stored["dtype"])
        return cls(posterior, stored["is_estimator"], labels)

    def as_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"is_estimator": self.is_estimator, "classes": None}
        if self.classes is None:
            return stored
        plain = self.classes.astype(str) if self.classes.dtype.kind in "MS" else self.classes
        return stored | {"classes": plain.tolist(), "dtype": self.classes.dtype.str}

    def read(
        self, x: Inputs, y: Targets = None, *, targets: bool, verbose: Verbose
    ) -> tuple[list[Head | None], Nest]:
        """Each head, or None if it has no likelihood; and the structure of the outputs."""
        if self.is_estimator and y is not None:
            y = real_targets(y) if self.classes is None else self._positions(y)
        found = read_draws(
            self.posterior,
            streams.pairs(x, y, BATCH_SIZE, draws_of(self.posterior).columns),
            batch_size=BATCH_SIZE,
            targets=targets,
            verbose=verbose,
            mixes_noise=True,
        )
        heads = [
            None if each.prediction is None else Head(each.name, each.prediction, each.y)
            for each in found.heads
        ]
        return heads, found.structure

    def label_of(self, position: int) -> Any:
        return position if self.classes is None else self.classes.tolist()[position]

    def squeezed(self, by_target: np.ndarray) -> np.ndarray:
        return by_target[:, 0] if self.is_estimator and by_target.shape[1:] == (1,) else by_target

    def _positions(self, y: Targets) -> np.ndarray:
        known = read_table({"y": self.classes}, {"y": "level"})["y"]
        return Groups([known.levels[each] for each in known.array], name="y").positions(y)


def require_finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        row = np.flatnonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1))[0]
        raise ValueError(
            "The posterior's prediction must be finite, with a finite spread. Received: one that "
            f"is not, for the example at position {row}"
        )
    return values

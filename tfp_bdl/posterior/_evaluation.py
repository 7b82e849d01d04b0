"""Scores accumulated over chunks of examples and groups of draws."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from tfp_bdl._model.heads import head_targets
from tfp_bdl.likelihoods._prediction import Prediction, draw_log_likelihoods, tail_probabilities
from tfp_bdl.metrics import _scores
from tfp_bdl.posterior._passes import Chunk, Passes
from tfp_bdl.posterior._predicting import Predict

GROUP_BYTES = 2**20  # The outputs of the draws that are scored together; at least one draw's.
_COVERAGE_LEVEL = 0.9
_TOP_K = 5


def evaluate(passes: Passes, weights: np.ndarray, predict: Predict) -> dict[str, float]:
    totals: dict[str, _Totals] = collections.defaultdict(_Totals)
    joint_totals = _Totals()
    for chunk in passes:
        mixtures: dict[str, _HeadMixture] = collections.defaultdict(_HeadMixture)
        joint = _LogMixture()
        for group, heads in _groups(passes, chunk, predict, weights):
            per_head = [mixtures[name].add(p, y, weights[group]) for name, p, y in heads]
            joint.add(np.sum(per_head, axis=0), weights[group])
        joint_totals.add("nll", -joint.log_prob)
        for name, mixture in mixtures.items():
            mixture.score(totals[name])
    if len(passes.head_names) == 1:
        return totals[passes.head_names[0]].results()
    scores = joint_totals.results()
    for name, head_totals in totals.items():
        scores |= {f"{name}_{key}": value for key, value in head_totals.results().items()}
    return scores


def total_log_likelihoods(passes: Passes, predict: Predict) -> np.ndarray:
    """log p(data | draw), for each draw."""
    totals = np.zeros(passes.num_draws)
    for chunk in passes:
        for group, heads in _groups(passes, chunk, predict, np.ones(passes.num_draws)):
            totals[group] += sum(draw_log_likelihoods(p, y).sum(axis=1) for _, p, y in heads)
    return totals


def _groups(
    passes: Passes, chunk: Chunk, predict: Predict, weights: np.ndarray
) -> Iterator[tuple[slice, list[tuple[str, Prediction, Any]]]]:
    size = max(GROUP_BYTES // max(passes.bytes_per_example * chunk.size, 1), 1)
    for start in range(0, passes.num_draws, size):
        group = slice(start, start + size)
        outputs = chunk.run(range(passes.num_draws)[group])
        predictions = predict(outputs, weights[group])
        targets = head_targets(chunk.y, passes.head_names, [p is not None for p in predictions])
        heads = zip(passes.head_names, predictions, targets, strict=True)
        yield group, [(name, p, y) for name, p, y in heads if p is not None]


class _Totals:
    """Means over everything added so far."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = collections.defaultdict(float)
        self._counts: dict[str, int] = collections.defaultdict(int)

    def add(self, name: str, values: np.ndarray) -> None:
        self.add_sum(name, values.sum(), values.size)

    def add_sum(self, name: str, total: Any, count: int) -> None:
        self._sums[name] += total
        self._counts[name] += count

    def results(self) -> dict[str, float]:
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        finish: dict[str, Any] = {"ece": lambda gaps: np.abs(gaps).sum(), "rmse": np.sqrt}
        return {name: float(finish.get(name, float)(mean)) for name, mean in means.items()}


class _LogMixture:
    def __init__(self) -> None:
        self.log_prob = np.array(-np.inf)

    def add(self, log_likelihoods: np.ndarray, weights: np.ndarray) -> None:
        group = special.logsumexp(log_likelihoods, axis=0, b=weights[:, np.newaxis])
        self.log_prob = np.logaddexp(self.log_prob, group)


class _HeadMixture:
    """What the scores need of one head's mixture on one chunk; each part is linear in the draws."""

    def __init__(self) -> None:
        self._density = _LogMixture()
        self._parts: dict[str, Any] = {}

    def add(self, prediction: Prediction, y: Any, weights: np.ndarray) -> np.ndarray:
        self._task, self._mask, self._y = prediction.task, prediction.mask, y
        log_likelihoods = draw_log_likelihoods(prediction, y)
        self._density.add(log_likelihoods, weights)
        # A user's distribution may lack a mean or a CDF; then the scores that need it are left out.
        with contextlib.suppress(NotImplementedError):
            self._parts["mean"] = weights.sum() * prediction.mean() + self._parts.get("mean", 0)
        if prediction.task == "regression":
            with contextlib.suppress(NotImplementedError):
                tails = weights.sum() * np.stack(tail_probabilities(prediction, y))
                self._parts["tails"] = tails + self._parts.get("tails", 0)
        return log_likelihoods

    def score(self, totals: _Totals) -> None:
        totals.add("nll", -self._density.log_prob)
        if self._task == "regression":
            self._score_regression(totals)
        else:
            self._score_classifier(totals)

    def _score_classifier(self, totals: _Totals) -> None:
        is_binary = self._task == "binary"
        rows = _scores.classify(self._parts["mean"], self._y, self._mask, is_binary=is_binary)
        totals.add("accuracy", rows.hits())
        if rows.probabilities.shape[1] > _TOP_K:
            totals.add(f"top_{_TOP_K}_accuracy", rows.hits(_TOP_K))
        totals.add_sum("ece", rows.calibration_gaps(), len(rows.labels))
        totals.add("brier", rows.squared_errors())

    def _score_regression(self, totals: _Totals) -> None:
        if "mean" in self._parts:
            errors = self._parts["mean"] - _scores.shaped_like(self._parts["mean"], self._y)
            totals.add("rmse", np.square(errors[_scores.unmasked(self._mask, errors.shape)]))
        if "tails" in self._parts:
            at_most, below = self._parts["tails"]
            is_covered = _scores.is_covered(at_most, below, _COVERAGE_LEVEL)
            totals.add("coverage_90", is_covered[_scores.unmasked(self._mask, is_covered.shape)])

"""Intervals and sets whose coverage holds whether or not the posterior is right."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Inputs, Targets, TensorLike, Verbose, checks
from tfp_bdl._data import Groups
from tfp_bdl._decisions import classes, served
from tfp_bdl._decisions.calibrated import Calibrated
from tfp_bdl._decisions.margins import HeldOut
from tfp_bdl._decisions.predictor import Head, require_finite
from tfp_bdl._decisions.scores import Scores, fewest_examples, rank
from tfp_bdl._model import PerHead, per_head
from tfp_bdl._posterior import Posterior, serve
from tfp_bdl.likelihoods import deviates_of_targets, interval_at


def conformalize(
    posterior: Any,
    x: Inputs,
    y: Targets = None,
    *,
    by_class: bool = False,
    groups: TensorLike = None,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> "Conformal":
    """Split conformal prediction: intervals and sets that cover what they claim.

    The guarantee needs only that new examples are exchangeable with the held-out ones; the
    likelihood and the posterior may be wrong. It holds for each output alone, on average over all
    the examples, or over those of each class or group. A level needs at least
    `level / (1 - level)` held-out examples of each: 9 for 0.9.

    The intervals are those of Chernozhukov, Wuthrich & Zhu 2021, [Distributional conformal
    prediction](https://arxiv.org/abs/1909.07889). The sets are those of Romano, Sesia & Candes
    2020, [Classification with Valid and Adaptive Coverage](https://arxiv.org/abs/2006.02544),
    without their random choice. By class, they are those of Sadinle, Lei & Wasserman 2019.

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(size=(1000, 1))
    >>> y = rng.normal(x, 0.3)
    >>> identity = keras.layers.Dense(1, kernel_initializer="ones")
    >>> model = keras.Sequential([keras.Input((1,)), identity])
    >>> too_sure = bdl.likelihoods.Normal(0.1)
    >>> posterior = bdl.Posterior.from_model(model, num_draws=1, likelihood=too_sure)
    >>> [round(end.item(), 1) for end in posterior.predict([[0.0]]).interval(0.9)]
    [-0.2, 0.2]
    >>> [round(end.item(), 1) for end in bdl.conformalize(posterior, x, y).interval([[0.0]], 0.9)]
    [-0.5, 0.5]

    Args:
        posterior: A posterior with a likelihood, or a fitted estimator.
        x: Inputs that no training or tuning has used, or a dataset of them with their targets.
        y: Their targets; None with a dataset.
        by_class: Whether a classifier's sets must cover each class at the level, however rare.
        groups: A label for each example, such as its region, if each group must be covered at the
            level. `interval`, `sets` and `update` then take the groups of their examples too. With
            groups, `x` cannot be a dataset.
        seed: It has no effect, because the calibration makes no random choice.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

    Returns:
        A `Conformal`, with `interval` for regression and `sets` for classifiers.

    Raises:
        ValueError: If the outputs are padded sequences, whose steps are not exchangeable; or, with
            `by_class`, if `y` lacks a class.
    """
    return Conformal(posterior, x, y, by_class=by_class, groups=groups, seed=seed, verbose=verbose)


class Conformal(Calibrated):
    """A posterior that held-out data have calibrated. `tfp_bdl.conformalize` makes one.

    It can be pickled whenever its posterior can.

    Args:
        posterior: A posterior with a likelihood, or a fitted estimator.
        x: The held-out inputs, or a dataset of them with their targets.
        y: Their targets; None with a dataset.
        by_class: Whether each class is covered at the level.
        groups: A label for each example, if each group is covered at the level.
        seed: It has no effect.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.
    """

    _kind = "Conformal"

    def __init__(
        self,
        posterior: Any,
        x: Inputs,
        y: Targets = None,
        *,
        by_class: bool = False,
        groups: TensorLike = None,
        seed: int | None = None,
        verbose: Verbose = "auto",
    ) -> None:
        self._by_class = bool(by_class)
        self._groups = None if groups is None else Groups.of(groups)
        positions = self._positions(x, groups)
        heads = self._hold_out(posterior, x, y, verbose)
        self._tasks = [each and each.prediction.task for each in heads]
        self._names = [each.name if each else "" for each in heads]
        if by_class and not self._heads_of(is_regression=False):
            raise ValueError("`by_class` is for classifiers. A regression takes only `groups`.")
        self._scores: list[Any] = [each and self._scores_of(each, positions) for each in heads]
        for index in self._heads_of(is_regression=False):
            self._require_every_class(index)
        has_margin = [each and each.is_regression and groups is None for each in heads]
        self._held_out = [
            h and HeldOut.of(h) if m else None for h, m in zip(heads, has_margin, strict=True)
        ]

    def __repr__(self) -> str:
        ends = max(each.ends for each in self._scores if each)
        settings = {
            "held_out_examples": ends[0],
            "by_class": self._by_class,
            "groups": self._groups and len(self._groups.labels),
            "updated_on": ends[-1] - ends[0],
        }
        shown = ", ".join(f"{name}={value}" for name, value in settings.items() if value)
        return f"Conformal({self.posterior!r}, {shown})"

    def interval(self, x: Inputs, level: float = 0.9, *, groups: TensorLike = None) -> PerHead:
        """The posterior's own central interval, at whatever level covers `level` of the targets.

        Args:
            x: The inputs, or a dataset of batches.
            level: The least probability that a target lies inside, over examples and held-out sets.
            groups: Each example's group, if `conformalize` had them.

        Returns:
            `(low, high)`, in the shape of the mean, or of an estimator's `predict`. For several
                heads, a pair for each regression head and None for the others, in the structure of
                the outputs.

        Raises:
            ValueError: If a group is new, or had too few held-out examples for this level.
            TypeError: If no head is a regression.
        """
        return self._answer(x, level, groups, is_regression=True)

    def sets(self, x: Inputs, level: float = 0.9, *, groups: TensorLike = None) -> PerHead:
        """The classes that cannot be ruled out. There are more where the model is unsure.

        No set is empty, so the coverage is the accuracy where that is above `level`. With
        `by_class`, a set may hold a rare class and leave out a likelier one.

        Args:
            x: The inputs, or a dataset of batches.
            level: The least probability that a set holds the label, over examples and held-out
                sets.
            groups: Each example's group, if `conformalize` had them.

        Returns:
            A boolean `[examples, classes]`, or `[examples, labels, classes]` for several labels.
                An estimator's classes are in the order of `classes_`. For several heads, one for
                each classifier and None for the others.

        Raises:
            ValueError: If a group is new, or a group or class had too few held-out examples for
                this level.
            TypeError: If no head is a classifier.
        """
        return self._answer(x, level, groups, is_regression=False)

    def update(
        self, x: Inputs, y: Targets = None, *, groups: TensorLike = None, delay: int = 0
    ) -> Self:
        """Adapts to new outcomes, in their order, so that the coverage follows data that drifts.

        Each miss raises its threshold, and each hit lowers it a little. If you update on every
        batch that you answer, with its true `delay`, the long-run coverage is at least the level,
        whatever the data do.

        The method is from Angelopoulos, Candes & Tibshirani 2023, [Conformal PID Control for Time
        Series Prediction](https://arxiv.org/abs/2307.16895).

        Args:
            x: The inputs whose targets have become known, oldest first, or a dataset of them with
                their targets.
            y: Their targets; None with a dataset.
            groups: Each example's group, if `conformalize` had them.
            delay: For outcomes that arrive late, how many updates were made after these examples
                were answered. It tells which thresholds those answers had.

        Returns:
            A new `Conformal`, for any level. This one is unchanged, and so is the posterior.
        """
        updates = max(len(each.delays) for each in self._scores if each)
        delay = min(checks.integer("delay", delay, minimum=0), updates)
        positions, updated = self._positions(x, groups), copy.copy(self)
        pairs = zip(self._scores, self._read(x, y, targets=True), strict=True)
        scores = [
            head and old.followed_by(self._scores_of(head, positions), delay) for old, head in pairs
        ]
        updated._scores, updated._held_out = scores, [None] * len(scores)  # noqa: SLF001
        return updated

    def as_model(self, *, level: float = 0.9) -> keras.Model:
        """The posterior and its calibration as one Keras model, to save or export.

        Args:
            level: As for `interval` and `sets`.

        Returns:
            The model of `Posterior.as_model`, whose `low` and `high` are the calibrated interval. A
                classifier gains the boolean output `set`. With `groups`, the model takes the pair
                `[inputs, groups]`.

        Raises:
            ValueError: If any group or class had too few held-out examples for this level.
        """
        heads = enumerate(self._tasks)
        tables = [self._thresholds(index, level, None) if task else None for index, task in heads]
        return serve(self.posterior, None, served.Covering(tables, self._groups))

    def margin(self, level: float = 0.9) -> PerHead:
        """A correction for a server that already runs `posterior.as_model(level=level)`.

        The ends `low - margin * stddev` and `high + margin * stddev` have the same guarantee as
        `interval`, but do not keep the posterior's shape.

        Args:
            level: As for `interval`.

        Returns:
            An array in the shape of one example's mean; per head, as for `interval`.

        Raises:
            ValueError: With `groups`, or after `update`. Use `as_model` for those.
        """
        level = checks.fraction("level", level, zero=False, one=False)
        for index in self._asked(is_regression=True):
            if self._held_out[index] is None:
                raise ValueError("With `groups` or `update` there is no `margin`. Use `as_model`.")
            self._require_enough(index, level, None)
        pairs = zip(self._held_out, per_head(self.posterior.likelihood, self._names), strict=True)
        return self._pack([each and each.margin(likelihood, level) for each, likelihood in pairs])

    def _answer(self, x: Inputs, level: float, groups: Any, *, is_regression: bool) -> PerHead:
        positions, asked = self._positions(x, groups), self._asked(is_regression=is_regression)
        tables = {index: self._thresholds(index, level, positions) for index in asked}
        heads: list[Any] = self._read(x)
        results: list[Any] = [None] * len(heads)
        for index, table in tables.items():
            prediction = heads[index].prediction
            own = table[heads[index].groups(positions)]
            if is_regression:
                ends = interval_at(prediction, own[..., 0])
                results[index] = tuple(map(self._predictor.squeezed, ends))
            else:
                probabilities = heads[index].probabilities()
                with ops.in_numpy():
                    found = classes.sets(probabilities, own)
                results[index] = served.without_lone_label(found, prediction.task)
        return self._pack(results)

    def _scores_of(self, head: Head, positions: np.ndarray | None) -> Scores:
        labels: Any = 0
        count, groups = 1, head.groups(positions)
        if head.is_regression:
            values = require_finite(deviates_of_targets(head.prediction, head.y))
        else:
            probabilities, y = head.probabilities(), head.targets()
            values = classes.scores_of_labels(probabilities, y, for_each_class=self._by_class)
            if self._by_class:
                labels, count = y, probabilities.shape[-1]
        shape = len(self._groups.labels) if self._groups else 1, *values.shape[1:], count
        return Scores.of(values, groups, labels, shape)

    def _thresholds(self, index: int, level: float, positions: np.ndarray | None) -> np.ndarray:
        level = checks.fraction("level", level, zero=False, one=False)
        self._require_enough(index, level, positions)
        return self._scores[index].thresholds(level)

    def _positions(self, x: Inputs, groups: Any) -> np.ndarray | None:
        if (groups is None) != (self._groups is None):
            rule = "given if, and only if, `conformalize` had them"
            raise ValueError(f"`groups` must be {rule}. Received: {type(groups).__name__}")
        return self._groups.positions_beside(x, groups) if self._groups else None

    def _heads_of(self, *, is_regression: bool) -> list[int]:
        tasks = enumerate(self._tasks)
        return [index for index, task in tasks if task and (task == "regression") == is_regression]

    def _asked(self, *, is_regression: bool) -> list[int]:
        if not (asked := self._heads_of(is_regression=is_regression)):
            task, other = ("regression", "sets") if is_regression else ("classifier", "interval")
            raise TypeError(f"This posterior has no {task} head. Use `{other}`.")
        return asked

    def _require_every_class(self, index: int) -> None:
        if len(absent := np.argwhere(self._scores[index].counts().sum(axis=0) == 0)):
            raise ValueError(
                "With `by_class`, the held-out `y` must have every class. Received: no example"
                + self._of_cell(index, None, absent[0])
            )

    def _require_enough(self, index: int, level: float, positions: np.ndarray | None) -> None:
        """Only the groups at `positions` count, if those are given."""
        counts = self._scores[index].counts()
        groups = np.arange(len(counts)) if positions is None else np.unique(positions)
        if len(short := np.argwhere((rank(counts, level) > counts)[groups])):
            group, place = groups[short[0][0]], short[0][1:]
            others = f", and too few in {len(short) - 1} more such cases" if len(short) > 1 else ""
            raise ValueError(
                f"A `level` of {level} needs {fewest_examples(level)} held-out examples or more. "
                f"Received: {counts[group, *place]}{self._of_cell(index, group, place)} in "
                f"`conformalize`{others}"
            )

    def _of_cell(self, index: int, group: int | None, place: Sequence[int]) -> str:
        *output, label = map(int, place)
        shape, text = self._scores[index].shape, ""
        if shape[-1] > 1:
            text += f" of the class {self._predictor.label_of(label)!r}"
            text += f" at the output {output}" if np.prod(shape[1:-1]) > 1 else ""
            text += f" of the head {self._names[index]!r}" if len(self._names) > 1 else ""
        if self._groups and group is not None:
            text += f" in the group {self._groups.labels[group]!r}"
        return text

    def _stored(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        heads = []
        arrays: list[np.ndarray] = []
        records = zip(self._names, self._tasks, self._scores, self._held_out, strict=True)
        for name, task, scores, held_out in records:
            shape = scores and scores.shape
            heads.append({"name": name, "task": task, "cells": shape, "margin": bool(held_out)})
            arrays += scores.as_arrays() if scores else []
            arrays += held_out or []
        return {"by_class": self._by_class, "groups": self._groups, "heads": heads}, arrays

    def _restore(
        self, posterior: Posterior, header: dict[str, Any], arrays: list[np.ndarray]
    ) -> None:
        super()._restore(posterior, header, arrays)
        self._by_class = header["by_class"]
        self._groups = Groups(*header["groups"]) if header["groups"] else None
        self._names = [head["name"] for head in header["heads"]]
        self._tasks = [head["task"] for head in header["heads"]]
        self._scores, self._held_out, each = [], [], iter(arrays)
        for head in header["heads"]:
            self._scores.append(head["task"] and Scores.from_arrays(each, head["cells"]))
            self._held_out.append(
                HeldOut(next(each), next(each), next(each)) if head["margin"] else None
            )

"""Intervals and sets whose coverage holds whether or not the posterior is right."""

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfp_bdl._base import Inputs, Nest, Targets, Verbose, checks
from tfp_bdl._data import arrays, streams
from tfp_bdl._model import PerHead
from tfp_bdl._posterior import (
    BATCH_SIZE,
    ModelDraws,
    Posterior,
    draws_of,
    read_draws,
    require_posterior_likelihood,
)
from tfp_bdl.likelihoods import Prediction, Scorer


def conformalize(
    posterior: Posterior,
    x: Inputs,
    y: Targets = None,
    *,
    seed: int | None = None,
    verbose: Verbose = "auto",
) -> "Conformal":
    """Split conformal prediction: intervals and sets that cover what they claim.

    The guarantee needs only that new examples are exchangeable with the held-out ones; the
    likelihood and the posterior may be wrong. It holds on average over examples, and for each
    output alone. A level needs at least `level / (1 - level)` held-out examples: 9 for 0.9.

    The intervals are those of Romano, Patterson & Candes 2019, [Conformalized Quantile
    Regression](https://arxiv.org/abs/1905.03222), in units of the predictive standard deviation.
    The sets are those of Romano, Sesia & Candes 2020, [Classification with Valid and Adaptive
    Coverage](https://arxiv.org/abs/2006.02544).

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
        posterior: A posterior with a likelihood.
        x: Inputs that no training or tuning has used, or a dataset of them with their targets.
        y: Their targets; None with a dataset.
        seed: Sets the random choice of each set's last class. An input always gets the same set.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

    Returns:
        A `Conformal`, with `interval` for regression and `sets` for classifiers.

    Raises:
        ValueError: If the outputs are padded sequences, whose steps are not exchangeable.
    """
    return Conformal(posterior, x, y, seed=seed, verbose=verbose)


class Conformal:
    """A posterior that held-out data have calibrated. `tfp_bdl.conformalize` makes one.

    It can be pickled whenever its posterior can.

    Args:
        posterior: A posterior with a likelihood.
        x: The held-out inputs, or a dataset of them with their targets.
        y: Their targets; None with a dataset.
        seed: Sets the random choice of each set's last class.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.
    """

    def __init__(
        self,
        posterior: Posterior,
        x: Inputs,
        y: Targets = None,
        *,
        seed: int | None = None,
        verbose: Verbose = "auto",
    ) -> None:
        self._columns = draws_of(posterior).columns
        require_posterior_likelihood(posterior.likelihood)
        self._posterior, self._seed, self._verbose = posterior, checks.seed(seed), verbose
        self._thresholds: dict[tuple[int, float], np.ndarray] = {}
        found, uniforms = self._read(x, y, targets=True)
        self._heads: list[Any] = [
            h.prediction and _held_out(h.prediction, h.y, uniforms) for h in found.heads
        ]

    def __repr__(self) -> str:
        examples = max(len(head.y) for head in self._heads if head)
        return f"Conformal({self._posterior!r}, held_out_examples={examples}, seed={self._seed})"

    def interval(self, x: Inputs, level: float = 0.9) -> PerHead:
        """The posterior's interval, with each end moved by a multiple of the example's `stddev`.

        Args:
            x: The inputs, or a dataset of batches.
            level: The least probability that a target lies inside, over examples and held-out sets.

        Returns:
            `(low, high)`, in the shape of the mean. For several heads, a pair for each regression
                head and None for the others, in the structure of the outputs.

        Raises:
            ValueError: If there were too few held-out examples for this level.
            TypeError: If no head is a regression.
        """
        return self._answer(x, level, True, lambda p, _, by: _widened(p, level, by))

    def sets(self, x: Inputs, level: float = 0.9) -> PerHead:
        """Adaptive prediction sets: the likeliest classes, and more where the model is unsure.

        No set is empty, so the coverage is the accuracy where that is above `level`.

        Args:
            x: The inputs, or a dataset of batches.
            level: The least probability that a set holds the label, over examples and held-out
                sets.

        Returns:
            A boolean `[examples, classes]`, or `[examples, labels, classes]` for several labels.
                For several heads, one for each classifier and None for the others.

        Raises:
            ValueError: If there were too few held-out examples for this level.
            TypeError: If no head is a classifier.
        """

        def chosen(prediction: Prediction, uniforms: np.ndarray, most: np.ndarray) -> np.ndarray:
            found = _class_scores(prediction, uniforms) <= most[..., np.newaxis]
            return found[:, 0] if prediction.task == "binary" and most.shape == (1,) else found

        return self._answer(x, level, False, chosen)

    def margin(self, level: float = 0.9) -> PerHead:
        """How far `interval` moves each end, for use beside `posterior.as_model(level=level)`.

        The ends are then `low - margin * stddev` and `high + margin * stddev`.

        Args:
            level: As for `interval`.

        Returns:
            An array in the shape of one example's mean; per head, as for `interval`.
        """
        return self._structure.pack(self._thresholds_at(level, is_regression=True))

    def _answer(
        self, x: Inputs, level: float, is_regression: bool, answer: Callable[..., Any]
    ) -> PerHead:
        thresholds = self._thresholds_at(level, is_regression=is_regression)
        found, uniforms = self._read(x, None, targets=False)
        results = []
        for head, held, threshold in zip(found.heads, self._heads, thresholds, strict=True):
            if held and head.prediction and head.prediction.outputs.shape[2:] != held.shape:
                raise ValueError(
                    f"Each output is calibrated alone, so `x` must give outputs of the held-out "
                    f"shape, {held.shape}. Received: {head.prediction.outputs.shape[2:]}"
                )
            is_asked = threshold is not None
            results.append(answer(head.prediction, uniforms, threshold) if is_asked else None)
        return found.pack(results)

    def _thresholds_at(self, level: float, *, is_regression: bool) -> list[np.ndarray | None]:
        level = checks.fraction("level", level, zero=False, one=False)
        asked = [i for i, h in enumerate(self._heads) if h and (h.scores is None) == is_regression]
        if not asked:
            task, other = ("regression", "sets") if is_regression else ("classifier", "interval")
            raise TypeError(f"This posterior has no {task} head. Use `{other}`.")
        for index in asked:
            if (index, level) not in self._thresholds:
                held: Any = self._heads[index]
                own = _excess(held.prediction, held.y, level) if is_regression else held.scores
                self._thresholds[index, level] = _threshold(_finite(own), level)
        heads = range(len(self._heads))
        return [np.array(self._thresholds[i, level]) if i in asked else None for i in heads]

    def _read(self, x: Inputs, y: Targets, *, targets: bool) -> tuple[ModelDraws, np.ndarray]:
        uniforms, joined = [], []

        def batches() -> Iterator[tuple[Nest, Nest]]:
            for batch in streams.pairs(x, y, BATCH_SIZE, self._columns):
                if streams.is_joined(streams.Rows(*batch)):
                    joined.append(arrays.digest(batch[0]))
                else:
                    uniforms.append(_hashed_uniforms(batch[0], self._seed))
                yield batch

        found = read_draws(
            self._posterior,
            batches(),
            batch_size=BATCH_SIZE,
            targets=targets,
            verbose=self._verbose,
            mixes_noise=True,
        )
        self._structure = found._replace(heads=[])
        count = max(head.values.shape[1] for head in found.heads)
        if joined or sum(map(len, uniforms)) != count:  # An example has no row of its own to hash.
            digest = arrays.digest([np.array(joined), *uniforms])
            return found, np.random.default_rng([self._seed, int(digest, 16)]).random(count)
        return found, np.concatenate(uniforms)


class _HeldOut(NamedTuple):
    """A head's held-out examples. A classifier's scores do not depend on the level."""

    shape: tuple[int, ...]  # Of one example's outputs.
    y: np.ndarray
    scores: np.ndarray | None = None  # For a classifier.
    prediction: Prediction | None = None  # For a regression.


def _held_out(prediction: Prediction, y: Targets, uniforms: np.ndarray) -> _HeldOut:
    if prediction.mask is not None and not np.all(prediction.mask):
        raise ValueError(
            "Each output is calibrated alone, on all the held-out examples, so none may be padding."
        )
    shape, y = prediction.outputs.shape[2:], Scorer(prediction, y).checked_targets()
    if prediction.task == "regression":
        return _HeldOut(shape, y, prediction=prediction)
    of_classes = _class_scores(prediction, uniforms)
    labels = y.argmax(axis=-1) if y.ndim == of_classes.ndim else y.astype(int)
    scores = np.take_along_axis(of_classes, labels[..., np.newaxis], -1)[..., 0]
    return _HeldOut(shape, labels, scores)


def _finite(own: np.ndarray) -> np.ndarray:
    if not np.isfinite(own).all():
        raise ValueError(
            "The posterior's mean and standard deviation must be finite on the held-out data."
        )
    return own


def _threshold(scores: np.ndarray, level: float) -> np.ndarray:
    """The conformal quantile: a new score is at most this with probability `level` or more."""
    rank = math.ceil((len(scores) + 1) * level - 1e-9)
    if rank > len(scores):
        raise ValueError(
            f"A `level` of {level} needs {math.ceil(level / (1 - level) - 1e-9)} held-out examples "
            f"or more. Received: {len(scores)} in `conformalize`"
        )
    return np.partition(scores, max(rank - 1, 0), axis=0)[max(rank - 1, 0)]


def _excess(prediction: Prediction, y: np.ndarray, level: float) -> np.ndarray:
    """By how many standard deviations each target lies outside its interval; negative inside."""
    low, high = prediction.interval(level)
    return np.maximum(low - y, y - high) / prediction.stddev()


def _widened(prediction: Prediction, level: float, by: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The targets whose `_excess` is at most `by`; where there are none, the interval's middle."""
    (low, high), stddev = prediction.interval(level), prediction.stddev()
    # A count can tie with the threshold, and must not be left out by rounding.
    margin, middle = (by + 1e-12 * (1 + np.abs(by))) * stddev, (low + high) / 2
    return np.minimum(low - margin, middle), np.maximum(high + margin, middle)


def _class_scores(prediction: Prediction, uniforms: np.ndarray) -> np.ndarray:
    """For each class, the probability of the likelier ones, and a uniform share of its own.

    The likeliest class scores 0, so that no set is empty.
    """
    probabilities = prediction.mean()
    uniforms = uniforms[: len(probabilities)]  # Of joined graphs, another head may have more rows.
    if prediction.task == "binary":
        probabilities = np.stack([1 - probabilities, probabilities], axis=-1)
    order = np.argsort(-probabilities, axis=-1, kind="stable")
    ranked = np.take_along_axis(probabilities, order, axis=-1)
    scores = np.cumsum(ranked, axis=-1) - uniforms.reshape(-1, *[1] * (ranked.ndim - 1)) * ranked
    scores[..., 0] = 0
    return np.take_along_axis(scores, np.argsort(order, axis=-1), axis=-1)


def _hashed_uniforms(x: Nest, seed: int) -> np.ndarray:
    """A uniform number for each example, from its inputs: the same in any batch or process."""

    def as_bytes(value: np.ndarray) -> bytes:
        if value.dtype.kind in "OSU":
            return b"\0".join(v if isinstance(v, bytes) else v.encode() for v in value.flat)
        return (value.astype(np.float32) + 0).tobytes()  # -0.0 is 0.0.

    columns = [each.reshape(len(each), -1) for each in arrays.leaves(x)]
    rows = (b"".join(map(as_bytes, row)) for row in zip(*columns, strict=True))
    digests = (hashlib.blake2b(row, digest_size=6, key=str(seed).encode()) for row in rows)
    return np.array([int.from_bytes(each.digest()) / 2**48 for each in digests])

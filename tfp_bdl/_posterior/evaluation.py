"""Scoring a posterior on data, a chunk of examples and a few draws at a time."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import optimize, special

from tfp_bdl._base import Inputs, Targets, checks
from tfp_bdl._data import arrays
from tfp_bdl._model import head_targets, head_weights
from tfp_bdl._posterior.predicting import CHUNK_BYTES, Chunk, Passes, require_posterior_likelihood
from tfp_bdl._store import Draws
from tfp_bdl.likelihoods import (
    Likelihoods,
    Prediction,
    Scorer,
    interval_covers,
    is_of_reals,
    takes_draws,
)
from tfp_bdl.metrics import (
    NOTHING_TO_SCORE,
    classify,
    per_unit_weight,
    target_weights,
    weighted_sum,
)

GROUP_BYTES = 2**20  # The outputs of the draws that are scored together; at least one draw's.
# The CRPS is not a sum over the draws, so it needs all their outputs for an example at once.
_MOST_BYTES_FOR_CRPS = 2**19
_COVERAGE_LEVEL = 0.9
_TOP_K = 5
_MOST_TRIALS, _MOST_OUTPUTS_TRIED = 200, 2**24  # Limits on the search for the best constant.


def evaluate(passes: Passes, weights: np.ndarray) -> dict[str, float]:
    """The scores of the mixture in which the draws have these shares."""
    totals: dict[str, _Totals] = collections.defaultdict(_Totals)
    joint_totals, weights = _Totals(), weights / len(passes.noises)
    of_all_draws = len(passes.draws) * len(passes.noises) * passes.bytes_per_example
    has_crps = of_all_draws <= _MOST_BYTES_FOR_CRPS and any(map(is_of_reals, passes.likelihoods))
    passes.kept_per_example = 2 * of_all_draws if has_crps else 0  # Joining them makes a copy.
    for chunk in passes:
        mixtures: dict[str, _HeadMixture] = collections.defaultdict(lambda: _HeadMixture(has_crps))
        joint = _LogMixture()
        for group, heads in _groups(passes, chunk, weights):
            per_head = [mixtures[name].add(head, weights[group]) for name, head in heads.items()]
            sample_weight = [head.sample_weight for head in heads.values()]
            joint.add(
                np.sum(per_head, axis=0), weights[group], arrays.example_weights(sample_weight)
            )
        joint.score(joint_totals)
        for name, mixture in mixtures.items():
            mixture.score(totals[name])
    if not (scores := joint_totals.results()):
        raise ValueError(NOTHING_TO_SCORE)
    if len(passes.head_names) == 1:
        return totals[passes.head_names[0]].results()
    for name, head_totals in totals.items():
        scores |= {f"{name}_{key}": value for key, value in head_totals.results().items()}
    return scores


def example_losses(head: Scorer) -> np.ndarray:
    """Each example's negative log density under the mixture, times the example's weight."""
    counts = arrays.example_weights(head.sample_weight)
    each = per_unit_weight(head.log_likelihoods(), counts)
    losses = -special.logsumexp(each, axis=0, b=head.prediction.weights[:, np.newaxis])
    return losses if counts is None else counts * losses


def constant_losses(head: Scorer) -> np.ndarray | None:
    """`example_losses` of the best prediction that ignores the inputs; None if there is none.

    The constant is fitted to these same examples, so they pay a nat for each number in it (Akaike's
    correction). It is the same at every pixel or step.
    """
    if head.prediction.task == "regression":
        losses = _losses_of_best_outputs(head)
    elif takes_draws(head.prediction.likelihood):
        losses = _losses_of_frequencies(head)
    else:
        return None
    counts = arrays.example_weights(head.sample_weight)
    counts = np.ones_like(losses) if counts is None else counts
    outputs = head.prediction.outputs
    numbers = outputs.shape[-1] if outputs.ndim > 2 else 1
    losses = losses + counts * numbers / np.count_nonzero(counts)
    return losses if np.isfinite(losses).all() else None


def cycle_weights(
    draws: Draws, likelihood: Likelihoods, x: Inputs, y: Targets, **options: Any
) -> np.ndarray:
    """The draws' shares, if each cycle is weighted by the harmonic mean of its likelihoods."""
    pairs = zip(draws, recorded(draws, "cycle"), strict=True)
    cycles = [f"{draw.chain.id}/{cycle}" for draw, cycle in pairs]
    if x is None:
        raise ValueError(checks.message("x", "the training data to weight by cycle", x))
    require_posterior_likelihood(likelihood)
    passes = Passes(draws, likelihood, x, y, **options)
    totals = np.zeros(len(draws))  # log p(data | draw)
    for chunk in passes:
        for group, heads in _groups(passes, chunk, np.ones(len(draws))):
            totals[group] += np.sum([head.log_likelihoods() for head in heads.values()], (0, 2))
    _, cycle_of, counts = np.unique(cycles, return_inverse=True, return_counts=True)
    by_cycle = np.split(totals[np.argsort(cycle_of)], np.cumsum(counts)[:-1])
    # The cycle's weight K / sum(1 / likelihood), shared among its K draws.
    log_shares = [-special.logsumexp(-each) for each in by_cycle]
    return special.softmax(np.take(log_shares, cycle_of))


def recorded(draws: Draws, name: str) -> list[Any]:
    """The field of each draw's record by which `Posterior.reweight` is asked to weight."""
    values = [getattr(draw.record, name) for draw in draws]
    if None in values:
        raise ValueError(f"`by` must be something that every draw records. Received: by={name!r}")
    return values


def _groups(
    passes: Passes, chunk: Chunk, weights: np.ndarray
) -> Iterator[tuple[slice, dict[str, Scorer]]]:
    """Runs a few draws at a time, and yields their positions and each scored head by name."""
    size = chunk.draws_within(GROUP_BYTES)
    names = passes.head_names
    for noise, start in itertools.product(passes.noises, range(0, len(passes.draws), size)):
        group = slice(start, start + size)
        outputs = chunk.run(range(len(passes.draws))[group], noise)
        predictions: list[Any] = passes.predictions(outputs, weights[group])
        if len({each.outputs.shape[1] for each in predictions if each}) > 1:
            raise ValueError(
                "Heads are scored together, so they must have equally many rows. Score one at a "
                "time: give the others None in `with_likelihood`."
            )
        targets = head_targets(chunk.y, names, [each is not None for each in predictions])
        counts = head_weights(chunk.sample_weight, names)
        heads = zip(names, predictions, targets, counts, strict=True)
        yield group, {name: Scorer(p, y, w) for name, p, y, w in heads if p is not None}


def _losses_of_frequencies(head: Scorer) -> np.ndarray:
    """Predicts each class, or each of several labels, with its frequency."""
    labels = head.checked_targets()
    if head.prediction.task == "binary":
        shares = np.stack([1 - labels, labels], axis=-1)
        pooled = tuple(range(max(labels.ndim - 1, 1)))
    else:
        shares, pooled = labels[..., np.newaxis] == np.unique(labels), tuple(range(labels.ndim))
    weights = target_weights(head.prediction.mask, head.sample_weight, shares.shape[:-1])
    shares = shares * weights[..., np.newaxis].astype(np.float64)
    totals = shares.sum(axis=pooled)
    frequencies = totals / np.maximum(totals.sum(axis=-1, keepdims=True), np.finfo(float).tiny)
    return -special.xlogy(shares, frequencies).reshape(len(shares), -1).sum(axis=1)


def _losses_of_best_outputs(head: Scorer) -> np.ndarray:
    """Searches the outputs themselves, so it suits any likelihood and any units.

    A search that ends early leaves a worse constant, which can only hide a poor posterior.
    """
    likelihood, last = head.prediction.likelihood, head.prediction.outputs[-1:].astype(np.float64)

    def losses_of(outputs: np.ndarray) -> np.ndarray:
        everywhere = np.broadcast_to(outputs, last.shape)
        constant = Prediction(everywhere, likelihood, mask=head.prediction.mask)
        return -Scorer(constant, head.y, head.sample_weight).log_likelihoods()[0]

    def total(outputs: np.ndarray) -> float:
        try:
            found = losses_of(outputs).sum()
        except ValueError:  # A likelihood may refuse outputs that its model would never give.
            return np.inf
        return found if np.isfinite(found) else np.inf

    first = np.atleast_1d(last.mean(axis=tuple(range(max(last.ndim - 1, 2)))))
    options = {"maxfev": min(_MOST_TRIALS, _MOST_OUTPUTS_TRIED // last.size + 1), "xtol": 1e-2}
    with np.errstate(all="ignore"):
        return losses_of(optimize.minimize(total, first, method="Powell", options=options).x)


class _Totals:
    """Weighted means over everything added so far."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = collections.defaultdict(float)
        self._counts: dict[str, float] = collections.defaultdict(float)
        self._chunks: collections.Counter[str] = collections.Counter()

    def add(self, name: str, values: np.ndarray, weights: np.ndarray) -> None:
        self.add_sum(name, weighted_sum(values, weights), weights.sum())

    def add_sum(self, name: str, total: Any, count: float) -> None:
        self._sums[name] += total
        self._counts[name] += count
        self._chunks[name] += 1

    def results(self) -> dict[str, float]:
        """The scores that every chunk has had."""
        whole = [name for name, count in self._chunks.items() if count == self._chunks["nll"]]
        means = {
            name: self._sums[name] / self._counts[name] for name in whole if self._counts[name]
        }
        finish: dict[str, Any] = {"ece": lambda gaps: np.abs(gaps).sum(), "rmse": np.sqrt}
        return {name: float(finish.get(name, float)(mean)) for name, mean in means.items()}


class _LogMixture:
    """Each example's log density under the mixture of the draws added so far."""

    def __init__(self) -> None:
        self._log_prob = np.array(-np.inf)

    def add(self, log_likelihoods: np.ndarray, weights: np.ndarray, counts: Any) -> None:
        """`counts` is how many times each example counts, or None for once."""
        self._counts = counts
        each = per_unit_weight(log_likelihoods, self._counts)
        group = special.logsumexp(each, axis=0, b=weights[:, np.newaxis])
        self._log_prob = np.logaddexp(self._log_prob, group)

    def score(self, totals: _Totals) -> None:
        counts = np.ones_like(self._log_prob) if self._counts is None else self._counts
        totals.add("nll", -self._log_prob, counts)


class _HeadMixture:
    """Sums over the draws of what one head's scores need, on one chunk.

    A score that needs the mean or the CDF is left out if a user's distribution lacks that, or if
    the targets are not draws of the distribution, as censored targets are not.
    """

    def __init__(self, has_crps: bool) -> None:
        self._density = _LogMixture()
        self._has_crps = has_crps
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []  # Each group's outputs and shares.
        self._parts: dict[str, Any] = {}
        self._head: Scorer
        self._is_comparable: bool | None = None

    def add(self, head: Scorer, weights: np.ndarray) -> np.ndarray:
        self._head, prediction, share = head, head.prediction, weights.sum()
        log_likelihoods = head.log_likelihoods()
        self._density.add(log_likelihoods, weights, arrays.example_weights(head.sample_weight))
        is_real = prediction.task == "regression"
        if self._is_comparable is None:
            self._is_comparable = not is_real or head.targets_are_draws()
        if self._is_comparable:
            with contextlib.suppress(NotImplementedError):
                self._parts["mean"] = share * prediction.mean() + self._parts.get("mean", 0)
        if self._is_comparable and is_real:
            with contextlib.suppress(NotImplementedError):
                tails = share * np.stack(head.tail_probabilities())
                self._parts["tails"] = tails + self._parts.get("tails", 0)
        if self._has_crps:
            self._keep(prediction, weights)
        return log_likelihoods

    def score(self, totals: _Totals) -> None:
        self._density.score(totals)
        if self._head.prediction.task == "regression":
            self._score_errors(totals)
            self._score_crps(totals)
            self._score_coverage(totals)
            return
        # A user's `log_prob` may accept targets that are not labels, such as probabilities.
        is_plain = takes_draws(self._head.prediction.likelihood)
        with contextlib.nullcontext() if is_plain else contextlib.suppress(ValueError):
            self._score_labels(totals)

    def _keep(self, prediction: Prediction, weights: np.ndarray) -> None:
        self._kept.append((prediction.outputs, weights))
        # A joined batch is never split, so it can exceed a chunk.
        fits = sum(outputs.nbytes for outputs, _ in self._kept) <= CHUNK_BYTES
        if not (fits and self._is_comparable and is_of_reals(prediction.likelihood)):
            self._has_crps, self._kept = False, []

    def _score_labels(self, totals: _Totals) -> None:
        prediction, y, sample_weight = self._head.prediction, self._head.y, self._head.sample_weight
        is_binary = prediction.task == "binary"
        mean = self._parts["mean"]
        rows = classify(mean, y, prediction.mask, sample_weight, is_binary=is_binary)
        totals.add("accuracy", rows.hits(), rows.weights)
        if rows.probabilities.shape[1] > _TOP_K:
            totals.add(f"top_{_TOP_K}_accuracy", rows.hits(_TOP_K), rows.weights)
        totals.add_sum("ece", rows.calibration_gaps(), rows.weights.sum())
        totals.add("brier", rows.squared_errors(), rows.weights)

    def _score_errors(self, totals: _Totals) -> None:
        if "mean" in self._parts:
            errors = self._parts["mean"] - self._head.real_targets()
            totals.add("rmse", np.square(errors), self._weights_of(errors))

    def _score_crps(self, totals: _Totals) -> None:
        if self._has_crps:
            head, (outputs, weights) = (
                self._head,
                map(np.concatenate, zip(*self._kept, strict=True)),
            )
            likelihood, mask = head.prediction.likelihood, head.prediction.mask
            whole = Prediction(outputs, likelihood, weights=weights, mask=mask)
            scores = Scorer(whole, head.y, head.sample_weight).crps()
            totals.add("crps", scores, self._weights_of(scores))

    def _score_coverage(self, totals: _Totals) -> None:
        if "tails" in self._parts:
            at_most, below = self._parts["tails"]
            is_covered = interval_covers(at_most, below, _COVERAGE_LEVEL)
            totals.add("coverage_90", is_covered, self._weights_of(is_covered))

    def _weights_of(self, values: np.ndarray) -> np.ndarray:
        return target_weights(self._head.prediction.mask, self._head.sample_weight, values.shape)

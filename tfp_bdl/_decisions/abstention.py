"""Answering only where the error rate is within a risk."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Inputs, Targets, TensorLike, Verbose, checks
from tfp_bdl._decisions import classes, served
from tfp_bdl._decisions.calibrated import Calibrated
from tfp_bdl._decisions.predictor import Head, require_finite
from tfp_bdl._decisions.risk_control import Candidates
from tfp_bdl._model import PerHead
from tfp_bdl._posterior import Posterior, serve


def calibrate_abstention(
    posterior: Any,
    x: Inputs,
    y: Targets = None,
    *,
    tolerance: TensorLike | Mapping[str, TensorLike] = None,
    verbose: Verbose = "auto",
) -> "Abstention":
    """Finds when to abstain, so that the answers that are given are seldom wrong.

    A classifier answers with its likeliest class, and its doubt is the probability of the others. A
    regression answers with its mean, and its doubt is its standard deviation. The guarantee needs
    only that new and held-out examples are independent draws from one distribution; the likelihood
    and the posterior may be wrong. It holds for each output alone.

    The method is from Angelopoulos et al. 2021, [Learn then Test: Calibrating Predictive Algorithms
    to Achieve Risk Control](https://arxiv.org/abs/2110.01052).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> rng = np.random.default_rng(0)
    >>> logits = rng.normal(0, 3, size=(2000, 1))
    >>> y = logits + rng.logistic(size=logits.shape) > 0
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    >>> likelihood = bdl.likelihoods.Bernoulli()
    >>> posterior = bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihood)
    >>> abstention = bdl.calibrate_abstention(posterior, logits, y)
    >>> answer, abstain = abstention.decide([[-5.0], [0.5], [5.0]], risk=0.05)
    >>> answer.ravel().tolist(), abstain.ravel().tolist()
    ([0, 1, 1], [False, True, False])

    Args:
        posterior: A posterior with a likelihood, or a fitted estimator.
        x: Inputs that no training or tuning has used, or a dataset of them with their targets.
        y: Their targets; None with a dataset.
        tolerance: For a regression, how far from its target an answer may be and still count as
            right. It is a number, or one for each output, or a dict of those by the heads' names.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

    Returns:
        An `Abstention`, whose `decide` takes the risk.

    Raises:
        ValueError: If a regression has no `tolerance`, or the outputs are padded sequences.
    """
    return Abstention(posterior, x, y, tolerance=tolerance, verbose=verbose)


class Decision(NamedTuple):
    """Two arrays of one shape, with a row for each example.

    Attributes:
        answer: The likeliest class, or the mean. An estimator's classes are its labels.
        abstain: True where the guarantee does not cover the answer, so that it must be withheld.
    """

    answer: np.ndarray
    abstain: np.ndarray


class Threshold(NamedTuple):
    """Where to abstain. Each is a number, or an array if there are several outputs.

    Attributes:
        doubt: An example is answered if its doubt is below this.
        share_answered: The share of the held-out examples that are answered.
        error_rate: The share of those whose answer is wrong.
    """

    doubt: Any
    share_answered: Any
    error_rate: Any


class Abstention(Calibrated):
    """A posterior that knows when to abstain. `tfp_bdl.calibrate_abstention` makes one.

    It can be pickled whenever its posterior can.

    Args:
        posterior: A posterior with a likelihood, or a fitted estimator.
        x: The held-out inputs, or a dataset of them with their targets.
        y: Their targets; None with a dataset.
        tolerance: For a regression, the largest error that counts as right.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.
    """

    _kind = "Abstention"

    def __init__(
        self,
        posterior: Any,
        x: Inputs,
        y: Targets = None,
        *,
        tolerance: TensorLike | Mapping[str, TensorLike] = None,
        verbose: Verbose = "auto",
    ) -> None:
        heads = self._hold_out(posterior, x, y, verbose)
        if tolerance is not None and not any(each and each.is_regression for each in heads):
            rule = "None for a classifier, whose answer is right or wrong"
            raise ValueError(checks.message("tolerance", rule, tolerance))
        self._examples = max(len(each.prediction) for each in heads if each)
        self._candidates = [each and _candidates(each, tolerance) for each in heads]

    def __repr__(self) -> str:
        return f"Abstention({self.posterior!r}, held_out_examples={self._examples})"

    def decide(self, x: Inputs, risk: float, confidence: float = 0.9) -> PerHead:
        """The answers, and where to abstain from them.

        Args:
            x: The inputs, or a dataset of batches.
            risk: The largest error rate to allow among the examples that are answered.
            confidence: The least probability, over held-out sets, that the risk is not exceeded.

        Returns:
            The named pair `(answer, abstain)`, of arrays with a row for each example. For several
                heads, a pair for each, in the structure of the outputs.

        Raises:
            ValueError: If the held-out data show no threshold to be safe. The message gives the
                least risk that they do support.
        """
        chosen, decisions = self._chosen(risk, confidence), []
        for head, own in zip(self._read(x), chosen, strict=True):
            decisions.append(head and own and self._decision(head, own.thresholds))
        return self._pack(decisions)

    def threshold(self, risk: float, confidence: float = 0.9) -> PerHead:
        """The threshold that `decide` uses, and what it does on the held-out examples.

        Args:
            risk: As for `decide`.
            confidence: As for `decide`.

        Returns:
            The named triple `(doubt, share_answered, error_rate)`; per head, as for `decide`. An
                example is answered if its doubt is below `doubt`.
        """
        pairs = zip(self._candidates, self._chosen(risk, confidence), strict=True)
        return self._pack([every and own and _threshold(every, own) for every, own in pairs])

    def as_model(self, *, risk: float, confidence: float = 0.9) -> keras.Model:
        """The posterior and its threshold as one Keras model, to save or export.

        Args:
            risk: As for `decide`.
            confidence: As for `decide`.

        Returns:
            The model of `Posterior.as_model`, with the outputs `answer`, `doubt` and `abstain`, and
                without an interval. A class is given by its position.
        """
        thresholds = [each and each.thresholds for each in self._chosen(risk, confidence)]
        return serve(self.posterior, None, served.Abstaining(thresholds))

    def _chosen(self, risk: float, confidence: float) -> list[Candidates | None]:
        risk = checks.fraction("risk", risk, zero=False, one=False)
        confidence = checks.fraction("confidence", confidence, zero=False, one=False)
        chosen = [each and each.chosen(risk, confidence) for each in self._candidates]
        if not any(each and each.answered.any() for each in chosen):
            least = min(each.least_risk(confidence) for each in self._candidates if each)
            raise ValueError(
                f"With a `confidence` of {confidence}, the {self._examples} held-out examples "
                f"support no `risk` below {np.ceil(1e4 * least) / 1e4}. Allow more risk, hold out "
                f"more examples, or improve the model. Received: risk={risk}"
            )
        return chosen

    def _decision(self, head: Head, threshold: np.ndarray) -> Decision:
        answers, doubts = _answers_and_doubts(head)
        labels = self._predictor.classes
        pair = answers if labels is None else labels[answers], ~(doubts < threshold)
        return Decision(*map(self._predictor.squeezed, pair))

    def _stored(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        arrays = [array for each in self._candidates for array in each or ()]
        return {"examples": self._examples}, arrays

    def _restore(
        self, posterior: Posterior, header: dict[str, Any], arrays: list[np.ndarray]
    ) -> None:
        super()._restore(posterior, header, arrays)
        self._examples, each = header["examples"], iter(arrays)
        self._candidates = [
            None if shape is None else Candidates(next(each), next(each), next(each))
            for shape in self._shapes
        ]


def _answers_and_doubts(head: Head) -> tuple[np.ndarray, np.ndarray]:
    if head.is_regression:
        return head.prediction.mean(), head.prediction.stddev()
    probabilities = head.probabilities()
    with ops.in_numpy():
        return classes.answers_and_doubts(probabilities)


def _candidates(head: Head, tolerance: Any) -> Candidates:
    y, (answers, doubts) = head.targets(), _answers_and_doubts(head)
    if not head.is_regression:
        return Candidates.of(require_finite(doubts), answers != y)
    own = tolerance.get(head.name) if isinstance(tolerance, Mapping) else tolerance
    largest = np.asarray(np.nan if own is None else own, np.float64)
    if not (np.all(largest > 0) and checks.broadcasts_to(largest.shape, y.shape[1:])):
        rule = (
            f"the largest error of the output {head.name!r} that counts as right, in the target's "
            f"units: a positive number, or an array of shape {y.shape[1:]}"
        )
        raise ValueError(checks.message("tolerance", rule, tolerance))
    return Candidates.of(require_finite(doubts), np.abs(answers - y) > largest)


def _threshold(every: Candidates, chosen: Candidates) -> Threshold:
    share = chosen.answered / every.answered[-1]
    found = chosen.thresholds, share, chosen.errors / np.maximum(chosen.answered, 1)
    return Threshold(*(each.item() if each.size == 1 else each for each in found))

"""The threshold of doubt below which the error rate is within a risk, with some confidence.

This is Learn then Test (Angelopoulos et al. 2021). Each candidate is a hypothesis that the risk is
exceeded, with an exact binomial test. Wiens's fallback procedure (2003) bounds the chance of any
false rejection, whether or not the errors rise with the doubt. It needs hypotheses that do not
depend on the tested examples, so the candidates are the doubts of other examples.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from tfp_bdl._decisions.classes import LEEWAY

_ONE_IN = 10
_MOST_CANDIDATES = 100
_STARTS = 6
_ABOVE_ANY_DOUBT = 1e38


class Candidates(NamedTuple):
    """`[candidates, ...]`: rising thresholds, the tested examples below each, and their errors."""

    thresholds: np.ndarray
    answered: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, doubts: np.ndarray, is_wrong: np.ndarray) -> Self:
        """The arguments are `[examples, ...]`."""
        step = max(_ONE_IN, math.ceil(len(doubts) / _MOST_CANDIDATES))
        proposes = np.arange(len(doubts)) % step == step - 1
        # Above its own example's doubt, a threshold answers all the examples that tie with it.
        proposed = np.sort(doubts[proposes], axis=0) * (1 + LEEWAY) + 1 / _ABOVE_ANY_DOUBT**0.5
        thresholds = np.concatenate([proposed, np.full_like(doubts[:1], _ABOVE_ANY_DOUBT)])
        doubts, is_wrong = doubts[~proposes], is_wrong[~proposes]
        answered = [np.sum(doubts < each, axis=0) for each in thresholds]
        errors = [np.sum(is_wrong & (doubts < each), axis=0) for each in thresholds]
        return cls(thresholds, np.array(answered), np.array(errors))

    def chosen(self, risk: float, confidence: float) -> Self:
        """The highest that passes, without the first axis; zeros for an output where none does."""
        p_values = special.bdtr(self.errors, self.answered, risk)
        found = [np.zeros_like(each[0]) for each in self]
        allowed = np.zeros(p_values.shape[1:])
        for index, share in enumerate(self._shares(confidence)):
            allowed = allowed + share
            passes = p_values[index] < allowed
            found = [np.where(passes, a[index], b) for a, b in zip(self, found, strict=True)]
            allowed = allowed * passes  # A test that passes hands its share on to the next.
        return type(self)(*found)

    def least_risk(self, confidence: float) -> float:
        """Above this risk, some candidate passes."""
        errors, right = self.errors.T, (self.answered - self.errors).T
        bounds = special.betainccinv(errors + 1, np.maximum(right, 1), self._shares(confidence))
        return float(np.where(right > 0, bounds, 1).min())

    def _shares(self, confidence: float) -> np.ndarray:
        """The chance of failure goes to those that answer all the examples, half, and so on.

        Neighbours have nearly the same test, so a share for every candidate would waste power.
        """
        count = len(self.thresholds)
        starts = (count - 1) // 2 ** np.arange(_STARTS)
        return np.bincount(starts, minlength=count) * (1 - confidence) / _STARTS

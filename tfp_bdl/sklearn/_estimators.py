"""A regressor and a classifier that take a raw table, and answer in the targets' own terms.

Pickles name this module.
"""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from tfp_bdl import likelihoods, metrics
from tfp_bdl._base import TensorLike, checks
from tfp_bdl._data import labels_of, real_targets
from tfp_bdl._units import CLASSIFIERS
from tfp_bdl.likelihoods import Prediction, untempered
from tfp_bdl.sklearn import _targets
from tfp_bdl.sklearn._base import Estimator


class BayesianRegressor(RegressorMixin, Estimator):
    """A Bayesian neural network for a raw table, with one real target or several.

    The table may have numbers of any scale, text, categories, booleans, dates and missing values.
    After `fit`, `posterior_` is a `Posterior` that takes such tables, and predicts in the targets'
    units.

    Args:
        model: A function of `(num_features, num_outputs)` that makes a Keras model with that many
            linear outputs. Its features are standardised numbers and one-hot levels. None makes a
            network for tables, whose size suits the data.
        likelihood: How the targets are distributed, in their own units: `LogNormal` for positive
            ones, `NegativeBinomial` for counts or `Censored` for durations, say. The default is
            `NormalMixture`, zero-inflated if many targets are 0, or `Normal` with your own `model`.
        prior: The prior on the weights. `"auto"` infers each kernel's scale, and keeps any
            regularizer. This and the next five options go to `tfp_bdl.sample`.
        chains: The number of chains. None leaves it to `sample`, which runs 4 on one CPU.
        epochs: The length of each chain. None suits it to the model and the data's size.
        max_seconds: A budget of wall time for `fit`, which then sets the length.
        batch_size: Examples per step.
        temperature: 1 samples the Bayesian posterior, and a lower value samples a colder one.
        random_state: Sets the initial weights, the batches and the noise.
        verbose: 1 says what was chosen, and shows the progress.
    """

    def fit(self, X: Any, y: TensorLike, sample_weight: TensorLike = None) -> Self:
        """Samples the posterior.

        Args:
            X: The table: a data frame of pandas or polars, a dict of columns, or an array.
            y: A number for each row, or `[rows, targets]`. For `Censored`, its two columns are the
                value and whether it was observed.
            sample_weight: How many times each row counts.

        Returns:
            This estimator.
        """
        table = self._read(X, y, sample_weight)
        if isinstance(untempered(self.likelihood), CLASSIFIERS):
            rule = "one of real targets; `BayesianClassifier` takes classes, also ordered ones"
            raise TypeError(checks.message("likelihood", rule, self.likelihood))
        if len(table.rows) < 2:
            raise ValueError("`fit` needs two rows or more. Received: 1 sample")
        targets = real_targets(y, table.rows)
        likelihood = self.likelihood or (
            likelihoods.Normal() if self.model else _targets.default_likelihood(targets)
        )
        self._sample(table, targets, likelihood, labels_of(y))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean.

        Args:
            X: A table with the columns that `fit` had.
            return_std: Whether to add the standard deviation of a new target, noise included.

        Returns:
            An array `[rows]`, or `[rows, targets]` for several; with `return_std`, the pair
                `(mean, stddev)`.
        """
        if not return_std:
            return _squeezed(self._summarise(X, Prediction.mean))
        return tuple(map(_squeezed, self._summarise(X, lambda each: (each.mean(), each.stddev()))))

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval of the predictive distribution.

        Args:
            X: A table with the columns that `fit` had.
            level: The probability that the interval contains a new target.

        Returns:
            `(low, high)`, each in the shape of `predict`.
        """
        low, high = self._summarise(X, lambda each: each.interval(level))
        return _squeezed(low), _squeezed(high)

    def score(self, X: Any, y: TensorLike, sample_weight: TensorLike = None) -> float:
        """R² of the predictive mean. Censored targets have none, and get the mean log-likelihood.

        Args:
            X: A table with the columns that `fit` had.
            y: Its targets, as `fit` takes them.
            sample_weight: How many times each row counts.

        Returns:
            The score. Higher is better.
        """
        check_is_fitted(self)
        targets = real_targets(y)
        if isinstance(self.posterior_.likelihood, likelihoods.Censored):
            return -metrics.nll(self.predict_distribution(X), targets, sample_weight=sample_weight)
        return super().score(X, targets, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class BayesianClassifier(ClassifierMixin, Estimator):
    """A Bayesian neural network for a raw table, with one of several classes in each row.

    The table may have numbers of any scale, text, categories, booleans, dates and missing values.
    After `fit`, `posterior_` is a `Posterior` that takes such tables, with outputs in the order of
    `classes_`.

    Args:
        model: A function of `(num_features, num_outputs)` that makes a Keras model with that many
            linear outputs. Its features are standardised numbers and one-hot levels. None makes a
            network for tables, whose size suits the data.
        likelihood: `likelihoods.Categorical()`, which is the default, or `Ordinal()` for classes
            with an order. Their labels must then be numbers, or have an ordered categorical dtype.
        prior: The prior on the weights. `"auto"` infers each kernel's scale, and keeps any
            regularizer. This and the next five options go to `tfp_bdl.sample`.
        chains: The number of chains. None leaves it to `sample`, which runs 4 on one CPU.
        epochs: The length of each chain. None suits it to the model and the data's size.
        max_seconds: A budget of wall time for `fit`, which then sets the length.
        batch_size: Examples per step.
        temperature: 1 samples the Bayesian posterior, and a lower value samples a colder one.
            `"auto"` is 1, but short pilot chains choose it for a large `model` of your own.
        random_state: Sets the initial weights, the batches and the noise.
        verbose: 1 says what was chosen, and shows the progress.
    """

    def fit(self, X: Any, y: TensorLike, sample_weight: TensorLike = None) -> Self:
        """Samples the posterior.

        Args:
            X: The table: a data frame of pandas or polars, a dict of columns, or an array.
            y: A label for each row, which may be text.
            sample_weight: How many times each row counts.

        Returns:
            This estimator.
        """
        table = self._read(X, y, sample_weight)
        likelihood = self.likelihood or likelihoods.Categorical()
        if not isinstance(likelihood, likelihoods.Categorical | likelihoods.Ordinal):
            raise TypeError(checks.message("likelihood", "`Categorical` or `Ordinal`", likelihood))
        classes, positions = _targets.as_classes(y, table.rows)
        if isinstance(likelihood, likelihoods.Ordinal):
            likelihood = _targets.in_order_of(y, classes, likelihood)
        self._sample(table, positions, likelihood, [])
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The predictive probabilities.

        Args:
            X: A table with the columns that `fit` had.

        Returns:
            An array `[rows, classes]`, in the order of `classes_`.
        """
        return self._summarise(X, Prediction.mean)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label.

        Args:
            X: A table with the columns that `fit` had.

        Returns:
            An array `[rows]` of labels from `classes_`.
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


def _squeezed(by_target: np.ndarray) -> np.ndarray:
    return by_target[:, 0] if by_target.shape[1] == 1 else by_target

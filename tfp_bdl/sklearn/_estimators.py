"""A regressor and a classifier that take raw features, and answer in the targets' own terms."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from tfp_bdl import likelihoods
from tfp_bdl._base import checks
from tfp_bdl._base.types import TensorLike
from tfp_bdl.posterior import Prediction
from tfp_bdl.sklearn._base import Estimator

_SCALES = ("scale", "min_scale")


class BayesianRegressor(RegressorMixin, Estimator):
    """A Bayesian neural network for one real target, whose noise may vary with the features.

    It standardises the features, but for columns of 0 and 1, and the target. Once fitted,
    `posterior_` is the `Posterior` in those standard units.

    Args:
        model: A function of `(num_features, num_outputs)` that makes a Keras model with that many
            linear outputs. None makes one with two hidden layers of 32.
        likelihood: `likelihoods.Normal`, which is the default, `StudentT` or `Laplace`. A fixed
            `scale` is in the target's units.
        prior: As for `tfp_bdl.sample`, like the next four.
        chains: How many to run.
        epochs: The length of each chain.
        batch_size: Examples per step.
        temperature: 1 samples the Bayesian posterior, and less a colder one.
        random_state: Sets the initial weights, the batches and the noise.
        verbose: 1 says what was chosen, and shows the progress.
    """

    def fit(self, X: TensorLike, y: TensorLike) -> Self:
        """Samples the posterior.

        Args:
            X: Numeric features, `[examples, features]`: an array or a data frame.
            y: A number for each example.

        Returns:
            This estimator.
        """
        self._forget()
        x, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        likelihood = self.likelihood or likelihoods.Normal()
        if not isinstance(
            likelihood, likelihoods.Normal | likelihoods.StudentT | likelihoods.Laplace
        ):
            rule = "`Normal`, `StudentT` or `Laplace`, which suit a standardised target"
            raise TypeError(checks.message("likelihood", rule, likelihood))
        scaler = StandardScaler().fit(y[:, np.newaxis])
        self._centre, self._unit = scaler.mean_.item(), scaler.scale_.item()
        config = likelihood.get_config()
        scales = {k: np.divide(config[k], self._unit) for k in _SCALES if np.any(config.get(k))}
        if scales:
            likelihood = type(likelihood).from_config(config | scales)
        outputs = 2 if likelihood.scale is None else 1
        self._sample(x, (y - self._centre) / self._unit, likelihood, outputs)
        return self

    def predict(self, X: TensorLike, return_std: bool = False) -> Any:
        """The predictive mean.

        Args:
            X: The features, with the columns that `fit` had.
            return_std: Whether to add the standard deviation of a new target, noise included.

        Returns:
            An array `[examples]`, or two.
        """
        if not return_std:
            return self._in_units(self._predict(X, Prediction.mean)) + self._centre
        mean, stddev = self._predict(X, lambda each: (each.mean(), each.stddev()))
        return self._in_units(mean) + self._centre, self._in_units(stddev)

    def predict_interval(self, X: TensorLike, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval of the predictive distribution.

        Args:
            X: The features, with the columns that `fit` had.
            level: The probability that it holds a new target.

        Returns:
            `(low, high)`, each `[examples]`.
        """
        low, high = map(self._in_units, self._predict(X, lambda each: each.interval(level)))
        return self._centre + low, self._centre + high

    def _in_units(self, standard: np.ndarray) -> np.ndarray:
        return self._unit * standard[:, 0]


class BayesianClassifier(ClassifierMixin, Estimator):
    """A Bayesian neural network for one of several classes, whose labels may be strings.

    It standardises the features, but for columns of 0 and 1. Once fitted, `posterior_` is the
    `Posterior` on those, and its outputs are in the order of `classes_`.

    Args:
        model: A function of `(num_features, num_outputs)` that makes a Keras model with that many
            linear outputs. None makes one with two hidden layers of 32.
        likelihood: `likelihoods.Categorical()`, which is the default, or a subclass.
        prior: As for `tfp_bdl.sample`, like the next four.
        chains: How many to run.
        epochs: The length of each chain.
        batch_size: Examples per step.
        temperature: 1 samples the Bayesian posterior, and less a colder one.
        random_state: Sets the initial weights, the batches and the noise.
        verbose: 1 says what was chosen, and shows the progress.
    """

    def fit(self, X: TensorLike, y: TensorLike) -> Self:
        """Samples the posterior.

        Args:
            X: Numeric features, `[examples, features]`: an array or a data frame.
            y: A label for each example.

        Returns:
            This estimator.
        """
        self._forget()
        x, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        likelihood = self.likelihood or likelihoods.Categorical()
        if not isinstance(likelihood, likelihoods.Categorical):
            raise TypeError(checks.message("likelihood", "a `Categorical`", likelihood))
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"`y` must have two classes or more. Received: one class, {y[0]!r}")
        self._sample(x, labels, likelihood, len(self.classes_))
        return self

    def predict_proba(self, X: TensorLike) -> np.ndarray:
        """The predictive probabilities.

        Args:
            X: The features, with the columns that `fit` had.

        Returns:
            An array `[examples, classes]`, in the order of `classes_`.
        """
        return self._predict(X, Prediction.mean)

    def predict(self, X: TensorLike) -> np.ndarray:
        """The likeliest label.

        Args:
            X: The features, with the columns that `fit` had.

        Returns:
            An array `[examples]` of labels from `classes_`.
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

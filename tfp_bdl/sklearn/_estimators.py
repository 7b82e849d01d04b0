"""A regressor and a classifier that take raw features, and answer in the targets' own terms."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias, cast

import keras
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from tfp_bdl import likelihoods, priors
from tfp_bdl._base import TensorLike, Verbose, checks, silenced
from tfp_bdl._data import arrays, is_binary
from tfp_bdl._inference import sample
from tfp_bdl._posterior import Posterior, held_in_memory
from tfp_bdl.likelihoods import Likelihood, Prediction

_BATCH_SIZE = 1024
_MOST_OUTPUTS = 2**21  # Of all the draws, held at one time.
_SCALES = ("scale", "min_scale")
_OF_REAL_TARGETS = (likelihoods.Normal, likelihoods.StudentT, likelihoods.Laplace)

MakeModel: TypeAlias = Callable[[int, int], keras.Model]


class Estimator(BaseEstimator):
    """What the two estimators share: their options, the scaling of features, and pickling."""

    posterior_: Posterior

    def __init__(
        self,
        model: MakeModel | None = None,
        *,
        likelihood: Likelihood | None = None,
        prior: priors.PriorSpec | Literal["auto"] = "auto",
        chains: int = 4,
        epochs: int | None = None,
        batch_size: int | None = None,
        temperature: float | Literal["auto"] = "auto",
        random_state: int | np.random.RandomState | None = None,
        verbose: Verbose = 0,
    ) -> None:
        self.model = model
        self.likelihood = likelihood
        self.prior = prior
        self.chains = chains
        self.epochs = epochs
        self.batch_size = batch_size
        self.temperature = temperature
        self.random_state = random_state
        self.verbose = verbose

    def __getstate__(self) -> dict[str, Any]:
        """The posterior is pickled as the files of its store, which later versions open too."""
        state = dict(super().__getstate__())
        if "posterior_" in state:
            state["_probed"] = self._probe()
            with tempfile.TemporaryDirectory() as folder, silenced():  # Loading gives `model=`.
                self.posterior_.save(folder)
                paths = (path for path in Path(folder).rglob("*") if path.is_file())
                state["posterior_"] = {
                    path.relative_to(folder).as_posix(): path.read_bytes() for path in paths
                }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k != "_probed"})
        if "posterior_" in state:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in state["posterior_"].items():
                    Path(folder, name).parent.mkdir(exist_ok=True)
                    Path(folder, name).write_bytes(content)
                stored = Posterior.load(
                    folder, model=self._make_model(), likelihood=self._likelihood
                )
                self.posterior_ = held_in_memory(stored)
            if not np.allclose(self._probe(), state["_probed"], rtol=1e-2, atol=1e-3):
                raise ValueError(
                    "`model` now makes another function than in `fit`. It must make the same each "
                    "time, and keep any random constant in a weight that is not trainable."
                )

    def _drop_posterior(self) -> None:
        """Drops the old posterior, so that a failed `fit` cannot pair it with the new scaling."""
        self.__dict__.pop("posterior_", None)

    def _probe(self) -> np.ndarray:
        """The outputs of each chain's last draw on a few inputs."""
        lasts = list({chain: i for i, chain in enumerate(self.posterior_.chains)}.values())
        x = np.random.default_rng(0).normal(size=(4, self.n_features_in_))
        return self.posterior_[lasts].predict_draws(x.astype(keras.config.floatx()), verbose=0)

    def _sample(self, x: np.ndarray, y: np.ndarray, likelihood: Likelihood, outputs: int) -> None:
        is_function = callable(self.model) and not isinstance(self.model, keras.Layer)
        if self.model is not None and not is_function:
            rule = "None, or a function of `(num_features, num_outputs)` that makes a Keras model"
            raise TypeError(checks.message("model", rule, self.model))
        self._scaler = StandardScaler().fit(x)
        self._scaler.mean_[is_binary(x)], self._scaler.scale_[is_binary(x)] = 0, 1
        self._num_outputs = outputs
        self.posterior_ = sample(
            self._make_model,
            self._scale(x),
            y,
            likelihood=likelihood,
            prior=self.prior,
            chains=self.chains,
            epochs=self.epochs,
            batch_size=self.batch_size,
            temperature=self.temperature,
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            verbose=self.verbose,
        )
        # `sample` may have given the likelihood a `min_scale`.
        self._likelihood = cast(Likelihood, self.posterior_.likelihood)

    def _make_model(self) -> keras.Model:
        model = (self.model or _default_network)(self.n_features_in_, self._num_outputs)
        if isinstance(model, keras.Model):
            width = model(np.zeros((1, self.n_features_in_), keras.config.floatx())).shape[1:]
            if width != (self._num_outputs,):
                raise ValueError(
                    f"`model` must make a network with `num_outputs={self._num_outputs}` outputs. "
                    f"Received: one with outputs of shape {width}"
                )
        return model

    def _predict(self, X: TensorLike, summarise: Callable[[Prediction], Any]) -> Any:
        """Applies `summarise` to the prediction of each batch, and concatenates the results."""
        check_is_fitted(self, "posterior_")
        x = validate_data(self, X, reset=False, dtype=np.float64)
        most_rows = _MOST_OUTPUTS // (len(self.posterior_) * self._num_outputs)
        size, parts = int(np.clip(most_rows, 1, _BATCH_SIZE)), []
        for start in range(0, len(x), size):
            rows = self._scale(x[start : start + size])
            # In batches of one size, a row is rounded the same whatever other rows come with it.
            padded = np.pad(rows, [(0, size - len(rows)), (0, 0)])
            outputs = self.posterior_.predict_draws(padded, batch_size=size, verbose=0)
            outputs = outputs[:, : len(rows)].astype(np.float64)
            parts.append(summarise(Prediction(outputs, self._likelihood)))
        return keras.tree.map_structure(arrays.join, *parts)

    def _scale(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._scaler.transform(x), keras.config.floatx())


class BayesianRegressor(RegressorMixin, Estimator):
    """A Bayesian neural network for one real target, whose noise may vary with the features.

    The estimator standardises the target and the features, except for columns of 0 and 1. After
    `fit`, `posterior_` is the `Posterior` in those standard units.

    Args:
        model: A function of `(num_features, num_outputs)` that makes a Keras model with that many
            linear outputs. None makes one with two hidden layers of 32 units.
        likelihood: `likelihoods.Normal`, which is the default, `StudentT` or `Laplace`. A fixed
            `scale` is in the target's units.
        prior: The prior on the weights. `"auto"` infers each kernel's scale, and keeps any
            regularizer. This and the next four options go to `tfp_bdl.sample`.
        chains: The number of chains.
        epochs: The length of each chain. None suits it to the model and the data's size.
        batch_size: Examples per step.
        temperature: 1 samples the Bayesian posterior, and a lower value samples a colder one.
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
        self._drop_posterior()
        x, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        likelihood = self.likelihood or likelihoods.Normal()
        if not isinstance(likelihood, _OF_REAL_TARGETS):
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
            An array `[examples]`; with `return_std`, the pair `(mean, stddev)`.
        """
        if not return_std:
            return self._in_units(self._predict(X, Prediction.mean)) + self._centre
        mean, stddev = self._predict(X, lambda each: (each.mean(), each.stddev()))
        return self._in_units(mean) + self._centre, self._in_units(stddev)

    def predict_interval(self, X: TensorLike, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval of the predictive distribution.

        Args:
            X: The features, with the columns that `fit` had.
            level: The probability that the interval contains a new target.

        Returns:
            `(low, high)`, each `[examples]`.
        """
        low, high = map(self._in_units, self._predict(X, lambda each: each.interval(level)))
        return self._centre + low, self._centre + high

    def _in_units(self, standard: np.ndarray) -> np.ndarray:
        return self._unit * standard[:, 0]


class BayesianClassifier(ClassifierMixin, Estimator):
    """A Bayesian neural network for one of several classes, whose labels may be strings.

    The estimator standardises the features, except for columns of 0 and 1. After `fit`,
    `posterior_` is the `Posterior` on those features, with outputs in the order of `classes_`.

    Args:
        model: A function of `(num_features, num_outputs)` that makes a Keras model with that many
            linear outputs. None makes one with two hidden layers of 32 units.
        likelihood: `likelihoods.Categorical()`, which is the default, or a subclass.
        prior: The prior on the weights. `"auto"` infers each kernel's scale, and keeps any
            regularizer. This and the next four options go to `tfp_bdl.sample`.
        chains: The number of chains.
        epochs: The length of each chain. None suits it to the model and the data's size.
        batch_size: Examples per step.
        temperature: 1 samples the Bayesian posterior, and a lower value samples a colder one.
            `"auto"` lets short pilot chains choose, if the model has many weights for its data.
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
        self._drop_posterior()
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


def _default_network(num_features: int, num_outputs: int) -> keras.Model:
    hidden = [keras.layers.Dense(32, "gelu") for _ in range(2)]
    return keras.Sequential(
        [keras.Input((num_features,)), *hidden, keras.layers.Dense(num_outputs)]
    )

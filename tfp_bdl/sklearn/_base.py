"""What the regressor and the classifier share: their options, sampling, predicting and pickling."""

import math
import time
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, cast

import keras
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from tfp_bdl import priors
from tfp_bdl._base import TensorLike, Verbose, checks
from tfp_bdl._chain import count_weights, thin_evenly
from tfp_bdl._data import ENCODED, arrays, has_names
from tfp_bdl._inference import sample
from tfp_bdl._posterior import Posterior, chain_labels, draws_of
from tfp_bdl._tables import OneHotModel, TableNetwork
from tfp_bdl._units import Units, standard_targets, wrap_in_units
from tfp_bdl.likelihoods import Likelihood, Prediction, head_layout, num_outputs
from tfp_bdl.sklearn import _pickling
from tfp_bdl.sklearn._training import Encoded, Table, checked_if_array

_BATCH_SIZE = 64
_MOST_OUTPUTS = 2**23  # Of all the draws, held at one time.
# A served row reads every weight of every draw, so the default network keeps no more than this.
_MOST_WEIGHTS, _FEWEST_DRAWS, _MOST_DRAWS = 4_000_000, 40, 160

MakeModel: TypeAlias = Callable[[int, int], keras.Model]


class Estimator(BaseEstimator):
    """A subclass's `fit` checks the targets, between `_read` and `_sample`."""

    posterior_: Posterior

    def __init__(
        self,
        model: MakeModel | None = None,
        *,
        likelihood: Likelihood | None = None,
        prior: priors.PriorSpec | Literal["auto"] = "auto",
        chains: int | None = None,
        epochs: int | None = None,
        max_seconds: float | None = None,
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
        self.max_seconds = max_seconds
        self.batch_size = batch_size
        self.temperature = temperature
        self.random_state = random_state
        self.verbose = verbose

    def predict_distribution(self, X: Any) -> Prediction:
        """The whole predictive distribution. It holds every draw's outputs for every row.

        Args:
            X: A table with the columns that `fit` had.

        Returns:
            A `Prediction`. A regressor's is in the targets' units, with a column for each target. A
                classifier's has a column for each of `classes_`, and takes positions as labels.
        """
        encoded = self._encoded(X)
        return self.posterior_.predict(encoded, verbose=0)

    def as_model(self, *, level: float = 0.9) -> keras.Model:
        """The fitted estimator as one Keras model, with the encoding inside, to save or export.

        Args:
            level: The probability of a regressor's interval from `low` to `high`.

        Returns:
            A model from a dict of the raw columns by name, or from one array if `X` was an array of
                numbers, to the summaries that `Posterior.as_model` lists.
        """
        check_is_fitted(self)
        return self.posterior_.as_model(level=level)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | _pickling.pack(self.posterior_) if "posterior_" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"max_seconds": None} | state)  # Version 0.2 lacked that option.
        if "posterior_" in state:
            self.posterior_ = _pickling.unpack(self.__dict__, self._users_network)

    def _read(self, X: Any, y: TensorLike, sample_weight: TensorLike) -> Table:
        for name in ("posterior_", "feature_names_in_"):  # A failed `fit` leaves nothing stale.
            self.__dict__.pop(name, None)
        is_function = callable(self.model) and not isinstance(self.model, keras.Layer)
        if self.model is not None and not is_function:
            rule = "None, or a function of `(num_features, num_outputs)` that makes a Keras model"
            raise TypeError(checks.message("model", rule, self.model))
        if not isinstance(self.likelihood, Likelihood | None):
            rule = "None, or one of `tfp_bdl.likelihoods`"
            raise TypeError(checks.message("likelihood", rule, self.likelihood))
        if y is None:
            raise ValueError("`fit` requires y to be passed, but the target y is None.")
        table = Table.read(X, y, sample_weight)
        self.n_features_in_ = len(table.columns)
        if not table.is_array:
            self.feature_names_in_ = np.array(list(table.columns), object)
        return table

    def _sample(
        self, table: Table, y: np.ndarray, likelihood: Likelihood, labels: list[str]
    ) -> None:
        """`y` has the targets of `table.rows`, and `labels` those of its columns, if any."""
        is_default = self.model is None
        schema, matrix, y, weights = Encoded.of(table, y, for_default_network=is_default)
        self._num_outputs = num_outputs(likelihood, y)
        with np.errstate(divide="ignore", invalid="ignore"):  # `sample` refuses such targets.
            layout = head_layout(likelihood, y, self._num_outputs)
        units = Units(outputs=standard_targets(layout, self._num_outputs))
        prior = self.prior
        if is_default:
            make_network = TableNetwork.maker(schema, matrix, self._num_outputs, layout)
            prior = TableNetwork.default_prior() if prior == "auto" else prior

        def make_model() -> keras.Model:
            if is_default:
                return wrap_in_units(make_network(), units)
            network = self._users_network(OneHotModel.count_features(schema))
            return wrap_in_units(OneHotModel(schema, network), units)

        posterior = sample(
            make_model,
            {ENCODED: matrix},
            y,
            likelihood=likelihood,
            sample_weight=weights,
            prior=prior,
            chains=self.chains,
            epochs=self.epochs,
            max_seconds=self._seconds_left(table),
            batch_size=self.batch_size,
            temperature=self.temperature,
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            verbose=self.verbose,
        )
        posterior = _thinned(posterior) if is_default else posterior
        self.posterior_ = _with_labels(posterior, labels) if labels else posterior

    def _seconds_left(self, table: Table) -> float | None:
        spent = time.monotonic() - table.given_at
        if self.max_seconds is None:
            return None
        if (left := checks.positive("max_seconds", self.max_seconds) - spent) <= 0:
            rule = f"enough to sample, but reading the table alone took {spent:.1f} seconds"
            raise ValueError(checks.message("max_seconds", rule, self.max_seconds))
        return left

    def _users_network(self, num_features: int) -> keras.Model | None:
        if self.model is None:
            return None
        network = self.model(num_features, self._num_outputs)
        if not isinstance(network, keras.Model):
            raise TypeError(f"`model` must return a Keras model. Received: {network!r}")
        shape = tuple(network(np.zeros((1, num_features), keras.config.floatx())).shape[1:])
        if shape != (self._num_outputs,):
            raise ValueError(
                f"`model` must make a network with `num_outputs={self._num_outputs}` outputs. "
                f"Received: one with outputs of shape {shape}"
            )
        return network

    def _encoded(self, X: Any) -> dict[str, np.ndarray]:
        check_is_fitted(self)
        X = checked_if_array(X)
        if not has_names(X) and X.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return arrays.match_columns("x", X, draws_of(self.posterior_).columns)

    def _summarise(self, X: Any, summary: Callable[[Prediction], Any]) -> Any:
        """Applies `summary` to the prediction of some rows at a time, and joins the results."""
        matrix, parts = self._encoded(X)[ENCODED], []
        likelihood = cast(Likelihood, self.posterior_.likelihood)
        batches = _MOST_OUTPUTS // (_BATCH_SIZE * len(self.posterior_) * self._num_outputs)
        size = _BATCH_SIZE * max(batches, 1)
        for start in range(0, len(matrix), size):
            rows = matrix[start : start + size]
            # In batches of one size, a row is rounded the same whatever other rows come with it.
            padded = {ENCODED: np.pad(rows, [(0, -len(rows) % _BATCH_SIZE), (0, 0)])}
            outputs = self.posterior_.predict_draws(padded, batch_size=_BATCH_SIZE, verbose=0)
            parts.append(summary(Prediction(outputs[:, : len(rows)], likelihood)))
        return keras.tree.map_structure(arrays.join, *parts)


def _with_labels(posterior: Posterior, labels: list[str]) -> Posterior:
    """It matches a frame of targets by name, as if `sample` had been given one."""
    for chain in draws_of(posterior).chains:
        chain.settings["columns"] = {"y": labels}
    return posterior[:]  # A new posterior reads the settings anew.


def _thinned(posterior: Posterior) -> Posterior:
    """Evenly spaced draws of each chain, which end at its last."""
    weights = count_weights(draws_of(posterior).functions[0].variables)
    chains = chain_labels(posterior)
    each = math.ceil(np.clip(_MOST_WEIGHTS / weights, _FEWEST_DRAWS, _MOST_DRAWS) / len(chains))
    return posterior[np.concatenate([thin_evenly(np.array(own), each) for own in chains])]

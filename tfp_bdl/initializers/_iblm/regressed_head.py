"""A model's heads as targets of regressions."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._backend import fitting, keras_internals
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._model import compiled_loss
from tfp_bdl._model.heads import check_likelihood, head_names, head_targets, per_head
from tfp_bdl.likelihoods import _scoring
from tfp_bdl.likelihoods._likelihood import Likelihoods

_ERRORS = ("meansquarederror", "meanabsoluteerror", "huber", "logcosh")
_USABLE = (likelihoods.Categorical, likelihoods.Bernoulli, likelihoods.Normal, likelihoods.Laplace)


@dataclasses.dataclass(frozen=True)
class Head:
    """One scored output. Every array it returns is shaped as its logits or means are."""

    index: int
    likelihood: Any
    names: list[str]
    gives_noise: bool  # False for a stock regression loss, which has no scale.

    @property
    def is_classifier(self) -> bool:
        return isinstance(self.likelihood, likelihoods.Categorical | likelihoods.Bernoulli)

    @property
    def has_raw_scales(self) -> bool:
        return not self.is_classifier and self.likelihood.scale is None

    def location(self, outputs: Nest) -> np.ndarray:
        law = _scoring.law_of(self.likelihood, self._own(outputs))
        return self.identify(np.asarray(law.location(), np.float64))

    def identify(self, location: np.ndarray) -> np.ndarray:
        """Removes the shift that a softmax ignores."""
        is_softmax = isinstance(self.likelihood, likelihoods.Categorical)
        return location - location.mean(axis=-1, keepdims=True) if is_softmax else location

    def raw_scales(self, outputs: Nest) -> np.ndarray:
        return np.split(np.asarray(self._own(outputs), np.float64), 2, axis=-1)[1]

    def noise_variance(self, outputs: Nest) -> np.ndarray:
        return np.array(_scoring.law_of(self.likelihood, self._own(outputs)).variance())

    def learned_part(self, noise_variance: np.ndarray) -> np.ndarray:
        """The scale of that noise, less the likelihood's floor; always some way above 0."""
        floor = self._scale_of(self.least_noise(len(noise_variance)))
        return np.maximum(self._scale_of(noise_variance) - floor, 0.01 * floor)

    def least_noise(self, units: int) -> np.ndarray:
        """For each unit, the variance at the likelihood's `min_scale`."""
        floor = np.resize(getattr(self.likelihood, "min_scale", 0.0), units)
        return np.square(floor / self._scale_of(np.ones(units)))

    def is_scored(self, outputs: Nest, shape: tuple[int, ...]) -> np.ndarray:
        """False at the steps that Keras masks as padding."""
        mask = keras_internals.mask_of(self._own(outputs))
        mask = np.ones(shape[:1], bool) if mask is None else np.asarray(mask)
        return np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)

    def targets(self, y: Nest, outputs: Nest) -> np.ndarray:
        """Checked by the likelihood: real values, or indicators of the classes."""
        own = head_targets(y, self.names, [i == self.index for i in range(len(self.names))])
        mask = keras_internals.mask_of(self._own(outputs))
        values = self._own(outputs)
        if np.asarray(own[self.index]).dtype.kind not in "biuf":
            raise TypeError(f"The targets `y` must be numbers. Received: {own[self.index].dtype}")
        read = np.array(_scoring.read_targets(self.likelihood, own[self.index], values, mask))
        if isinstance(self.likelihood, likelihoods.Categorical):
            return read[..., np.newaxis] == np.arange(values.shape[-1])
        return read > 0 if self.is_classifier else read

    def _scale_of(self, noise_variance: np.ndarray) -> np.ndarray:
        is_laplace = isinstance(self.likelihood, likelihoods.Laplace)
        return np.sqrt(noise_variance / (2 if is_laplace else 1))

    def _own(self, outputs: Nest) -> Tensor:
        return keras.tree.flatten(outputs)[self.index]


def of(model: keras.Model, outputs: Nest, likelihood: Likelihoods) -> list[Head]:
    """The heads that the given likelihood, or else the compiled loss, scores."""
    losses = check_likelihood(likelihood) or getattr(model, "loss", None)
    if all(loss is None for loss in keras.tree.flatten(losses)):
        raise ValueError(
            "`model` must be compiled with a loss, or a `likelihood` given, to say what the "
            "targets are. Received: neither"
        )
    names, heads = head_names(model, outputs), []
    for index, loss in enumerate(per_head(losses, names)):
        if loss is not None:
            found = compiled_loss.likelihood_of(loss)
            if not isinstance(found, _USABLE) and not _is_stock_error(loss):
                raise ValueError(
                    "I-BLM regresses on real targets or class labels, so the loss must be "
                    "`likelihoods.Normal`, `Laplace`, `Categorical`, `Bernoulli` or a stock "
                    f"counterpart; or pass one of those as `likelihood`. Received: loss={loss!r}"
                )
            heads.append(Head(index, found or likelihoods.Normal(1.0), names, found is not None))
            is_squashed = fitting.is_squashed(keras.tree.flatten(outputs)[index])
            _scoring.check_last_layer(heads[-1].likelihood, is_squashed=is_squashed)
    return heads


def dirichlet(indicator: float, alpha: float) -> tuple[float, float]:
    """The regression target and noise variance of a one-hot entry (Milios et al. 2018).

    >>> [round(value, 4) for value in (*dirichlet(1, 0.01), *dirichlet(0, 0.01))]
    [-0.3341, 0.6882, -6.9127, 4.6151]
    """
    variance = math.log1p(1 / (indicator + alpha))
    return math.log(indicator + alpha) - variance / 2, variance


def _is_stock_error(loss: Any) -> bool:
    loss = compiled_loss.as_object(loss)
    name = getattr(loss, "__name__", type(loss).__name__)
    return name.lower().replace("_", "") in _ERRORS

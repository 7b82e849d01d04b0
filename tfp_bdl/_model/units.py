"""Noticing data far from unit scale, which the usual priors and initial weights assume."""

import keras
import numpy as np

from tfp_bdl._backend import keras_internals
from tfp_bdl._base.types import Nest
from tfp_bdl._data import arrays, weighting
from tfp_bdl._data.streams import Rows
from tfp_bdl.likelihoods import Laplace, MultivariateNormal, Normal, StudentT
from tfp_bdl.likelihoods._likelihood import Likelihoods

_LARGEST, _SMALLEST = 10.0, 0.02  # Of the root mean square of the widest column.
_OF_REALS = (Normal, Laplace, StudentT, MultivariateNormal)
_SCALERS = (keras.layers.Normalization, keras.layers.Rescaling)
_READERS_OF_CODES = (
    keras.layers.Embedding,
    keras.layers.IntegerLookup,
    keras.layers.CategoryEncoding,
    keras.layers.Discretization,
    keras.layers.Hashing,
)


def problems(model: keras.Model, likelihood: Likelihoods, some: Rows) -> list[tuple[str, str]]:
    """What is wrong with some examples' units, and the cure."""
    layers = keras_internals.all_layers(model)
    scalers = [layer for layer in layers if isinstance(layer, _SCALERS)]
    found = []
    if not scalers and not any(isinstance(layer, _READERS_OF_CODES) for layer in layers):
        cure = "or begin the model with an adapted `keras.layers.Normalization`."
        found += _far_from_unit("features", some.x, cure)
    is_real = [isinstance(each, _OF_REALS) for each in keras.tree.flatten(likelihood)]
    if all(is_real) and not any(getattr(layer, "invert", True) for layer in scalers):
        cure = "or use `tfp_bdl.sklearn.BayesianRegressor`, which answers in their own units."
        found += _far_from_unit(
            "targets", weighting.without_missing(some.y, some.sample_weight), cure
        )
    return found


def _far_from_unit(name: str, data: Nest, other_cure: str) -> list[tuple[str, str]]:
    for array in arrays.leaves(data):
        if array.dtype.kind not in "fiu" or not array.size:
            continue
        columns = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1).astype(np.float64)
        size = np.sqrt(np.ma.filled(np.mean(columns**2, axis=0), 0)).max()
        if size > _LARGEST or 0 < size < _SMALLEST:
            problem = (
                f"The {name} are far from unit scale, at a root mean square of {size:.3g}, so a "
                "prior and initial weights near 1 do not suit them."
            )
            cure = "Standardise them: subtract the training mean, and divide by the deviation; "
            return [(problem, cure + other_cure)]
    return []

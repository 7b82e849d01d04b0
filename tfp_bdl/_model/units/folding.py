"""A standardised network's weights, as those of the same network on data in its own units."""

import keras
import numpy as np

from tfp_bdl._backend import keras_internals
from tfp_bdl._data import arrays
from tfp_bdl._model import preprocessing, substitution
from tfp_bdl._model.units import wrapper

_NO_SUCH_WEIGHTS = (
    "This posterior standardises the data around the model, and no weights of the model alone "
    "compute a draw's function. Use `predict_draws` or `as_model`; or standardise the data "
    "yourself, and sample again."
)


def in_users_model(model: keras.Layer, weights: list[np.ndarray]) -> list[np.ndarray]:
    """The units go into the first and the last layer. The result is checked on a few inputs."""
    network, units = wrapper.network_of(model), wrapper.units_of(model)
    if not units:
        return weights
    declared = getattr(network, "inputs", None) or []
    layers = [each for each in keras_internals.all_layers(network) if hasattr(each, "bias")]
    # Keras lists a nested model's layers backwards, but not its weights.
    order = {id(variable): position for position, variable in enumerate(network.weights)}
    layers.sort(key=lambda layer: min((order[id(v)] for v in layer.weights), default=0))
    if len(declared) != 1 or not layers or len(units.outputs) > 1:
        raise ValueError(_NO_SUCH_WEIGHTS)
    folded = {
        id(v): each.astype(np.float64) for v, each in zip(model.weights, weights, strict=True)
    }
    x = np.random.default_rng(0).random([size or 16 for size in declared[0].shape])
    try:
        for scaling in units.inputs.values():
            shift, scale = np.array(scaling["shift"]), np.array(scaling["scale"])
            _fold_input(folded, layers[0], shift, scale)
            x = shift + scale * x
        for scaling in units.outputs.values():
            _fold_output(folded, layers[-1], model, *map(np.array, scaling.values()))
    except (KeyError, ValueError, AttributeError):
        raise ValueError(_NO_SUCH_WEIGHTS) from None
    found = [each.astype(old.dtype) for each, old in zip(folded.values(), weights, strict=True)]
    wanted, given = _outputs(model, weights, x), _outputs(network, found, x)
    if not np.allclose(given, wanted, 1e-5, 1e-2 * wanted.std(axis=0).max()):
        raise ValueError(_NO_SUCH_WEIGHTS)
    return found


def _fold_input(
    weights: dict[int, np.ndarray], layer: keras.Layer, shift: np.ndarray, scale: np.ndarray
) -> None:
    kernel, bias = _keys(layer)
    weights[kernel] = weights[kernel] / scale[:, np.newaxis]
    if shift.any():
        offsets = weights[kernel] * shift[:, np.newaxis]
        weights[bias] = weights[bias] - offsets.reshape(-1, offsets.shape[-1]).sum(axis=0)


def _fold_output(
    weights: dict[int, np.ndarray],
    layer: keras.Layer,
    model: keras.Layer,
    shift: np.ndarray,
    scale: np.ndarray,
    is_softplus: np.ndarray,
) -> None:
    kernel, bias = _keys(layer)
    count = weights[kernel].shape[-1]
    weights[kernel] = weights[kernel] * scale[:count]
    if bias in weights:
        weights[bias] = weights[bias] * scale[:count] + shift[:count]
    for key in (id(each) for each in model.weights if each.name == "raw_scale"):
        rest = shift[count:], scale[count:], is_softplus[count:]
        weights[key] = np.asarray(wrapper.in_units(weights[key], *rest))


def _keys(layer: keras.Layer) -> tuple[int, int]:
    return id(keras_internals.own_weights(layer)[0]), id(layer.bias)


def _outputs(model: keras.Layer, weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    values, inputs = arrays.as_tensors(weights), arrays.as_tensors(x.astype(np.float32))
    inputs = preprocessing.marked(inputs)
    call = substitution.call_with(model, model.weights, values, inputs, training=False)
    return np.hstack([np.reshape(head, (len(x), -1)) for head in keras.tree.flatten(call.outputs)])

"""Noticing that a model masks its padding, and that the mask does not reach its outputs."""

import keras

from tfp_bdl._backend import keras_internals, ops
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._base.warning import warn


def lacks_mask(head: Tensor) -> bool:
    """Whether it is `[examples, steps, outputs]`, and every step would be scored."""
    has_steps = ops.is_tensor(head) and len(ops.static_shape(head) or ()) == 3
    return has_steps and keras_internals.mask_of(head) is None


def warn_of_lost_mask(model: keras.Layer, outputs: Nest) -> None:
    if not any(map(lacks_mask, keras.tree.flatten(outputs))):
        return
    layers = keras_internals.all_layers(model)
    recurrent = [each for each in layers if isinstance(each, keras.layers.RNN)]
    if recurrent and not any(each.return_sequences for each in recurrent):
        return  # The outputs' steps are not those of the inputs.
    if sources := [layer.name for layer in layers if _makes_a_mask(layer)]:
        ends = [each.name for each in layers if _drops_a_mask(each)]
        warn(
            f"{sources} mask padding, but no mask reaches the model's outputs, so padded steps are "
            f"scored as if they were data. Set `supports_masking = True` on the layers that keep "
            f"the steps, before calling the model{f': see {ends}' if ends else ''}."
        )


def _makes_a_mask(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)


def _drops_a_mask(layer: keras.Layer) -> bool:
    is_frame = isinstance(layer, keras.Model | keras.layers.InputLayer)
    return not (layer.supports_masking or is_frame or type(layer).__name__.endswith("Cell"))

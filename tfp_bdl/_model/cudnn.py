"""Keeping recurrent layers off cuDNN, whose LSTM and GRU have a first derivative and no more."""

import keras

from tfp_bdl._backend import keras_internals


def layers_in(model: keras.Layer) -> list[keras.Layer]:
    """Those that would take cuDNN on a GPU, if their settings suit it."""
    kinds = keras.layers.LSTM, keras.layers.GRU
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, kinds) and layer.use_cudnn]


def turn_off(copy: keras.Layer) -> None:
    """In a shallow copy of a model, which then runs the loop that it runs on a CPU."""
    for layer in layers_in(copy):
        vars(layer)["use_cudnn"] = False

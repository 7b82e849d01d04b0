"""The zoo's networks, in the manner of Keras's own examples.

A classifier ends in logits. A regression ends in a mean and a raw noise scale.
"""

import keras
from keras import layers


def mlp_with_batch_norm(features, classes, width):
    model = keras.Sequential([keras.Input((features,))])
    for _ in range(2):
        model.add(layers.Dense(width))
        model.add(layers.BatchNormalization())
        model.add(layers.ReLU())
        model.add(layers.Dropout(0.3))
    model.add(layers.Dense(classes))
    return model


def mlp(features, outputs, width, l2=None):
    hidden = [layers.Dense(width, "relu", kernel_regularizer=l2) for _ in range(2)]
    return keras.Sequential([keras.Input((features,)), *hidden, layers.Dense(outputs)])


def linear(features):
    return keras.Sequential([keras.Input((features,)), layers.Dense(2)])


def resnet8():
    """A stem of stride 2, and then one residual block at each of three widths."""

    def convolve(x, width, size, stride):
        x = layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    images = keras.Input((32, 32, 3))
    x = layers.RandomFlip("horizontal")(images)
    x = layers.RandomTranslation(0.125, 0.125, interpolation="nearest")(x)
    x = layers.ReLU()(convolve(x, 16, 3, 2))
    for width, stride in (16, 1), (32, 2), (64, 2):
        shortcut = x if stride == 1 else convolve(x, width, 1, stride)
        x = layers.ReLU()(convolve(x, width, 3, stride))
        x = layers.ReLU()(convolve(x, width, 3, 1) + shortcut)
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def with_new_head(weights):
    """A trained `resnet8` under a fresh last layer, with nothing frozen."""
    trained = resnet8()
    trained.load_weights(weights)
    return keras.Model(trained.input, layers.Dense(10)(trained.layers[-2].output))


class TokensAndPositions(layers.Layer):
    def __init__(self, words, length, width, **kwargs):
        super().__init__(**kwargs)
        self.tokens = layers.Embedding(words, width)
        self.positions = layers.Embedding(length, width)

    def call(self, tokens):
        return self.tokens(tokens) + self.positions(keras.ops.arange(tokens.shape[-1]))


def transformer(words, length, width=32):
    tokens = keras.Input((length,), dtype="int32")
    x = TokensAndPositions(words, length, width)(tokens)
    attended = layers.Dropout(0.1)(layers.MultiHeadAttention(2, width // 2)(x, x))
    x = layers.LayerNormalization(epsilon=1e-6)(x + attended)
    mixed = layers.Dropout(0.1)(layers.Dense(width)(layers.Dense(width, "relu")(x)))
    x = layers.LayerNormalization(epsilon=1e-6)(x + mixed)
    x = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(x))
    x = layers.Dropout(0.1)(layers.Dense(20, "relu")(x))
    return keras.Model(tokens, layers.Dense(2)(x))


def embeddings(counts, width=8):
    """`counts` has the number of ids of each input."""
    ids = {name: keras.Input((), dtype="int32", name=name) for name in counts}
    x = layers.Concatenate()([layers.Embedding(counts[name], width)(ids[name]) for name in counts])
    return keras.Model(ids, layers.Dense(2)(layers.Dense(32, "relu")(x)))


def forecaster(hours, features):
    return keras.Sequential([keras.Input((hours, features)), layers.GRU(32), layers.Dense(2)])


def unet():
    def convolve(x, width):
        x = layers.Conv2D(width, 3, padding="same")(x)
        return layers.ReLU()(layers.BatchNormalization()(x))

    images = keras.Input((28, 28, 1))
    fine = convolve(images, 8)
    middle = convolve(layers.MaxPooling2D()(fine), 16)
    x = convolve(convolve(layers.MaxPooling2D()(middle), 32), 32)
    for skipped, width in (middle, 16), (fine, 8):
        x = layers.Conv2DTranspose(width, 2, strides=2)(x)
        x = convolve(layers.Concatenate()([x, skipped]), width)
    return keras.Model(images, layers.Conv2D(2, 1)(x))

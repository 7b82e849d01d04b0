"""Small models that behave as keras-hub's tasks do, each with inputs and targets."""

from pathlib import Path

import keras
import numpy as np
from keras import layers, ops
from keras.src.saving import serialization_lib

from tests.backends import tf

WORDS = ["red", "green", "blue"]
rng = np.random.default_rng(0)
IMAGES = rng.integers(0, 256, (12, 6, 8, 1)).astype("float32")
TEXTS = [str(each) for each in rng.choice(WORDS, 12)]
LABELS = np.arange(12) % 3


@keras.saving.register_keras_serializable("tests")
class Task(keras.Model):
    """`fit` and `predict` run the preprocessor, and calling the model does not."""

    def __init__(self, backbone, preprocessor, **options):
        super().__init__(backbone.input, backbone(backbone.input), **options)
        self.backbone = backbone
        vars(self)["preprocessor"] = preprocessor  # It is not among the model's layers.

    def preprocess_samples(self, x, y=None, sample_weight=None):
        x = x if self.preprocessor is None else self.preprocessor(x)
        return keras.utils.pack_x_y_sample_weight(x, y, sample_weight)

    def fit(self, x, **options):
        return super().fit(x.map(self.preprocess_samples), **options)

    def predict(self, x):
        return super().predict(self.preprocess_samples(x), verbose=0)

    def get_config(self):
        parts = {"backbone": self.backbone, "preprocessor": self.preprocessor}
        return keras.saving.serialize_keras_object(parts)

    @classmethod
    def from_config(cls, config):
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable("tests")
class Tracking(Task):
    """Its preprocessor is among its layers, and has its weights among the model's."""

    def __init__(self, backbone, preprocessor, **options):
        super().__init__(backbone, None, **options)
        self.preprocessor = preprocessor


@keras.saving.register_keras_serializable("tests")
class Segmenter(Task):
    """Its preprocessor halves the targets' size with the images'."""

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return super().preprocess_samples(x, y if y is None else y[:, ::2, ::2], sample_weight)


@keras.saving.register_keras_serializable("tests")
class Converter(keras.Layer):
    def __init__(self, scale, **options):
        super().__init__(**options)
        self.scale, self.resizing = scale, layers.Resizing(3, 4)

    def call(self, images):
        return self.resizing(images) * self.scale - 0.5


@keras.saving.register_keras_serializable("tests")
class Tokenizer(keras.Layer):
    """It runs in Python on a list, and in TensorFlow on a tensor. Building it adds a layer.

    Its words are not in its config, but in a file that it does not open in Keras's safe mode.
    """

    def __init__(self, **options):
        super().__init__(**options)
        self.words = ()
        self._convert_input_args, self._allow_non_tensor_positional_args = False, True

    def tokenize(self, texts):
        if isinstance(texts, list):
            return np.int32([[self.words.index(text)] for text in texts])
        return tf.argmax(texts[:, None] == list(self.words), 1, tf.int32)[:, None]

    def build(self, shape):
        self.packer = Packer()

    def call(self, texts):
        return self.packer(self.tokenize(texts))

    def get_build_config(self):
        return None

    def save_assets(self, folder):
        Path(folder, "words").write_text(" ".join(self.words))

    def load_assets(self, folder):
        assert not serialization_lib.in_safe_mode()
        self.words = tuple(Path(folder, "words").read_text().split())


class Packer(keras.Layer):
    def __init__(self):
        super().__init__()
        self.length, self.built = 2, True

    def call(self, tokens):
        return {"token_ids": ops.tile(tokens, (1, self.length))}


def image_backbone(*ending):
    inputs = keras.Input((3, 4, 1))
    body = [layers.Conv2D(2, 1, activation="tanh"), *ending]
    return keras.Model(inputs, keras.Sequential(body)(inputs))


def images(scale=1 / 255, hidden=()):
    backbone = image_backbone(*hidden, layers.Flatten(), layers.Dense(3))
    return Task(backbone, Converter(scale)), IMAGES, LABELS


def assert_has_own_statistics(task, posterior):
    """For a task of `images` with a BatchNorm, and its last draw."""
    kernel, bias, _, _, mean, variance = posterior.get_weights(-1)[:6]
    hidden = np.tanh(np.asarray(task.preprocessor(IMAGES)) @ kernel[0, 0] + bias).reshape(-1, 2)
    np.testing.assert_allclose([mean, variance], [hidden.mean(0), hidden.var(0)], atol=1e-4)


def pixels():
    return Segmenter(image_backbone(), Converter(1 / 255)), IMAGES, (IMAGES[..., 0] > 127) * 1


def texts():
    inputs = {"token_ids": keras.Input((2,), dtype="int32", name="token_ids")}
    embedded = layers.Embedding(3, 2, embeddings_initializer="normal")(inputs["token_ids"])
    logits = layers.Dense(3)(20 * layers.Flatten()(embedded))
    (tokenizer := Tokenizer()).words = tuple(WORDS)
    return Task(keras.Model(inputs, logits), tokenizer), TEXTS, LABELS

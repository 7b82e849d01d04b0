"""The published networks, from images to logits. `Size` shrinks them for a trial."""

import dataclasses
import functools

import keras
from keras import layers

import tfp_bdl as bdl

_VGG16 = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Filters and convolutions.
_MEAN_FIELD_VGG16 = ((32, 2), (64, 2), (128, 2), (256, 3), (256, 3))


@dataclasses.dataclass(frozen=True)
class Size:
    width: float = 1.0  # Multiplies every number of filters.
    max_blocks: int | None = None  # Only the first so many are built.

    def filters(self, published):
        return max(1, round(published * self.width))

    def blocks(self, published):
        return list(published)[: self.max_blocks]


def resnet18(shape, num_classes, size):
    """CIFAR's form, which starts with a 3x3 convolution and no pooling."""
    images = keras.Input(shape)
    x = _unit(images, size.filters(64), 3)
    for filters, strides in size.blocks(_residual_plan(2, 2, 2, 2)):
        branch = _unit(x, size.filters(filters), 3, strides)
        x = _join(x, _unit(branch, size.filters(filters), 3, activation=None))
    return _classifier(images, x, num_classes)


def resnet50(shape, num_classes, size):
    images = keras.Input(shape)
    x = layers.MaxPooling2D(3, 2, padding="same")(_unit(images, size.filters(64), 7, 2))
    for filters, strides in size.blocks(_residual_plan(3, 4, 6, 3)):
        x = _bottleneck(x, size.filters(filters), size.filters(4 * filters), strides)
    return _classifier(images, x, num_classes)


def resnext18(shape, num_classes, size):
    """As VSGD's authors configure it: three blocks of cardinality 8."""
    images = keras.Input(shape)
    x = _unit(images, size.filters(64), 3)
    for filters, strides in size.blocks(_residual_plan(1, 1, 1)):
        x = _bottleneck(x, 8 * size.filters(filters), size.filters(4 * filters), strides, groups=8)
    return _classifier(images, x, num_classes)


def vgg16(shape, num_classes, size):
    """With BatchNorm, and one dense layer."""
    x = images = keras.Input(shape)
    for filters, count in size.blocks(_VGG16):
        for _ in range(count):
            x = _unit(x, size.filters(filters), 3)
        x = layers.MaxPooling2D(padding="same")(x)
    return _classifier(images, x, num_classes)


def convmixer(shape, num_classes, size):
    """Width 256, depth 8, patches of 2 and kernels of 5."""
    images, filters = keras.Input(shape), size.filters(256)
    x = _normalise(layers.Conv2D(filters, 2, 2, activation="gelu")(images))
    for _ in size.blocks(range(8)):
        x = x + _normalise(layers.DepthwiseConv2D(5, padding="same", activation="gelu")(x))
        x = _normalise(layers.Conv2D(filters, 1, activation="gelu")(x))
    return _classifier(images, x, num_classes)


def mean_field_vgg16(shape, num_classes, size, *, num_data):
    """As I-BLM's authors build it: 12 convolutions and a dense layer, with no bias or BatchNorm."""
    options = {"use_bias": False, "num_data": num_data}
    convolution = functools.partial(
        bdl.layers.MeanFieldConv2D, padding="same", activation="relu", **options
    )
    stack = [keras.Input(shape)]
    for filters, count in size.blocks(_MEAN_FIELD_VGG16):
        stack += [convolution(size.filters(filters), 3) for _ in range(count)]
        stack.append(layers.MaxPooling2D(padding="same"))
    head = bdl.layers.MeanFieldDense(num_classes, dtype="float32", **options)
    return keras.Sequential([*stack, layers.Flatten(), head])


def _residual_plan(*blocks_per_stage):
    """Each block's filters and strides. A stage doubles the one and halves the resolution."""
    for stage, count in enumerate(blocks_per_stage):
        for block in range(count):
            yield 64 * 2**stage, 2 if stage and not block else 1


def _bottleneck(x, inner, outer, strides, groups=1):
    branch = _unit(_unit(x, inner, 1), inner, 3, strides, groups=groups)
    return _join(x, _unit(branch, outer, 1, activation=None))


def _join(x, branch):
    if x.shape != branch.shape:
        strides = 1 if x.shape[1] == branch.shape[1] else 2
        x = _unit(x, branch.shape[-1], 1, strides, activation=None)
    return layers.ReLU()(x + branch)


def _unit(x, filters, kernel, strides=1, *, groups=1, activation="relu"):
    options = {"padding": "same", "use_bias": False, "kernel_initializer": "he_normal"}
    x = _normalise(layers.Conv2D(filters, kernel, strides, groups=groups, **options)(x))
    return layers.Activation(activation)(x) if activation else x


def _normalise(x):
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def _classifier(images, features, num_classes):
    pooled = layers.GlobalAveragePooling2D()(features)
    return keras.Model(images, layers.Dense(num_classes, dtype="float32")(pooled))

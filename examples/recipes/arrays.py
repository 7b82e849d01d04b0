"""A set that is held in memory, from an `.npz` file. It needs neither TensorFlow nor TFDS."""

import copy

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tfp_bdl as bdl
from examples.recipes import sources

KEYS = ("x_train", "y_train", "x_test", "y_test")
_RESIZED_AT_ONCE = 5000


class Images:
    """Batches of standardised images and their labels, as `streaming.Images` gives from TFDS.

    Without a `source` the pixels are standardised by their own moments, and not augmented.
    """

    def __init__(self, path, source=None, *, side=None):
        self._train, self._test = _read(path)
        images = self._test[0]
        self._source = source or _measured(self._train[0])
        if images.shape[-1] != len(self._source.mean) or self._source.augmentation == "zoom":
            raise sources.DatasetError(f"{path} cannot stand for the set of that name. Rename it.")
        self.num_classes = int(max(self._train[1].max(), self._test[1].max())) + 1
        side = side or images.shape[1]
        self.shape = (side, side, images.shape[-1])
        self._train, self._test = ((_resized(x, side), y) for x, y in (self._train, self._test))

    @property
    def num_data(self):
        return len(self._train[1])

    def subset(self, count, *, held_out=0):
        """Trains on the first `count` examples. The last `held_out` replace the test set."""
        other = copy.copy(self)
        other._train = tuple(part[:count] for part in self._train)  # noqa: SLF001
        if held_out:
            other._test = tuple(part[-held_out:] for part in self._train)  # noqa: SLF001
        return other

    def train(self, batch_size, steps_per_epoch, *, seed, initial_epoch=0, augments=True):
        """Endless batches. A backup moves them to its epoch, so they need not be told of it."""
        return self.one_pass(batch_size, seed=seed, augments=augments).repeat()

    def one_pass(self, batch_size, *, seed, augments=True):
        images, labels = self._train

        def load(rows):
            batch = images[rows]
            if augments and self._source.augmentation:
                # The rows differ in each epoch, so they can seed its augmentation.
                batch = shift_and_flip(batch, np.random.default_rng([seed, *rows.tolist()]))
            return self._standardise(batch)

        rows = np.arange(len(labels), dtype=np.int32)
        batches = bdl.batches(rows, labels, batch_size=batch_size, drop_remainder=True, seed=seed)
        load = _for_map(load, (batch_size, *self.shape))
        return batches.map(lambda rows, y: (load(rows), y)).prefetch(2)

    def test(self, batch_size, max_batches=None):
        x, y = (part[: max_batches and max_batches * batch_size] for part in self._test)
        return bdl.batches(self._standardise(x), y, batch_size=batch_size, seed=0)

    def _standardise(self, images):
        mean, stddev = np.float32(self._source.mean), np.float32(self._source.stddev)
        return (images.astype(np.float32) / 255 - mean) / stddev


def shift_and_flip(images, rng):
    """A crop of each image after padding it with black pixels, mirrored or not."""
    count, side = images.shape[:2]
    most = sources.largest_shift(side)
    padded = np.pad(images, [(0, 0), (most, most), (most, most), (0, 0)])
    top, left = rng.integers(2 * most + 1, size=(2, count))
    crops = sliding_window_view(padded, images.shape[1:], (1, 2, 3))[np.arange(count), top, left, 0]
    is_mirrored = rng.random(count) < 0.5
    crops[is_mirrored] = crops[is_mirrored, :, ::-1]
    return crops


def gather(batches):
    """All of a finite dataset's images and labels, as two arrays."""
    return tuple(np.concatenate(parts) for parts in zip(*batches, strict=True))


def _for_map(function, shape):
    """A function of NumPy arrays, in the form that this backend's datasets can map."""
    if keras.backend.backend() != "tensorflow":
        return function
    import tensorflow as tf

    return lambda rows: tf.ensure_shape(
        tf.numpy_function(function, [rows], tf.float32, stateful=False), shape
    )


def _read(path):
    """The training and test parts, shuffled so that their first rows are a fair sample."""
    with np.load(path) as file:
        if not set(KEYS) <= set(file):
            raise sources.DatasetError(f"{path} must hold {KEYS}, but holds {tuple(file)}.")
        x, y, x_test, y_test = (file[key] for key in KEYS)
    if x.shape[1:] != x_test.shape[1:]:
        raise sources.DatasetError(f"{path} has training and test images of different shapes.")
    return _checked(path, x, y), _checked(path, x_test, y_test)


def _checked(path, images, labels):
    images = images[..., np.newaxis] if images.ndim == 3 else images
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[1] != images.shape[2]:
        raise sources.DatasetError(
            f"{path} must hold square uint8 images, [count, side, side, channels], but has "
            f"{images.dtype} of shape {images.shape}."
        )
    is_whole = np.issubdtype(labels.dtype, np.integer)
    if not (is_whole and 0 < labels.size == len(images) and labels.min() >= 0):
        raise sources.DatasetError(f"{path} must hold one integer label, from 0, for each image.")
    order = np.random.RandomState(0).permutation(len(images))
    return images[order], labels.ravel()[order].astype(np.int32)


def _measured(images):
    pixels = images[:_RESIZED_AT_ONCE].reshape(-1, images.shape[-1]) / 255
    stddev = np.where(np.ptp(pixels, axis=0), pixels.std(axis=0), 1)
    return sources.Source(images.shape[1], tuple(pixels.mean(axis=0)), tuple(stddev))


def _resized(images, side):
    if images.shape[1] == side:
        return images
    parts = np.split(images, range(_RESIZED_AT_ONCE, len(images), _RESIZED_AT_ONCE))
    resized = (keras.ops.image.resize(part.astype(np.float32), (side, side)) for part in parts)
    return np.concatenate([np.rint(part).astype(np.uint8) for part in resized])

"""From an image of TFDS to a network's input. Each augmentation is a pure function of its seed."""

import tensorflow as tf

from examples.recipes import sources

_CENTRAL_SHARE = 224 / 256


def unchanged(image, side, seed=None):
    image = tf.cast(image, tf.float32)
    return image if image.shape[:2] == (side, side) else tf.image.resize(image, (side, side))


def shift_and_flip(image, side, seed):
    """CIFAR's usual one: a crop of the image padded with black pixels, mirrored or not."""
    crop_seed, flip_seed = tf.unstack(tf.random.split(seed))
    image = unchanged(image, side)
    most = sources.largest_shift(side)
    padded = tf.pad(image, [[most, most], [most, most], [0, 0]])
    cropped = tf.image.stateless_random_crop(padded, image.shape, crop_seed)
    return tf.image.stateless_random_flip_left_right(cropped, flip_seed)


def zoom_and_flip(image, side, seed):
    """ImageNet's usual one: 8% to 100% of the area, at an aspect of 3/4 to 4/3, mirrored or not."""
    crop_seed, flip_seed = tf.unstack(tf.random.split(seed))
    corner, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.shape(image),
        tf.zeros([1, 0, 4]),
        crop_seed,
        min_object_covered=0.0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1.0),
        use_image_if_no_bounding_boxes=True,
    )
    cropped = tf.ensure_shape(tf.slice(image, corner, size), [None, None, image.shape[-1]])
    return tf.image.stateless_random_flip_left_right(_resize(cropped, side), flip_seed)


def centre(image, side):
    """ImageNet's test view: the central square, of 224/256 of the shorter side."""
    shorter = tf.cast(tf.reduce_min(tf.shape(image)[:2]), tf.float32)
    size = tf.cast(tf.math.ceil(shorter * _CENTRAL_SHARE), tf.int32)
    return _resize(tf.image.resize_with_crop_or_pad(image, size, size), side)


def _resize(image, side):
    return tf.image.resize(image, (side, side), antialias=True)

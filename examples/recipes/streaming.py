"""A set that is streamed from TensorFlow Datasets. Nothing here downloads; `prepare` does."""

import functools

import tensorflow as tf
import tensorflow_datasets as tfds

from examples.recipes import augment, sources

_SHUFFLED_AT_ONCE = 60_000  # All of a small set; about 7 GB of ImageNet's JPEGs.
_PARTS_READ_AT_ONCE = 8
_VIEWS = {  # For training and for testing.
    None: (augment.unchanged, augment.unchanged),
    "shift": (augment.shift_and_flip, augment.unchanged),
    "zoom": (augment.zoom_and_flip, augment.centre),
}


def builder_of(name, data_dir=None):
    """`name` may end in a config, as `cifar10_corrupted/fog_3` does."""
    base, _, config = name.partition("/")
    if base not in sources.IN_TFDS:  # TFDS would look an unknown name up online.
        raise sources.DatasetError(f"The set must be one of {list(sources.IN_TFDS)}, not {name!r}.")
    return tfds.builder_cls(base)(data_dir=data_dir, config=config or None)


class Images:
    """A prepared set, as batches of standardised images and their labels."""

    def __init__(self, name, data_dir=None, *, side=None, splits=None):
        self._name, self._data_dir, self._builder = name, data_dir, builder_of(name, data_dir)
        self._source = sources.IN_TFDS[self._builder.name]
        self._train_view, self._test_view = _VIEWS[self._source.augmentation]
        self._train_split, test_split = splits or ("train", self._source.test_split)
        self._feature = self._builder.info.features["image"]
        self._test = self._read(test_split)
        self.num_classes = self._builder.info.features["label"].num_classes
        self.side = side or self._source.side
        self.shape = (self.side, self.side, len(self._source.mean))

    @property
    def num_data(self):
        return sum(int(part.cardinality()) for part in self._train_parts)

    def subset(self, count, *, held_out=0):
        """Trains on the first `count` examples. The last `held_out` replace the test set."""
        test_split = f"train[-{held_out}:]" if held_out else self._source.test_split
        splits = f"train[:{count}]", test_split
        return Images(self._name, self._data_dir, side=self.side, splits=splits)

    def train(self, batch_size, steps_per_epoch, *, seed, initial_epoch=0, augments=True):
        """Endless epochs, whose order and augmentation are functions of `seed` and the epoch."""
        count = self._source.parts
        parts = tf.data.Dataset.from_tensor_slices(self._train_parts)

        def prepare(key, example):
            if not augments:
                return self._test_example(*example)
            image = self._train_view(self._decode(example[0]), self.side, key)
            return self._standardise(image), tf.cast(example[1], tf.int32)

        def examples_of(epoch):
            tf.random.set_seed(1)  # For this function alone: `shuffle` mixes the global seed in.
            key = tf.stack([tf.constant(seed, tf.int64), epoch])
            order = tf.random.stateless_uniform([], key, 1, 2**31 - 1, tf.int64)
            shuffled = (
                parts.shuffle(count, order, reshuffle_each_iteration=False)
                .interleave(lambda part: part, cycle_length=min(count, _PARTS_READ_AT_ONCE))
                .shuffle(_SHUFFLED_AT_ONCE, order, reshuffle_each_iteration=False)
            )
            numbered = shuffled.take(batch_size * steps_per_epoch).enumerate()
            return numbered.map(lambda index, example: (tf.stack([order, index]), example))

        examples = tf.data.Dataset.range(initial_epoch, 2**31).flat_map(examples_of)
        batches = examples.map(prepare, tf.data.AUTOTUNE).batch(batch_size, drop_remainder=True)
        # So that the replicas' shapes stay static, as a TPU needs.
        endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        return batches.apply(endless).prefetch(tf.data.AUTOTUNE).with_options(_shared_by_rows())

    def one_pass(self, batch_size, **options):
        steps = self.num_data // batch_size
        return self.train(batch_size, steps, **options).take(steps)

    def test(self, batch_size, max_batches=None):
        batches = self._test.map(self._test_example, tf.data.AUTOTUNE).batch(batch_size)
        return batches.take(max_batches or -1).prefetch(tf.data.AUTOTUNE)

    @functools.cached_property
    def _train_parts(self):
        splits = tfds.even_splits(self._train_split, self._source.parts)
        return [self._read(split) for split in splits]

    def _read(self, split):
        """Images stay encoded until they have been shuffled."""
        try:
            return self._builder.as_dataset(
                split=split,
                as_supervised=True,
                decoders={"image": tfds.decode.SkipDecoding()},
                read_config=tfds.ReadConfig(try_autocache=False, skip_prefetch=True),
            )
        except AssertionError:  # How TFDS says that it found no data.
            if self._builder.is_prepared():
                raise
            raise sources.DatasetError(self._how_to_get_it()) from None

    def _test_example(self, encoded, label):
        image = self._test_view(self._decode(encoded), self.side)
        return self._standardise(image), tf.cast(label, tf.int32)

    def _decode(self, encoded):
        return self._feature.decode_example(encoded)

    def _standardise(self, image):
        return tf.ensure_shape((image / 255 - self._source.mean) / self._source.stddev, self.shape)

    def _how_to_get_it(self):
        root, by_hand = self._builder.data_dir_root, self._builder.MANUAL_DOWNLOAD_INSTRUCTIONS
        command = f"python -m examples.recipes.prepare {self._name} --data-dir {root}"
        first = f"\n{by_hand}\nHere manual_dir is {root}/downloads/manual." if by_hand else ""
        return f"{self._name} is not prepared in {root}. To get it, run:\n  {command}{first}"


def _shared_by_rows():
    """Each worker takes its part of every batch, so the chain is that of one host."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return options

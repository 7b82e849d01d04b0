"""`--strategy` on either backend."""

import contextlib
import dataclasses
from collections.abc import Callable

import keras


@dataclasses.dataclass(frozen=True)
class Devices:
    replicas: int
    scope: Callable = contextlib.nullcontext  # Models are built and compiled inside it.


def start(strategy, tpu):
    """Call it before the backend runs anything."""
    if keras.backend.backend() == "jax":
        return _on_jax(strategy)
    strategy = make_strategy(strategy, tpu)
    return Devices(strategy.num_replicas_in_sync, strategy.scope)


def make_strategy(name, tpu):
    import tensorflow as tf

    if name == "tpu":
        return tf.distribute.TPUStrategy(
            tf.distribute.cluster_resolver.TPUClusterResolver.connect(tpu)
        )
    if name == "multi_worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "mirrored":
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def _on_jax(strategy):
    if strategy == "one":
        return Devices(1)
    if strategy == "multi_worker":
        keras.distribution.initialize()
    devices = keras.distribution.list_devices("tpu" if strategy == "tpu" else None)
    keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
    return Devices(len(devices))

"""At ResNet-50's size: a sampler's update against SGD's, storing a sample, and peak memory."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfp_bdl as bdl
from benchmarks import common
from examples.recipes import networks

NUM_DATA, NUM_SAMPLES = 1_281_167, 12
# Small images and batches, so that no copy of the weights can hide behind the activations.
SIDE, BATCH_SIZE = 32, 2


def resnet50(side=SIDE):
    keras.utils.set_random_seed(0)
    return networks.resnet50((side, side, 3), 1000, networks.Size())


def images():
    return np.random.default_rng(0).random((BATCH_SIZE, SIDE, SIDE, 3)), np.arange(BATCH_SIZE)


def time_updates(rounds):
    variables = resnet50().trainable_weights
    gradients = [1e-3 * tf.random.normal(variable.shape) for variable in variables]
    exploring = bdl.schedules.Cyclical(1e-3, steps_per_cycle=10**6)

    def updater(optimizer, jit_compile=False):
        optimizer.build(variables)
        apply = tf.function(lambda g: optimizer.apply(g), autograph=False, jit_compile=jit_compile)
        return lambda: apply(gradients)

    updaters = {
        "SGD": updater(keras.optimizers.SGD(1e-3, momentum=0.9)),
        "SGD under XLA": updater(keras.optimizers.SGD(1e-3, momentum=0.9), jit_compile=True),
        "SGHMC, sampling": updater(bdl.optimizers.SGHMC(1e-3, num_data=NUM_DATA)),
        "SGHMC, exploring": updater(bdl.optimizers.SGHMC(exploring, num_data=NUM_DATA)),
    }
    seconds = common.time_side_by_side(updaters, rounds=rounds)
    for name, values in seconds.items():
        ratios = [f"{common.median_ratio(seconds, name, b):.2f} x {b}" for b in list(seconds)[:2]]
        print(f"{name:18} {1e3 * np.median(values):6.1f} ms an update:", ", ".join(ratios))


def time_storing(rounds):
    """The collector's whole work on a sample, against writing as many bytes and flushing them."""
    model = resnet50()
    model.compile(bdl.optimizers.SGHMC(1e-3, num_data=NUM_DATA), bdl.likelihoods.Categorical())
    model.optimizer.build(model.trainable_weights)
    content = b"".join(value.tobytes() for value in model.get_weights())
    with tempfile.TemporaryDirectory() as directory:
        collector = bdl.callbacks.SampleCollector(every=1, directory=directory, x=images()[0])
        collector.set_model(model)
        collector.on_train_begin()
        collector.on_epoch_begin(0)

        def store():
            model.optimizer.iterations.assign_add(1)
            collector.on_train_batch_end(0)

        def write():
            with Path(directory, f"raw-{time.monotonic()}").open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())

        seconds = common.time_side_by_side({"store": store, "write": write}, rounds=rounds)
        assert len(collector.posterior) == rounds + 1
    store, write = (np.median(values) for values in seconds.values())
    print(
        f"{store:.2f} s to store a sample; {write:.2f} s to write its {len(content) / 1e6:.0f} MB"
    )


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def train_and_predict(samples, directory):
    """Peak bytes after each. Without a directory nothing is collected, and the model predicts."""
    model, (x, y) = resnet50(), images()
    sgd, sampler = keras.optimizers.SGD(1e-6, 0.9), bdl.optimizers.SGHMC(1e-6, num_data=NUM_DATA)
    model.compile(sampler if samples else sgd, bdl.likelihoods.Categorical())
    callbacks = [bdl.callbacks.SampleCollector(every=1, directory=directory)] if directory else []
    # Of no stated size, as it stands for `NUM_DATA` examples.
    data = tf.data.Dataset.from_tensors((x, y)).repeat()
    model.fit(data, steps_per_epoch=NUM_SAMPLES, callbacks=callbacks, shuffle=False, verbose=0)
    after_training = peak()
    (callbacks[0].posterior if directory else model).predict(x, verbose=0)
    return after_training, peak()


def only_predict(directory):
    predictor = bdl.Posterior.load(directory) if directory else resnet50()
    assert not directory or len(predictor) == NUM_SAMPLES
    predictor.predict(images()[0], verbose=0)
    return (peak(),)


def measure_memory():
    """Each case has a new process. The parent builds no model, since a child inherits its peak."""
    with tempfile.TemporaryDirectory() as directory:
        cases = {
            "SGD, then model.predict": (train_and_predict, (False, None)),
            "SGHMC, then model.predict": (train_and_predict, (True, None)),
            "SGHMC and a collector, then posterior.predict": (train_and_predict, (True, directory)),
            "only model.predict": (only_predict, (None,)),
            "only Posterior.load and predict": (only_predict, (directory,)),
        }
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for name, case in cases.items():
                print(f"{name:46}", ", then ".join(f"{b / 1e6:.0f} MB" for b in pool.apply(*case)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("update", "store", "memory"))
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if "memory" in args.parts:
        measure_memory()
    if "update" in args.parts:
        time_updates(args.rounds)
    if "store" in args.parts:
        time_storing(args.rounds)


if __name__ == "__main__":
    main()

"""VSGD's variants and prior strengths on Fashion-MNIST. Its recipe compares it with Adam.

Each variant gets the same search for a learning rate, judged on validation images. That rate is
then run with three new seeds and scored on the test set, as is VSGD at other prior strengths.
"""

import argparse
import functools
import math
import time

import keras
import numpy as np
from keras import layers

import tfp_bdl as bdl
from benchmarks import common
from examples.recipes.comparing import search

BATCH_SIZE = 64
STEPS_PER_STAGE = 400  # There are three stages, and the learning rate halves between them.
WEIGHT_DECAY = 0.01
SEARCH_SEED, TEST_SEEDS = 0, (1, 2, 3)
TRIALS = 5
PRIOR_STRENGTHS = (1e-10, 1e-6, 1e-3)  # Besides the default.

published_vsgd = functools.partial(bdl.optimizers.VSGD, max_variance_ratio=None)

# Each is made with the learning rate at which its search starts.
OPTIMIZERS = {
    "vsgd": lambda: bdl.optimizers.VSGD(0.01),
    "published-decay": lambda: published_vsgd(0.01, weight_decay=WEIGHT_DECAY),
    "published": lambda: published_vsgd(0.01),
    "constant": lambda: bdl.optimizers.ConstantVSGD(0.01),
}


def normalization():
    return layers.BatchNormalization(momentum=0.9)  # The default lags behind runs this short.


def vgg(width=12):
    def convolution(filters, strides=1):
        linear = layers.Conv2D(filters, 3, strides, padding="same", use_bias=False)
        return [linear, normalization(), layers.ReLU()]

    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            *convolution(width, strides=2),
            layers.MaxPooling2D(),
            *convolution(2 * width),
            *convolution(2 * width),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(10),
        ]
    )


def convmixer(width=32, depth=2, patch=7):
    def activate(x):
        return normalization()(layers.Activation("gelu")(x))

    images = keras.Input((28, 28, 1))
    x = activate(layers.Conv2D(width, patch, strides=patch)(images))
    for _ in range(depth):
        x = x + activate(layers.DepthwiseConv2D(3, padding="same")(x))
        x = activate(layers.Conv2D(width, 1)(x))
    return keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


NETWORKS = {"vgg": vgg, "convmixer": convmixer}


@functools.cache
def initial_weights(network, seed):
    keras.utils.set_random_seed(seed)
    return network().get_weights()


class Trainer:
    """A network and an optimizer, compiled once and reset for each run."""

    def __init__(self, network, optimizer, train, steps_per_stage):
        self.network, self.train, self.steps_per_stage = network, train, steps_per_stage
        self.model = network()
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.model.compile(optimizer, loss, jit_compile=False, steps_per_execution=steps_per_stage)
        optimizer.build(self.model.trainable_variables)
        self.initial_state = [variable.numpy() for variable in optimizer.variables]

    def accuracy(self, learning_rate, seed, held_out):
        """Trains from scratch. A seed gives every optimizer the same weights and batches."""
        self.model.set_weights(initial_weights(self.network, seed))
        self.model.optimizer.set_weights(self.initial_state)
        batches = bdl.batches(*self.train, batch_size=BATCH_SIZE, drop_remainder=True, seed=seed)
        self.model.fit(
            batches.repeat(),
            epochs=3,
            steps_per_epoch=self.steps_per_stage,
            callbacks=[keras.callbacks.LearningRateScheduler(lambda i: learning_rate / 2**i)],
            shuffle=False,
            verbose=0,
        )
        x, y = held_out
        logits = np.concatenate([self.model.predict_on_batch(part) for part in np.split(x, 40)])
        return 100 * np.mean(logits.argmax(axis=1) == y)


def report_test(name, trainer, rate, test):
    scores = [trainer.accuracy(rate, seed, test) for seed in TEST_SEEDS]
    summary = f"{np.mean(scores):.2f} +- {np.std(scores, ddof=1):.2f}"
    print(f"  {name:26} rate {rate:.2g}, test {summary} {np.round(scores, 2)}", flush=True)


def evaluate(name, make_trainer, validation, test):
    trainer = make_trainer(OPTIMIZERS[name]())
    score = functools.partial(trainer.accuracy, seed=SEARCH_SEED, held_out=validation)
    scores = search(score, float(trainer.model.optimizer.learning_rate), TRIALS)
    best = max(scores, key=scores.get)
    tried = ", ".join(f"{rate:.2g}: {value:.2f}" for rate, value in scores.items())
    edge = " (the best is at an end)" if best in (min(scores), max(scores)) else ""
    print(f"  {name:26} validation {tried}{edge}", flush=True)
    report_test(name, trainer, best, test)
    if name == "published":
        for strength in PRIOR_STRENGTHS:
            trainer = make_trainer(published_vsgd(prior_strength=strength))
            report_test(f"prior strength {strength:g}", trainer, best, test)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_fashion_mnist_argument(parser)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of steps")
    args = parser.parse_args()
    train, validation = common.load_fashion_mnist(args.fashion_mnist, validation=True)
    _, test = common.load_fashion_mnist(args.fashion_mnist, validation=False)
    steps = math.ceil(args.scale * STEPS_PER_STAGE)
    for network in map(NETWORKS.get, args.networks):
        print(f"{network.__name__}: {network().count_params()} weights, {3 * steps} steps")
        make_trainer = functools.partial(Trainer, network, train=train, steps_per_stage=steps)
        for name in args.optimizers:
            evaluate(name, make_trainer, validation, test)
    print(f"{time.process_time() / 60:.1f} minutes of CPU time")


if __name__ == "__main__":
    main()

"""How long `fit` takes to finish its first step."""

import argparse
import itertools
import time

import keras
import numpy as np

import tfp_bdl as bdl
from benchmarks import common
from benchmarks.small_networks import network

SIZE, BATCH_SIZE = 256, 128
MODELS = {
    "small network": (lambda: network(5), bdl.likelihoods.Normal),
    "MLP": (common.mlp, bdl.likelihoods.Categorical),
    "LeNet-5": (common.lenet5, bdl.likelihoods.Categorical),
}
# Samplers with equal settings share their compiled update. A new prior each time prevents that.
PRIORS = (bdl.priors.Normal(1 + count / 100) for count in itertools.count())
OPTIMIZERS = {
    "SGD": lambda: keras.optimizers.SGD(1e-3, momentum=0.9),
    "SGHMC": lambda: bdl.optimizers.SGHMC(1e-3, num_data=SIZE, prior=next(PRIORS)),
    "AutoSGHMC": lambda: bdl.optimizers.AutoSGHMC(num_data=SIZE, steps=1000, prior=next(PRIORS)),
}


def seconds_to_first_step(build, likelihood, optimizer):
    model, ends = build(), []
    x = np.random.default_rng(0).normal(size=(SIZE, *model.input_shape[1:])).astype("float32")
    data = bdl.batches(x, np.arange(SIZE) % 2, batch_size=BATCH_SIZE)
    timer = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    start = time.perf_counter()
    model.compile(optimizer(), likelihood())
    model.fit(data, callbacks=[timer], shuffle=False, verbose=0)
    return ends[0] - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    keras.utils.set_random_seed(0)
    for optimizer in OPTIMIZERS.values():  # These pay for starting the backend and its compiler.
        seconds_to_first_step(*MODELS["small network"], optimizer)
    for title, model in MODELS.items():
        for name, optimizer in OPTIMIZERS.items():
            seconds = np.median([seconds_to_first_step(*model, optimizer) for _ in range(rounds)])
            print(f"{title:14} {name:10} {seconds:5.2f} s")


if __name__ == "__main__":
    main()

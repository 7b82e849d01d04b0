"""On JAX, the cost of a sampler's step and of the collector. Run it with KERAS_BACKEND=jax."""

import argparse
import itertools
import sys
import time
from pathlib import Path

import jax
import keras
import numpy as np

import tfp_bdl as bdl
from benchmarks import common

STEPS = 50
NUM_DATA = 60_000
X = np.random.default_rng(0).normal(size=(128, 784)).astype("float32")
Y = np.arange(128, dtype="int32") % 10


def compiled(optimizer, **options):
    model = common.mlp()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if isinstance(optimizer, bdl.optimizers.Sampler):
        loss = bdl.likelihoods.Categorical()
    model.compile(optimizer, loss, **options)
    return model


def stepper(optimizer, steps_per_execution=1):
    """A function that takes `STEPS` steps with the function that `fit` calls, on one batch."""
    model = compiled(optimizer, steps_per_execution=steps_per_execution)
    # Of no stated size, as it stands for `NUM_DATA` examples.
    data = ((X, Y) for _ in itertools.count())
    model.fit(data, steps_per_epoch=steps_per_execution, shuffle=False, verbose=0)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = [tuple([v.value for v in group] for group in (*groups, model.metrics_variables))]
    stack = (steps_per_execution,) if steps_per_execution > 1 else ()
    batch = tuple(jax.numpy.broadcast_to(each, (*stack, *each.shape)) for each in (X, Y))

    def run():
        for _ in range(STEPS // steps_per_execution):
            logs, state[0] = model.train_function(state[0], iter([batch]))
        jax.block_until_ready(state)
        assert np.isfinite(logs["loss"])

    return run


def report(title, seconds, baseline, per):
    print(title)
    for name, values in seconds.items():
        low, ratio, high = np.quantile(values / seconds[baseline], [0.25, 0.5, 0.75])
        cost = f"{1e3 * np.median(values) / per:6.2f} ms"
        print(f"  {name:20} {cost}  {ratio:5.2f} x {baseline} (quartiles {low:.2f}, {high:.2f})")


def against_sgd(rounds):
    cycle = bdl.schedules.Cyclical(1e-3, steps_per_cycle=STEPS, exploration=0.8)
    optimizers = {
        "SGD": keras.optimizers.SGD(1e-3, momentum=0.9),
        "SGHMC, noisy": bdl.optimizers.SGHMC(1e-3, num_data=NUM_DATA),
        "SGHMC, whole cycle": bdl.optimizers.SGHMC(cycle, num_data=NUM_DATA),
        "AutoSGHMC": bdl.optimizers.AutoSGHMC(num_data=NUM_DATA, steps=STEPS * (rounds + 2)),
    }
    steppers = {name: stepper(optimizer) for name, optimizer in optimizers.items()}
    report("a step", common.time_side_by_side(steppers, rounds=rounds), "SGD", STEPS)


def against_blackjax(rounds):
    """BlackJAX runs its steps in one `scan`; `steps_per_execution` is Keras's counterpart."""
    script = Path(__file__).with_name("sampler_rivals.py")
    functions = {
        "BlackJAX SGLD": common.rival(sys.executable, script, "blackjax", STEPS),
        "SGLD": stepper(bdl.optimizers.SGLD(1e-3, num_data=NUM_DATA), STEPS),
        "SGHMC": stepper(bdl.optimizers.SGHMC(1e-3, num_data=NUM_DATA), STEPS),
    }
    report("in a loop", common.time_side_by_side(functions, rounds=rounds), "BlackJAX SGLD", STEPS)


class Stopwatch(keras.callbacks.Callback):
    """Times an epoch's steps after its first ten, up to the last one's results."""

    def on_train_batch_begin(self, batch, logs=None):
        if batch in (10, self.params["steps"] - 1):
            jax.block_until_ready(self.model.trainable_variables[0].value)
            self.seconds = time.perf_counter() - (self.seconds if batch > 10 else 0)


def collector_cost(rounds, steps=211):
    """In `fit`, between samples: the one sample is due at the last step."""
    model = compiled(bdl.optimizers.SGHMC(1e-3, num_data=128))
    data, watch = bdl.batches(X, Y, batch_size=128).repeat(), Stopwatch()
    seconds = {"fit": [], "with a collector": []}
    for _ in range(rounds + 1):
        for name, found in seconds.items():
            others = [] if name == "fit" else [bdl.callbacks.SampleCollector(every=steps)]
            model.fit(
                data, steps_per_epoch=steps, callbacks=[watch, *others], shuffle=False, verbose=0
            )
            found.append(watch.seconds)
    report("collecting", {k: np.array(v[1:]) for k, v in seconds.items()}, "fit", steps - 11)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blackjax", action="store_true", help="it must be installed")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    against_sgd(args.rounds)
    collector_cost(args.rounds)
    if args.blackjax:
        against_blackjax(args.rounds)


if __name__ == "__main__":
    main()

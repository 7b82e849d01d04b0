"""The cost of a sampler's step and of predicting, against plain Keras and other libraries."""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfp_bdl as bdl
from benchmarks import common

STEPS = 50  # Per timing, and per cycle.
NUM_DATA = 60_000


def stepper(build, optimizer, jit_compile, steps_per_execution=1):
    """A function that takes `STEPS` steps as `fit` does, on one batch of 128."""
    model = build()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if isinstance(optimizer, bdl.optimizers.Sampler):
        loss = bdl.likelihoods.Categorical()
    model.compile(optimizer, loss, jit_compile=jit_compile, steps_per_execution=steps_per_execution)
    assert model.jit_compile == jit_compile
    batch = tf.random.normal((128, *model.input_shape[1:])), tf.range(128) % 10
    iterator = iter(tf.data.Dataset.from_tensors(batch).repeat())
    model.make_train_function()

    def run():
        for _ in range(STEPS // steps_per_execution):
            logs = model.train_function(iterator)
        assert np.isfinite(logs["loss"])

    return run


def report(title, seconds, baseline, per=STEPS):
    print(title)
    for name, values in seconds.items():
        ratio = common.median_ratio(seconds, name, baseline)
        print(f"  {name:24} {1e3 * np.median(values) / per:8.2f} ms  {ratio:5.2f} x {baseline}")


def against_sgd(build, jit_compile, rounds):
    cycle = bdl.schedules.Cyclical(1e-3, steps_per_cycle=STEPS, exploration=0.8)
    optimizers = {
        "SGD": keras.optimizers.SGD(1e-3, momentum=0.9),
        "SGHMC, noisy": bdl.optimizers.SGHMC(1e-3, num_data=NUM_DATA),
        "SGHMC, whole cycle": bdl.optimizers.SGHMC(cycle, num_data=NUM_DATA),
        "AutoSGHMC": bdl.optimizers.AutoSGHMC(num_data=NUM_DATA, steps=STEPS * (rounds + 1)),
    }
    steppers = {name: stepper(build, o, jit_compile) for name, o in optimizers.items()}
    title = f"{build.__name__}, {'XLA' if jit_compile else 'graph mode'}"
    report(title, common.time_side_by_side(steppers, rounds=rounds), "SGD")


def against_rivals(python, rounds):
    # BlackJAX runs its steps in one `scan`; `steps_per_execution` is Keras's counterpart.
    for sampler, library in (
        (bdl.optimizers.SGLD, "blackjax"),
        (bdl.optimizers.SGHMC, "posteriors"),
    ):
        ours = stepper(common.mlp, sampler(1e-3, num_data=NUM_DATA), True, STEPS)
        theirs = common.rival(python, Path(__file__).with_name("sampler_rivals.py"), library, STEPS)
        functions = {sampler.__name__: ours, library: theirs}
        report("mlp, XLA", common.time_side_by_side(functions, rounds=rounds), sampler.__name__)


def prediction(rounds, draws=10):
    x, y = np.random.default_rng(0).normal(size=(10_000, 784)).astype("float32"), np.zeros(10_000)
    model, collector = common.mlp(), bdl.callbacks.SampleCollector(every=1)
    model.compile(bdl.optimizers.SGLD(1e-3, num_data=10_000), bdl.likelihoods.Categorical())
    data = bdl.batches(x, y, batch_size=10_000 // draws)
    model.fit(data, callbacks=[collector], shuffle=False, verbose=0)
    forward, batches = (
        tf.function(model),
        [tf.constant(x[i : i + 256]) for i in range(0, len(x), 256)],
    )
    functions = {
        "bare tf.function": lambda: [[forward(b).numpy() for b in batches] for _ in range(draws)],
        "model.predict": lambda: [model.predict(x, 256, verbose=0) for _ in range(draws)],
        "Posterior.predict": lambda: collector.posterior.predict(x, verbose=0).mean(),
    }
    seconds = common.time_side_by_side(functions, rounds=rounds)
    report(f"predicting 10,000 examples, per draw of {draws}", seconds, "bare tf.function", draws)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rivals", help="the Python of an environment with blackjax and posteriors"
    )
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only-mlp", action="store_true")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    for jit_compile in (True, False):
        against_sgd(common.mlp, jit_compile, args.rounds)
    if args.only_mlp:
        return
    for jit_compile in (True, False):
        against_sgd(common.lenet5, jit_compile, max(1, args.rounds // 5))
    prediction(max(1, args.rounds // 5))
    if args.rivals:
        against_rivals(args.rivals, args.rounds)


if __name__ == "__main__":
    main()

"""A step of a small network at batch 128: in `sample`, in a loop written by hand, and in `fit`.

Each is the CPU time that a longer run adds, so compiling does not count; it is shown beside.
"""

import argparse
import time

import keras
import numpy as np
import tensorflow as tf

import tfp_bdl as bdl
from benchmarks import common
from benchmarks.small_networks import network
from tfp_bdl._backend import noise

SIZE, FEATURES, BATCH_SIZE = 1280, 5, 128
PER_EPOCH = SIZE // BATCH_SIZE
X = np.random.default_rng(0).normal(size=(SIZE, FEATURES)).astype("float32")
Y = np.sin(X.sum(axis=1)) + 0.1 * np.random.default_rng(1).normal(size=SIZE).astype("float32")


def one_call(steps):
    options = {"chains": 1, "epochs": steps // PER_EPOCH, "batch_size": BATCH_SIZE, "verbose": 0}
    bdl.sample(network(FEATURES), X, Y, likelihood=bdl.likelihoods.Normal(), **options)


def by_hand(steps):
    """Plain SGHMC with one step size, on one vector of weights, in one XLA loop."""
    initial = network(FEATURES).get_weights()

    def loss(vector, rows):
        parts, h = tf.split(vector, [w.size for w in initial]), tf.gather(X, rows)
        for layer in range(0, len(parts), 2):
            h = h @ tf.reshape(parts[layer], initial[layer].shape) + parts[layer + 1]
            h = tf.nn.gelu(h) if layer < len(parts) - 2 else h
        scale = tf.nn.softplus(h[:, 1])
        return tf.reduce_mean(
            ((tf.gather(Y, rows) - h[:, 0]) / scale) ** 2 / 2 + tf.math.log(scale)
        )

    @tf.function(jit_compile=True)
    def run(vector, batches):
        velocity = tf.zeros_like(vector)
        for step in tf.range(tf.shape(batches)[0]):
            with tf.GradientTape() as tape:
                tape.watch(vector)
                value = loss(vector, batches[step])
            gradient = tape.gradient(value, vector) + vector / SIZE
            # TensorFlow's own normal draws would double this step's time.
            draw = noise.normal(vector.shape, noise.make_key(0, "by hand"), step)
            velocity = 0.98 * velocity - 1e-4 * gradient + (4e-6 / SIZE) ** 0.5 * draw
            vector += velocity
        return vector

    orders = np.tile(np.arange(SIZE, dtype="int32"), (steps // PER_EPOCH, 1))
    batches = np.random.default_rng(0).permuted(orders, axis=1).reshape(-1, BATCH_SIZE)
    assert np.isfinite(run(np.concatenate([w.ravel() for w in initial]), batches)).all()


def through_fit(steps):
    model = network(FEATURES)
    model.compile(bdl.optimizers.AutoSGHMC(num_data=SIZE, steps=steps), bdl.likelihoods.Normal())
    data, collector = (
        bdl.batches(X, Y, batch_size=BATCH_SIZE).repeat(),
        bdl.callbacks.SampleCollector(),
    )
    model.fit(data, steps_per_epoch=steps, callbacks=[collector], shuffle=False, verbose=0)


def cost(run, steps):
    clock = time.process_time()
    run(steps)
    return time.process_time() - clock


def a_pass():
    stock = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(SIZE).batch(BATCH_SIZE)
    ours = bdl.batches(X, Y, batch_size=BATCH_SIZE)
    seconds = common.time_side_by_side({"stock": lambda: list(stock), "ours": lambda: list(ours)})
    ratio = common.median_ratio(seconds, "ours", "stock")
    print(
        f"a pass of bdl.batches: {1e3 * np.median(seconds['ours']):.0f} ms, {ratio:.1f} x tf.data's"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, short = parser.parse_args().rounds, 2000
    keras.utils.set_random_seed(0)
    one_call(short)  # It pays for starting TensorFlow.
    runs = {"by hand": (by_hand, 60_000), "sample": (one_call, 60_000), "fit": (through_fit, 3000)}
    per_step, fixed = ({name: [] for name in runs} for _ in range(2))
    for _ in range(rounds):
        for name, (run, more) in runs.items():
            first = cost(run, short)
            per_step[name].append((cost(run, short + more) - first) / more)
            fixed[name].append(first - short * per_step[name][-1])
    per_step = {name: np.array(values) for name, values in per_step.items()}
    for name, values in per_step.items():
        ratio = common.median_ratio(per_step, name, "by hand")
        step, start = 1e3 * np.median(values), np.median(fixed[name])
        print(f"{name:8} {step:.3f} ms a step, {ratio:.2f} x by hand; {start:.1f} s to start")
    a_pass()


if __name__ == "__main__":
    main()

"""What it costs to predict one example, to summarise many, and to run a frozen ResNet-18.

`--only predict` uses nothing that the first release lacks, so it can be run on that too.
"""

import argparse
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
from scipy import special
from tensorflow_probability import distributions as tfd

import tfp_bdl as bdl
from benchmarks import common

DRAWS, FEATURES, CALLS = 20, 8, 100


def scattered(model, likelihood, draws):
    rng = np.random.default_rng(0)
    states = [rng.normal(v.numpy(), 0.05, (draws, *v.shape)) for v in model.trainable_weights]
    return bdl.Posterior.from_chain(model, states, likelihood=likelihood)


def network():
    layers = [keras.layers.Dense(50, "relu"), keras.layers.Dense(1), bdl.layers.LearnedScale(0.3)]
    return keras.Sequential([keras.Input((FEATURES,)), *layers])


def moments(outputs):
    """The mixture's mean and standard deviation, from `[draws, examples, 2]`."""
    means, scales = outputs[..., :1], keras.ops.softplus(outputs[..., 1:])
    variance = keras.ops.var(means, 0) + keras.ops.mean(scales**2, 0)
    return {"mean": keras.ops.mean(means, 0), "stddev": keras.ops.sqrt(variance)}


def stacked_copies(posterior):
    """A copy of the network for each draw, in one Keras model."""
    inputs, copies = keras.Input((FEATURES,)), [network() for _ in range(len(posterior))]
    for index, copy in enumerate(copies):
        copy.set_weights(posterior.get_weights(index))
    return keras.Model(inputs, moments(keras.ops.stack([copy(inputs) for copy in copies])))


def batched_by_hand(posterior):
    """This one architecture, written again with an axis of draws."""
    weights = zip(*map(posterior.get_weights, range(len(posterior))), strict=True)
    w1, b1, w2, b2, raw = map(np.stack, weights)

    def outputs(x):
        means = tf.nn.relu(tf.einsum("ni,dij->dnj", x, w1) + b1[:, None]) @ w2 + b2[:, None]
        return tf.concat([means, raw[:, None] + tf.zeros_like(means)], -1)

    inputs = keras.Input((FEATURES,))
    return keras.Model(
        inputs, moments(keras.layers.Lambda(outputs, output_shape=(None, 2))(inputs))
    )


def exported(model, x):
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        loaded = tf.saved_model.load(folder)
    return lambda: loaded.serve(x)["mean"].numpy()


def report(functions, baseline, calls=CALLS, rounds=15):
    def repeated(function):
        return lambda: [function() for _ in range(calls)]

    timed = {name: repeated(function) for name, function in functions.items()}
    seconds = common.time_side_by_side(timed, rounds=rounds)
    for name, each in seconds.items():
        ratio = common.median_ratio(seconds, name, baseline)
        print(f"{name:44}{np.median(each) / calls * 1e3:10.2f} ms{ratio:8.2f} x", flush=True)


def saved_model():
    posterior, x = scattered(network(), bdl.likelihoods.Normal(), DRAWS), tf.ones([1, FEATURES])
    robust = posterior.with_likelihood(bdl.likelihoods.StudentT())
    functions = {
        "stacked copies: mean, stddev": exported(stacked_copies(posterior), x),
        "batched by hand: mean, stddev": exported(batched_by_hand(posterior), x),
        "as_model, Normal: all six": exported(posterior.as_model(), x),
        "as_model, StudentT: all six": exported(robust.as_model(), x),
    }
    np.testing.assert_allclose(
        np.ptp([function() for function in functions.values()]), 0, atol=1e-5
    )
    report(functions, "stacked copies: mean, stddev")


def predict():
    posterior, x = (
        scattered(network(), bdl.likelihoods.Normal(), DRAWS),
        np.ones((1, FEATURES), "f"),
    )
    robust = posterior.with_likelihood(bdl.likelihoods.StudentT())
    functions = {
        "predict().mean()": lambda: posterior.predict(x).mean(),
        "predict().interval(), Normal": lambda: posterior.predict(x).interval(),
        "predict().interval(), StudentT": lambda: robust.predict(x).interval(),
    }
    report(functions, "predict().mean()", calls=5, rounds=9)


def table():
    """A large posterior of the kind that the regressor makes: 400 draws of 5 components."""
    hidden = [keras.layers.Dense(50, "relu"), keras.layers.Dense(15)]
    model = keras.Sequential([keras.Input((FEATURES,)), *hidden])
    posterior = scattered(model, bdl.likelihoods.NormalMixture(), 400)
    x = np.random.default_rng(0).normal(size=(10_000, FEATURES)).astype("float32")
    served = exported(posterior.as_model(), tf.constant(x[:1]))
    report({"as_model, NormalMixture: all six": served}, "as_model, NormalMixture: all six")
    prediction = posterior.predict(x, verbose=0)
    y = prediction.sample(1, seed=0)[0]
    for name, function in {
        "stddev()": prediction.stddev,
        "interval()": prediction.interval,
        "metrics.crps": lambda: bdl.metrics.crps(prediction, y),
    }.items():
        print(f"10,000 rows, {name:31}{cpu_seconds(function)[0]:10.2f} CPU s", flush=True)


def cpu_seconds(function):
    start, result = time.process_time(), function()
    return time.process_time() - start, result


class TwoPeaks(bdl.likelihoods.Likelihood):
    def distribution(self, outputs):
        means, raw, logits = tf.split(outputs, 3, -1)
        normals = tfd.Normal(means, tf.nn.softplus(raw))
        return tfd.MixtureSameFamily(tfd.Categorical(logits), normals)


def bisected(outputs, level):
    """A quantile of `TwoPeaks`, by 40 steps of bisection in NumPy."""
    means, raw, logits = np.split(outputs, 3, -1)
    shares, scales = special.softmax(logits, -1), np.logaddexp(0, raw)
    low, high = np.outer([-5, 5], np.ones(outputs.shape[1]))
    for _ in range(40):
        middle = (low + high) / 2
        cdf = np.sum(shares * special.ndtr((middle[:, None] - means) / scales), -1).mean(0)
        low, high = np.where(cdf < level, [middle, high], [low, middle])
    return low


def own_likelihood():
    centre = [-1, 1, -2.25, -2.25, 0, 0.85]
    outputs = np.random.default_rng(0).normal(centre, 0.03, (200, 300, 6)).astype("float32")
    prediction = bdl.Prediction(outputs, TwoPeaks())
    prediction[:2].interval()  # TFP imports its modules on first use.
    ours, found = cpu_seconds(prediction.interval)
    plain, expected = cpu_seconds(lambda: [bisected(outputs, level) for level in (0.05, 0.95)])
    np.testing.assert_allclose(found, expected, atol=1e-4)
    print(f"interval: {ours:.2f} CPU s; bisection: {plain:.2f}; {ours / plain:.1f} x (target: 10)")


def backbone():
    model = common.resnet18_with_head(224)
    posterior = scattered(model, bdl.likelihoods.Categorical(), 100)
    served, x = posterior.as_model(), np.random.default_rng(0).normal(size=(64, 224, 224, 3))
    x, options = x.astype("float32"), {"batch_size": 32, "verbose": 0}
    traced = tf.function(model)
    functions = {
        "ResNet-18: a tf.function": lambda: [traced(batch).numpy() for batch in np.split(x, 2)],
        "ResNet-18: model.predict": lambda: model.predict(x, **options),
        "100 heads: posterior.predict().mean()": lambda: posterior.predict(x, **options).mean(),
        "100 heads: as_model().predict": lambda: served.predict(x, **options),
    }
    report(functions, "ResNet-18: a tf.function", calls=1, rounds=7)


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (saved_model, predict, table, own_likelihood, backbone)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()

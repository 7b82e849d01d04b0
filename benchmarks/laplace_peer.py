"""`laplace` beside laplace-torch, on the same weights and data; and beside a pass of the model.

laplace-torch gives a bias a Kronecker block of its own, where ours is a row of its layer's. So
Kronecker factors are compared with and without biases.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import tfp_bdl as bdl
from benchmarks import common

SCALE, NOISE = 0.1, 0.3
CASES = [
    ("LeNet-5", "last", "full", True),
    ("LeNet-5", "last", "diagonal", True),
    ("LeNet-5", "last", "kronecker", False),
    ("LeNet-5", "last", "kronecker", True),
    ("LeNet-5", "all", "kronecker", False),
    ("regression", "all", "full", True),
]


def trained(name, has_bias, images):
    """A compiled model, its training data, and 1,000 test inputs."""
    keras.utils.set_random_seed(0)
    if name == "LeNet-5":
        (x, y), (x_test, _) = images
        model, likelihood = common.lenet5(), bdl.likelihoods.Categorical()
    else:
        rng = np.random.default_rng(0)
        x, x_test = rng.normal(size=(2, 10_000, 8)).astype("float32")
        y = rng.normal(np.sin(x[:, :1]) * x[:, 1:2], NOISE).astype("float32")
        layers = [keras.Input((8,)), keras.layers.Dense(50, "relu"), keras.layers.Dense(1)]
        model, likelihood = keras.Sequential(layers), bdl.likelihoods.Normal(NOISE)

    def rebuilt(layer):
        return layer.from_config(
            layer.get_config() | ({"use_bias": has_bias} if layer.weights else {})
        )

    model, train = keras.models.clone_model(model, clone_function=rebuilt), (x[:10_000], y[:10_000])
    model.compile("adam", likelihood)
    model.fit(*train, batch_size=128, epochs=3, verbose=0)
    return model, train, x_test[:1000]


def compare(python, case, images):
    name, layers, curvature, has_bias = case
    model, (x, y), x_test = trained(name, has_bias, images)
    is_large = (name, layers) == ("LeNet-5", "all")
    x_test = x_test[:100] if is_large else x_test  # laplace-torch would take many minutes.
    options = {
        "layers": layers,
        "curvature": curvature,
        "prior": bdl.priors.Normal(SCALE),
        "verbose": 0,
    }
    times = [time.perf_counter()]
    posterior = bdl.laplace(model, x, y, **options)
    for _ in range(2):
        times.append(time.perf_counter())
        posterior.predict(x_test, verbose=0).mean()
    ours = np.diff([*times, time.perf_counter()])
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder, "problem.npz"), Path(__file__).with_name("laplace_rival.py")
        np.savez(path, *model.get_weights(), x=x, y=y, x_test=x_test, scale=SCALE, noise=NOISE)
        printed = subprocess.check_output([python, script, path, layers, curvature])
    evidence, variances, theirs = json.loads(printed)
    draws = 10_000 if is_large else 100_000
    many = bdl.laplace(model, x, y, num_draws=draws, **options).predict_draws(
        x_test[:20], verbose=0
    )
    ratios = many.var(axis=0, dtype="float64") / variances
    print(
        f"{name}, {layers}, {curvature}{'' if has_bias else ', no bias'}: "
        f"log evidence {posterior.settings['log_evidence']:.2f} and {evidence:.2f}; "
        f"variances' ratio {ratios.mean():.4f} +- {ratios.std():.4f} "
        f"(draws alone: {(2 / draws) ** 0.5:.4f}); "
        f"seconds to fit, predict and predict again {ours.round(2)} and {np.round(theirs, 2)}",
        flush=True,
    )


def cost(name, model, x, y, batch_size):
    model.compile("adam", bdl.likelihoods.Categorical())
    options = {"batch_size": batch_size, "verbose": 0}
    plain = {"prior": bdl.priors.Normal(), **options}  # Its spread is not searched for.
    functions = {
        "predict": lambda: model.predict(x, **options),
        "auto": lambda: bdl.laplace(model, x, y, **plain),
        "kronecker": lambda: bdl.laplace(model, x, y, curvature="kronecker", **plain),
    }
    seconds = common.time_side_by_side(functions, rounds=3)
    ratios = {key: round(common.median_ratio(seconds, key, "predict"), 2) for key in functions}
    print(
        f"{name}: a pass takes {np.median(seconds['predict']):.1f} s; in passes, {ratios}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="one that has laplace-torch; without it, only the cost")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    common.add_fashion_mnist_argument(parser)
    args = parser.parse_args()
    images = common.load_fashion_mnist(args.fashion_mnist, validation=False)
    for number in args.cases if args.python else ():
        compare(args.python, CASES[number], images)
    if not args.python:
        x, y = images[0]
        cost("LeNet-5, 60,000 images", trained("LeNet-5", True, images)[0], x, y, 128)
        colours = keras.ops.image.resize(x[:1000], (112, 112)).numpy().repeat(3, axis=-1)
        cost("ResNet-18, 1,000 images", common.resnet18_with_head(112), colours, y[:1000], 32)


if __name__ == "__main__":
    main()

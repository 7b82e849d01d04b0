"""Uncertainty for a network that is trained already, on Fashion-MNIST against MNIST's digits.

`resnet18` trains a head on 1,000 images, over ImageNet's frozen ResNet-18, whose features are
computed once. `lenet5` trains all of LeNet-5 on 55,000. What has a setting, the network included,
has it chosen on validation images.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np

import tfp_bdl as bdl
from benchmarks import common, comparison

LIKELIHOOD = bdl.likelihoods.Categorical()
SIZE = 112


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def point(model):
    return bdl.Posterior.from_model(model, num_draws=1)


def best(candidates, validation, posterior_of=lambda each: each):
    scores = {
        key: posterior_of(each).evaluate(*validation, verbose=0)["nll"]
        for key, each in candidates.items()
    }
    print("  validation NLL by setting:", {key: round(score, 4) for key, score in scores.items()})
    return candidates[min(scores, key=scores.get)]


def fit(model, optimizer, train, epochs, *callbacks):
    model.compile(optimizer, LIKELIHOOD, steps_per_execution=8)
    data = bdl.batches(*train, batch_size=128)
    model.fit(data, epochs=epochs, callbacks=list(callbacks), shuffle=False, verbose=0)
    return model


def copy_of(model):
    copy = keras.Sequential.from_config(model.get_config())
    copy.set_weights(model.get_weights())
    return copy


def resnet_features(images, cache):
    """The images are as `common.standardize` gives them."""
    if not cache.exists():
        grey = keras.Input((28, 28, 1))
        pixels = keras.layers.Resizing(SIZE, SIZE)(grey) * 0.353 + 0.286
        colours = (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
        backbone, pooling, _ = common.resnet18_with_head(SIZE).layers
        model = keras.Model(grey, pooling(backbone(colours)))
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache, model.predict(images, batch_size=50, verbose=0))
    return np.load(cache)


def resnet18(args, train, test, digits):
    (x, y), cache = train, args.output / "features.npy"
    features = resnet_features(np.concatenate([x[:1500], test[0], digits]), cache)
    *parts, digits = np.split(features, [1000, 1500, 1500 + len(test[0])])
    train, validation, test = zip(parts, (y[:1000], y[1000:1500], test[1]), strict=True)

    def head(decay):
        model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(10)])
        rate = keras.optimizers.schedules.CosineDecay(0.01, 800)
        return fit(model, keras.optimizers.AdamW(rate, weight_decay=decay), train, 100)

    heads = {decay: timed(head, decay) for decay in (0.0, 0.3, 1.0, 3.0)}
    trained = best(heads, validation, lambda pair: point(pair[0]))
    return *trained, train, validation, test, digits


def lenet5(args, train, test, digits):
    validation, train = (
        [each[rows] for each in train] for rows in (slice(-5000, None), slice(-5000))
    )
    problem = comparison.Problem(*train, argparse.Namespace(epochs=20, members=1))
    trained = timed(problem.fit, common.lenet5(), problem.momentum_sgd(problem.cosine(0.04)))
    return *trained, train, validation, test, digits


def methods(model, train, validation):
    """Each gives a posterior and its CPU seconds."""
    is_deep = len(model.layers) > 1
    epochs, every = (5, 104) if is_deep else (50, None)

    def swag(rate):
        callback = bdl.callbacks.SWAG(every=every)
        fit(copy_of(model), keras.optimizers.SGD(rate, momentum=0.9), train, epochs, callback)
        return callback.posterior()

    def sampled_head():
        """Sampled on the features, and then put back on the body."""
        *body, last = copy_of(model).layers
        head = keras.Sequential([keras.Input(last.kernel.shape[:1]), last])
        if not body:
            return bdl.sample(head, *train, likelihood=LIKELIHOOD, verbose=0)
        body = keras.Sequential([keras.Input((28, 28, 1)), *body])
        features, body.trainable = body.predict(train[0], batch_size=256, verbose=0), False
        found = bdl.sample(head, features, train[1], likelihood=LIKELIHOOD, verbose=0)
        states = list(map(np.stack, zip(*map(found.get_weights, range(len(found))), strict=True)))
        whole = keras.Sequential([keras.Input((28, 28, 1)), body, head])
        return bdl.Posterior.from_chain(whole, states, likelihood=LIKELIHOOD)

    def laplace(**options):
        return timed(lambda: bdl.laplace(model, *train, seed=0, verbose=0, **options))

    yield "temperature scaling", timed(bdl.diagnostics.scale_temperature, point(model), *validation)
    for layers in ("last", "all") if is_deep else ("last",):
        yield f"Laplace, {layers}", (found := laplace(layers=layers))
        prior = bdl.priors.Normal(found[0].settings["prior_scale"])
        yield f"Laplace, {layers}, not narrowed", laplace(layers=layers, prior=prior)
    yield "Laplace, last, with validation_data", laplace(validation_data=validation)
    rates = (0.003, 0.01, 0.03) if is_deep else (0.003, 0.01, 0.03, 0.1)
    yield (
        "SWAG",
        best({rate: timed(swag, rate) for rate in rates}, validation, lambda pair: pair[0]),
    )
    yield "sampled head", timed(sampled_head)


def main():
    networks = {each.__name__: each for each in (resnet18, lenet5)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=networks)
    parser.add_argument("--output", type=Path, default=Path("build/pretrained"))
    common.add_fashion_mnist_argument(parser)
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    data = common.load_fashion_mnist(args.fashion_mnist, validation=False)
    prepared = networks[args.network](args, *data, common.load_digits())
    model, seconds, train, validation, test, digits = prepared
    comparison.report("the network", point(model), seconds, test, digits)
    for name, (posterior, seconds) in methods(model, train, validation):
        comparison.report(name, posterior, seconds, test, digits)
        print("  ", {k: v for k, v in posterior.settings.items() if k != "weights"})


if __name__ == "__main__":
    main()

"""Every method on Fashion-MNIST with LeNet-5, and against MNIST's digits as unfamiliar inputs.

Each run is saved in the output folder and is not repeated, so methods can be added one at a time.
With --validation it trains on 50,000 images and scores on the other 10,000, for choosing settings.
"""

import argparse
import json
import math
import time
from pathlib import Path

import keras

import tfp_bdl as bdl
from benchmarks import common

BATCH_SIZE = 128
DRAWS = 16


class Problem:
    def __init__(self, x, y, args):
        self.x, self.y, self.epochs, self.chains = x, y, args.epochs, args.members
        self.data = bdl.batches(x, y, batch_size=BATCH_SIZE)
        self.steps = self.epochs * len(self.data)

    def fit(self, model, optimizer, *callbacks):
        model.compile(optimizer, bdl.likelihoods.Categorical())
        options = {"epochs": self.epochs, "shuffle": False, "verbose": 0}
        model.fit(self.data, callbacks=list(callbacks), **options)
        return model

    def collect(self, optimizer, samples_per_cycle=4):
        collector = bdl.callbacks.SampleCollector(samples_per_cycle=samples_per_cycle)
        self.fit(common.lenet5(), optimizer, collector)
        return collector.posterior

    def cosine(self, peak):
        return keras.optimizers.schedules.CosineDecay(peak, self.steps)

    def cycles(self, peak, count=4):
        return bdl.schedules.Cyclical(peak, steps_per_cycle=self.steps // count, exploration=0.7)

    def momentum_sgd(self, schedule, prior_scale=0.1):
        # Keras's decay bypasses the momentum, so it is ten times the matching L2 coefficient.
        decay = 10 / (prior_scale**2 * len(self.x))
        return keras.optimizers.SGD(schedule, momentum=0.9, weight_decay=decay)


def sgd(problem):
    model = problem.fit(common.lenet5(), problem.momentum_sgd(problem.cosine(0.04)))
    return bdl.Posterior.from_model(model, num_draws=1)


def vsgd(problem):
    optimizer = bdl.optimizers.VSGD(problem.cosine(0.01), max_variance_ratio=None, weight_decay=0.1)
    return bdl.Posterior.from_model(problem.fit(common.lenet5(), optimizer), num_draws=1)


def snapshots(problem):
    return problem.collect(problem.momentum_sgd(problem.cycles(0.04)), samples_per_cycle=1)


def dropout(problem):
    """On the inputs of the last two layers."""
    *body, hidden, last = common.lenet5().layers
    tail = [keras.layers.Dropout(0.2), hidden, keras.layers.Dropout(0.2), last]
    model = keras.Sequential([keras.Input((28, 28, 1)), *body, *tail])
    problem.fit(model, problem.momentum_sgd(problem.cosine(0.04)))
    return bdl.Posterior.from_model(model, num_draws=DRAWS)


def cyclical(problem):
    options = {"num_data": len(problem.x), "prior": bdl.priors.Normal(0.15), "temperature": 0.1}
    return problem.collect(bdl.optimizers.SGHMC(problem.cycles(0.04), **options))


def one_call(problem):
    options = {"chains": problem.chains, "epochs": problem.epochs, "verbose": 0}
    likelihood = bdl.likelihoods.Categorical()
    return bdl.sample(common.lenet5, problem.x, problem.y, likelihood=likelihood, **options)


def mean_field(problem):
    model = bdl.to_mean_field(
        common.lenet5(), num_data=len(problem.x), prior=bdl.priors.Normal(0.3)
    )
    start = bdl.callbacks.IBLM(problem.x, problem.y, verbose=0)
    annealing = bdl.callbacks.KLAnnealing(problem.steps // 2, final=0.3)
    problem.fit(model, keras.optimizers.Adam(problem.cosine(3e-3)), start, annealing)
    return bdl.Posterior.from_model(model, num_draws=DRAWS)


METHODS = {
    "sgd": sgd,
    "vsgd": vsgd,
    "snapshots": snapshots,
    "dropout": dropout,
    "csghmc": cyclical,
    "sample": one_call,
    "mean_field": mean_field,
}


def train(name, seed, args, x, y):
    """A run's posterior and CPU seconds."""
    size = f"{args.members}x{args.epochs}" if name == "sample" else args.epochs
    folder = args.output / f"{name}-{size}-{seed}{'-validation' * args.validation}"
    cost = folder.with_suffix(".json")
    if not cost.exists():
        keras.utils.set_random_seed(seed)
        clock = time.process_time()
        posterior = METHODS[name](Problem(x, y, args))
        seconds = time.process_time() - clock
        posterior.save(folder, overwrite=True)
        cost.write_text(json.dumps(seconds))
    return bdl.Posterior.load(folder), json.loads(cost.read_text())


def run(name, args, x, y):
    if name != "ensemble":
        return train(name, 0, args, x, y)
    members, seconds = zip(*(train("sgd", s, args, x, y) for s in range(args.members)), strict=True)
    return bdl.Posterior.merge(members), sum(seconds)


def report(name, posterior, seconds, held_out, digits):
    (x, y), metrics = held_out, bdl.metrics
    familiar, unfamiliar = (posterior.predict(images, verbose=0) for images in (x, digits))
    by_entropy, by_information = (
        metrics.ood_auroc(familiar, unfamiliar, score) for score in ("entropy", "epistemic")
    )
    print(
        f"{name:10} {len(posterior):3} draws, accuracy {metrics.accuracy(familiar, y):.4f}, "
        f"NLL {metrics.nll(familiar, y):.4f}, ECE {metrics.calibration_error(familiar, y):.4f}, "
        f"AUROC {by_entropy:.3f} / {by_information:.3f}, {seconds:.0f} CPU seconds",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+", choices=[*METHODS, "ensemble"])
    parser.add_argument("--also", type=Path, help="a saved posterior to score as well")
    parser.add_argument("--epochs", type=int, default=20, help="of each member or chain")
    parser.add_argument("--members", type=int, default=10, help="or chains")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("build/comparison"))
    common.add_fashion_mnist_argument(parser)
    args = parser.parse_args()
    (x, y), held_out = common.load_fashion_mnist(args.fashion_mnist, validation=args.validation)
    args.output.mkdir(parents=True, exist_ok=True)
    digits = common.load_digits()
    for name in args.methods:
        report(name, *run(name, args, x, y), held_out, digits)
    if args.also:
        report(args.also.name, bdl.Posterior.load(args.also), math.nan, held_out, digits)


if __name__ == "__main__":
    main()

"""Checks an accelerator, and times chains, training steps and prediction on it, in eight minutes.

    python -m benchmarks.accelerator airfoil.npz

It runs on JAX, and compares with BlackJAX if that is installed. The images are random, since only
time is measured. Each part has a share of the time, and skips what would not end within it. The
exit status counts the wrong results and the errors; a missed target is only printed.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import math
import os
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.flatten_util import ravel_pytree

import tfp_bdl as bdl
from benchmarks import common, small_networks
from examples import check_device
from examples.recipes import networks

NORMAL, CATEGORICAL = bdl.likelihoods.Normal(), bdl.likelihoods.Categorical()
CLASSES, KEPT_DRAWS, FRICTION, STEP_SIZE, BLACKJAX_STEPS = 10, 100, 0.02, 1e-9, 10


@dataclasses.dataclass(frozen=True)
class Sizes:
    methods: tuple[str, ...] = tuple(check_device.METHODS)
    many: int = 64  # The targets compare 1 chain with so many. More chains take fewer steps.
    chains: tuple[int, ...] = (1, 64, 512, 8, 256, 16, 4)
    short_run: int = 2000
    long_run: int = 40_000
    warms_up: bool = True
    resnet: networks.Size = dataclasses.field(default_factory=networks.Size)
    image: tuple[int, ...] = (32, 32, 3)
    batch: int = 128
    steps_per_epoch: int = 40
    seconds_of_sampling: float = 20.0  # ResNet's two runs differ by so long at SGD's pace.
    resnet_draws: int = 16
    airfoil_draws: int = 1600
    rounds: int = 5


SMALL = Sizes(
    methods=("laplace",),
    many=2,
    chains=(1, 2),
    short_run=40,
    long_run=80,
    warms_up=False,
    resnet=networks.Size(width=1 / 32, max_blocks=0),
    image=(4, 4, 3),
    batch=4,
    steps_per_epoch=4,
    seconds_of_sampling=0.0,
    resnet_draws=2,
    airfoil_draws=4,
    rounds=1,
)


class Report:
    """Runs the measurements that there is time for, and keeps their figures for the targets."""

    def __init__(self, sizes):
        self.sizes, self.began, self.deadline = sizes, time.monotonic(), math.inf
        self.figures, self.durations, self.skipped, self.failures = {}, {}, [], 0

    def measure(self, name, action, expected=0.0):
        """`action` returns its figures by name, and `expected` is how long it may take."""
        start = time.monotonic()
        if start + expected > self.deadline:
            self.skipped.append(name)
            print(f"{name:34}skipped, for lack of time", flush=True)
            return
        try:
            figures = action()
        except Exception:  # The other measurements are still worth having.
            self.failures += 1
            print(f"{name:34}FAILED\n{traceback.format_exc()}", flush=True)
            return
        self.durations[name] = time.monotonic() - start
        self.figures |= {(name, kind): seconds for kind, seconds in figures.items()}
        if figures:
            cells = (f"{kind} {describe(seconds)}" for kind, seconds in figures.items())
            print(f"{name:34}{', '.join(cells)}", flush=True)

    def conclude(self):
        many, one = f"sample, chains={self.sizes.many}", "sample, chains=1"
        by_hand = f"by hand, chains={self.sizes.many}"
        targets = [
            *(((many, kind), (one, kind), 2.0) for kind in ("step", "call")),
            *(((many, kind), (by_hand, kind), 1.2) for kind in ("step", "call")),
            (("ResNet-18, sample", "step"), ("ResNet-18, SGD", "step"), 1.15),
            *(((name, "predict"), (name, "bare passes"), 1.1) for name in ("ResNet-18", "airfoil")),
        ]
        print(f"\nThe targets for a GPU, measured on {jax.devices()[0].device_kind}")
        for ours, theirs, most in targets:
            title = f"{' '.join(ours)} / {' '.join(theirs)}"
            pair = [self.figures.get(each, 0.0) for each in (ours, theirs)]
            verdict = "not measured"
            if min(pair) > 0:
                ratio = pair[0] / pair[1]
                verdict = f"{ratio:6.2f}  {'met' if ratio <= most else 'MISSED'}"
            print(f"{title:58}at most {most:<6}{verdict}")
        print(f"Skipped: {'; '.join(self.skipped) or 'nothing'}.")
        print(f"{self.failures} failed, in {time.monotonic() - self.began:.0f} s.", flush=True)


def describe(seconds):
    if seconds <= 0:
        return "lost in the noise"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def check_methods(report, _):
    """Every method against an exact posterior."""

    def check(name):
        report.failures += not check_device.check(name)
        return {}

    check_device.begin()
    for name in report.sizes.methods:
        usual = np.median(list(report.durations.values()) or 0)
        report.measure(f"check of {name}", functools.partial(check, name), usual)
    keras.distribution.set_distribution(None)


def time_chains(report, data):
    """Chains of the airfoil network, on a full batch. A step is one of all the chains."""
    sizes, (x, y) = report.sizes, data
    make = functools.partial(small_networks.network, x.shape[1])
    rivals = {"by hand": sghmc_by_hand}
    if importlib.util.find_spec("blackjax"):
        rivals["BlackJAX"] = sghmc_of_blackjax
    else:
        report.skipped.append("BlackJAX, which is not installed")

    def expected(name, count):
        """From the durations for 1 and for `many` chains, which took more and longer calls."""
        first, second = (report.durations.get(f"{name}, chains={n}", 0) for n in (1, sizes.many))
        return first + max(second - first, 0) * count / sizes.many / 2

    for count in sizes.chains:
        long = sizes.long_run // (1 if count <= sizes.many else 4)
        print(f"With chains={count}, a call takes {long:,} steps.")
        options = {"likelihood": NORMAL, "chains": count, "batch_size": len(x)}
        warms_up = sizes.warms_up and count in (1, sizes.many)
        runs = {"sample": (time_sample, make, x, y, options, sizes.short_run, long, warms_up)}
        runs |= {name: (time_loop, each, make, x, y, count, long) for name, each in rivals.items()}
        for name, run in runs.items():
            action = functools.partial(*run)
            report.measure(f"{name}, chains={count}", action, expected(name, count))


def time_sample(make, x, y, options, short, long, warms_up=False):
    """The whole call for `long` epochs, and a step by the difference from a call for `short`.

    The long call comes first, so that whatever a first call pays counts against `sample`.
    """

    def run(epochs):
        posterior = bdl.sample(make, x, y, epochs=epochs, seed=0, verbose=0, **options)
        if len(set(posterior.chains)) < options["chains"]:
            raise FloatingPointError("A chain diverged, so the time is not that of all of them.")

    if warms_up:
        run(short)
    whole, part = timed(run, long)[0], timed(run, short)[0]
    steps = (long - short) * (len(x) // options["batch_size"])
    return {"call": whole, "step": (whole - part) / steps}


def time_loop(sampler, make, x, y, count, steps):
    """One compiled loop over all the chains, each a flat vector. The call includes compiling."""
    first, unravel = ravel_pytree(make().get_weights())

    def log_density(flat, batch=(x, y)):
        *hidden, last = zip(*[iter(unravel(flat))] * 2, strict=True)
        values = batch[0]
        for kernel, bias in hidden:
            values = jax.nn.gelu(values @ kernel + bias, approximate=False)
        mean, raw_scale = jnp.split(values @ last[0] + last[1], 2, axis=1)
        fit = jax.scipy.stats.norm.logpdf(batch[1], mean, jax.nn.softplus(raw_scale))
        return fit.sum() - flat @ flat / 2

    start, advance, steps_of_one = sampler(jax.grad(log_density), (x, y))
    draws = min(KEPT_DRAWS, steps // steps_of_one)
    between = steps // steps_of_one // draws

    def run(weights, key):
        def step(states, keys):
            return jax.vmap(advance)(keys, states), None

        def draw(states, key):
            states, _ = jax.lax.scan(
                step, states, jax.random.split(key, (between, count)), unroll=2
            )
            return states, states[0]

        return jax.lax.scan(draw, jax.vmap(start)(weights), jax.random.split(key, draws))[1]

    key = jax.random.key(0)
    weights = first + 0.01 * jax.random.normal(key, (count, len(first)))
    compiling, compiled = timed(lambda: jax.jit(run).lower(weights, key).compile())
    running, kept = timed(lambda: np.asarray(compiled(weights, key)))
    if not np.isfinite(kept).all():
        raise FloatingPointError("A chain diverged.")
    return {"call": compiling + running, "step": running / (draws * between * steps_of_one)}


def sghmc_by_hand(gradient, _):
    """The first state from the weights, the update, and the steps that an update takes."""

    def advance(key, state):
        weights, velocity = state
        noise = math.sqrt(2 * FRICTION * STEP_SIZE) * jax.random.normal(key, weights.shape)
        velocity = (1 - FRICTION) * velocity + STEP_SIZE * gradient(weights) + noise
        return weights + velocity, velocity

    return lambda weights: (weights, jnp.zeros_like(weights)), advance, 1


def sghmc_of_blackjax(gradient, batch):
    import blackjax

    kernel = blackjax.sghmc(gradient, num_integration_steps=BLACKJAX_STEPS)

    def advance(key, state):
        return (kernel.step(key, state[0], batch, math.sqrt(STEP_SIZE)),)

    return lambda weights: (weights,), advance, BLACKJAX_STEPS


@contextlib.contextmanager
def in_bfloat16():
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


def images(sizes):
    rng, count = np.random.default_rng(0), sizes.batch * sizes.steps_per_epoch
    return rng.standard_normal((count, *sizes.image), "float32"), np.arange(count) % CLASSES


def resnet(sizes):
    return networks.resnet18(sizes.image, CLASSES, sizes.resnet)


@in_bfloat16()
def time_resnet(report, _):
    """A step of ResNet-18 in `mixed_bfloat16`. That of `sample` includes taking its draws."""
    sizes = report.sizes
    (x, y), make = images(sizes), functools.partial(resnet, sizes)

    def in_fit(make, optimizer):
        """The batch stays on the device, so that feeding it does not hide the step's time."""
        model, ends = make(), []
        model.compile(optimizer, CATEGORICAL)
        batch = jnp.asarray(x[: sizes.batch]), jnp.asarray(y[: sizes.batch])
        clock = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: ends.append(time.monotonic())
        )
        steps = 2 * sizes.steps_per_epoch
        options = {"epochs": 1 + sizes.rounds, "callbacks": [clock], "shuffle": False, "verbose": 0}
        model.fit((batch for _ in itertools.count()), steps_per_epoch=steps, **options)
        return {"step": np.median(np.diff(ends)) / steps}

    def in_sample():
        epoch = report.figures.get(("ResNet-18, SGD", "step"), 1.0) * sizes.steps_per_epoch
        short, more = 10, max(round(sizes.seconds_of_sampling / epoch), 10)
        options = {"likelihood": CATEGORICAL, "chains": 1, "batch_size": sizes.batch}
        return time_sample(make, x, y, options | {"temperature": 1.0}, short, short + more)

    def mean_field():
        return bdl.to_mean_field(make(), num_data=len(x))

    sgd = functools.partial(keras.optimizers.SGD, 1e-3, momentum=0.9)
    report.measure("ResNet-18, SGD", lambda: in_fit(make, sgd()))
    usual = report.durations.get("ResNet-18, SGD", 0)
    report.measure("ResNet-18, sample", in_sample, 2 * usual + sizes.seconds_of_sampling)
    for name, action in {
        "SGHMC": lambda: in_fit(make, bdl.optimizers.SGHMC(1e-3, num_data=len(x))),
        "VSGD": lambda: in_fit(make, bdl.optimizers.VSGD()),
        "mean-field layers": lambda: in_fit(mean_field, sgd()),
    }.items():
        report.measure(f"ResNet-18, {name}", action, usual)


def time_prediction(report, data):
    """`predict`, and bare passes whose weights and inputs are on the device already."""
    sizes, x = report.sizes, data[0]

    @in_bfloat16()
    def of_resnet():
        model, inputs = resnet(sizes), images(sizes)[0]
        return against_passes(model, CATEGORICAL, inputs, sizes.resnet_draws, 2 * sizes.batch)

    def of_airfoil():
        model = small_networks.network(x.shape[1])
        return against_passes(model, NORMAL, x, sizes.airfoil_draws, len(x), vectorize=True)

    def against_passes(model, likelihood, x, count, batch_size, vectorize=False):
        factors = np.linspace(0.9, 1, count, dtype="float32")
        states = [np.multiply.outer(factors, each.numpy()) for each in model.trainable_weights]
        posterior = bdl.Posterior.from_chain(model, states, likelihood=likelihood)
        others = [each.value for each in model.non_trainable_variables]
        batches = jax.device_put([x[i : i + batch_size] for i in range(0, len(x), batch_size)])

        def forward(weights, batch):
            return model.stateless_call(weights, others, batch, training=False)[0]

        run = jax.jit(jax.vmap(forward, (0, None)) if vectorize else forward)
        draws = jax.device_put(
            [states] if vectorize else list(map(list, zip(*states, strict=True)))
        )
        passes = {
            "predict": lambda: posterior.predict(x, batch_size=batch_size, verbose=0).outputs,
            "bare passes": lambda: jax.device_get([run(w, b) for w in draws for b in batches]),
        }
        seconds = common.time_side_by_side(passes, rounds=sizes.rounds)
        ours, bare = (each() for each in passes.values())
        bare = np.concatenate(bare).reshape(ours.shape)
        np.testing.assert_allclose(ours, bare, atol=0.05 * np.abs(bare).max())
        return {name: np.median(each) for name, each in seconds.items()}

    report.measure("ResNet-18", of_resnet)
    report.measure("airfoil", of_airfoil)


# Each part with its share of the time. What one leaves goes to the next.
PARTS = {
    "check": (check_methods, 0.17),
    "prediction": (time_prediction, 0.08),
    "chains": (time_chains, 0.35),
    "resnet": (time_resnet, 0.35),
}


def load(path):
    if path is None:
        rows = np.random.default_rng(0).standard_normal((1202, 6), "float32")
        return rows[:, :5], rows[:, 5:]
    data = np.load(path)
    x, y = common.split_and_standardize(data, data["test_index"], None, 0)[0]
    return x, y.reshape(-1, 1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, nargs="?", help="airfoil.npz; by default random rows")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=460, help="the limit, after the imports")
    parser.add_argument("--small", action="store_true", help="a trial, whose times mean nothing")
    args = parser.parse_args(arguments)
    if keras.backend.backend() != "jax":
        parser.error("it needs KERAS_BACKEND=jax")
    data, report = load(args.data), Report(SMALL if args.small else Sizes())
    print(f"JAX {jax.__version__} on {jax.local_device_count()} x {jax.devices()[0].device_kind}")
    if jax.local_device_count() > 1:
        print("`sample` uses all of them, and its rivals one. To compare, make only one visible.")

    def stop():
        """Nothing else can end a call that is compiling."""
        report.skipped.append("the measurement that was running at the limit, and all later ones")
        report.conclude()
        os._exit(report.failures)

    limit = threading.Timer(args.seconds, stop)
    limit.start()
    try:
        run_parts(report, data, [PARTS[name] for name in args.parts], args.seconds)
    finally:
        limit.cancel()
    report.conclude()
    return report.failures


def run_parts(report, data, parts, seconds):
    report.deadline, total = report.began, sum(share for _, share in parts)
    for part, share in parts:
        report.deadline += 0.95 * seconds * share / total
        print(f"\n{part.__doc__}", flush=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Each chain", bdl.BayesWarning)  # They are short.
            part(report, data)


if __name__ == "__main__":
    sys.exit(main())

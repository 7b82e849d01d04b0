"""Austerity against exact Metropolis-Hastings: the error of predictions, by rows read and by time.

The settings are those of Korattikara, Chen and Welling (2014), section 6.1, with Fashion-MNIST's
sneakers and ankle boots in place of MNIST's sevens and nines. Run it on one core.
"""

import time
import warnings
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from matplotlib.figure import Figure
from scipy import special

import tfp_bdl as bdl
from benchmarks.common import add_fashion_mnist_argument, load_fashion_mnist
from examples.mcmc import common

SNEAKER, ANKLE_BOOT = 7, 9
COMPONENTS, PRIOR_PRECISION, WALK_SD = 50, 10, 0.01
EXACT, VARIATES = "exact, in one pass", "0.05, control variates"
# These steps read the data about 16,000 times, or more where a curve is still falling towards the
# larger tolerances' bias. The paper's tolerances end at 0.2.
STEPS = {EXACT: 80_000, 0: 16_000, 0.01: 24_000, 0.05: 36_000, 0.1: 56_000, 0.2: 480_000}
STEPS |= {0.3: 240_000, 0.5: 360_000, VARIATES: 80_000}
QUICK_STEPS = {EXACT: 8000, 0.2: 16_000, VARIATES: 16_000}
STEPS_PER_CALL, THINNING = 200, 10


class Curve(NamedTuple):
    """A chain's cost and error so far, after each call."""

    passes: np.ndarray
    seconds: np.ndarray
    errors: np.ndarray


def load(folder):
    """The principal components of the training and test images, the former signed by class."""
    parts = []
    for x, y in load_fashion_mnist(folder, validation=False):
        is_kept = np.isin(y, (SNEAKER, ANKLE_BOOT))
        parts.append((x[is_kept].reshape(-1, 784) / np.ptp(x), y[is_kept]))
    (x, y), (x_test, _) = parts
    centre = x.mean(0)
    axes = np.linalg.eigh(np.cov(x.T))[1][:, -COMPONENTS:]
    signed = (x - centre) @ axes * np.where(y == ANKLE_BOOT, 1, -1)[:, np.newaxis]
    return tf.constant(signed, tf.float32), np.float32((x_test - centre) @ axes)


def log_prior(weights):
    return -PRIOR_PRECISION * tf.reduce_sum(tf.square(weights), -1) / 2


def log_likelihood(weights, rows):
    """XLA vectorises this on a CPU, unlike `log_sigmoid`. The margins are far from overflowing."""
    return -tf.math.log(1 + tf.exp(-tf.linalg.matvec(rows, weights)))


def log_posterior(weights, rows):
    return log_prior(weights) + tf.reduce_sum(log_likelihood(weights, rows), -1)


def reference_draws(rows, mode, steps):
    """By HMC in coordinates in which the posterior is nearly standard."""
    root = np.linalg.cholesky(mode.covariance).astype("float32")
    white, _ = common.compile_chain(
        lambda rows: tfp.mcmc.HamiltonianMonteCarlo(
            lambda white: log_posterior(mode.state + tf.linalg.matvec(root, white), rows), 0.45, 4
        ),
        steps,
        burn_in=50,
    )(tf.zeros(COMPONENTS), rows)
    return mode.state.numpy() + white @ root.T


def make_kernel(setting, rows, mode):
    walk = tfp.mcmc.random_walk_normal_fn(WALK_SD)
    if setting == EXACT:  # It keeps the state's density, so a step reads the rows once, in order.
        return tfp.mcmc.RandomWalkMetropolis(lambda weights: log_posterior(weights, rows), walk)
    options = {"batch_size": 500, "tolerance": setting}
    if setting == VARIATES:
        options = {"batch_size": 100, "tolerance": 0.05, "control_variate_state": mode.state}
    return bdl.mcmc.AusterityMetropolisHastings(
        log_prior, log_likelihood, rows, new_state_fn=walk, **options
    )


def compile_steps(kernel, size):
    """A function from a state and a seed to the thinned states, and the passes that they took."""

    @tf.function(jit_compile=True, autograph=False)
    def advance(state, seed):
        states, used = tfp.mcmc.sample_chain(
            STEPS_PER_CALL,
            state,
            kernel=kernel,
            trace_fn=lambda _, results: getattr(results, "num_data_used", tf.constant(size)),
            seed=seed,
        )
        return states[THINNING - 1 :: THINNING], tf.reduce_sum(used) / size

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "supplied `TransitionKernel` is not calibrated")
        advance(np.zeros(COMPONENTS, "float32"), tf.constant([0, 0]))  # Compiling is not timed.
    return advance


def run_chain(advance, steps, number, x_test, truth):
    """A chain from zero. Its prediction at any time is the mean over the later half so far."""
    state, calls = np.zeros(COMPONENTS, "float32"), []
    for call in range(steps // STEPS_PER_CALL):
        seed, began = tf.constant([number, call]), time.process_time()
        states, passes = map(np.asarray, advance(state, seed))
        calls.append((states, passes, time.process_time() - began))
        state = states[-1]
    states, passes, seconds = map(np.array, zip(*calls, strict=True))
    predictions = [np.zeros_like(truth), *(predict(each, x_test) for each in states)]
    sums, ends = np.cumsum(predictions, 0), np.arange(1, len(calls) + 1)
    means = (sums[ends] - sums[ends // 2]) / (ends - ends // 2)[:, np.newaxis]
    curve = Curve(passes.cumsum(), seconds.cumsum(), np.mean((means - truth) ** 2, 1))
    return curve, np.concatenate(states[len(states) // 4 :])


def predict(draws, x_test):
    return special.expit(draws @ x_test.T).mean(0, dtype="float64")


def label(setting):
    return setting if isinstance(setting, str) else f"tolerance {setting}"


def risk_at(curves, cost, budgets):
    """The chains' mean error at these budgets, and its standard error. NaN beyond a chain's end."""
    errors = [np.interp(budgets, getattr(c, cost), c.errors, np.nan, np.nan) for c in curves]
    return np.mean(errors, 0), np.std(errors, 0, ddof=1) / np.sqrt(len(errors))


def report(curves, widths):
    """Prints each setting's costs and risks, and returns its share of rows read and its width."""
    table = {}
    for setting, chains in curves.items():
        mean = Curve(*np.mean(chains, 0))
        steps = len(mean.passes) * STEPS_PER_CALL
        table[setting] = (mean.passes[-1] / steps, widths[setting])
        print(
            f"{label(setting)}: a step reads {table[setting][0]:.1%} of the rows in "
            f"{1e6 * mean.seconds[-1] / steps:.0f} us; sd / true sd {widths[setting]:.2f}; "
            f"last risk {1e6 * mean.errors[-1]:.1f}e-6"
        )
        for cost, budgets in (("passes", (300, 1000, 3000, 14_000)), ("seconds", (0.3, 1, 3, 8))):
            found = zip(budgets, *np.multiply(1e6, risk_at(chains, cost, budgets)), strict=True)
            risks = [f"{b}: {risk:.0f} +- {se:.0f}" for b, risk, se in found if np.isfinite(risk)]
            print(f"  risk in millionths, by {cost}: " + "; ".join(risks))
    return table


def draw(curves):
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    by_rows, by_time = figure.subplots(1, 2, sharey=True)
    styles = {EXACT: {"color": "black"}, VARIATES: {"color": "black", "linestyle": "--"}}
    for setting, chains in curves.items():
        mean, style = Curve(*np.mean(chains, 0)), styles.get(setting, {})
        by_rows.loglog(mean.passes, mean.errors, **style)
        by_time.loglog(mean.seconds, mean.errors, label=label(setting), **style)
    by_rows.set(xlabel="rows read, in passes over the data", ylabel="risk of the predictive mean")
    by_time.set(xlabel="seconds of CPU time")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def main(arguments=None):
    args = common.parse(__doc__, "error_against_compute", arguments, add_fashion_mnist_argument)
    steps, chains, length = (QUICK_STEPS, 2, 1000) if args.quick else (STEPS, 4, 10_000)
    rows, x_test = load(args.fashion_mnist)
    mode = bdl.mcmc.find_mode(log_prior, log_likelihood, rows, tf.zeros(COMPONENTS))
    reference = reference_draws(rows, mode, length)
    parts = [predict(part, x_test) for part in np.split(reference, 10)]
    truth = np.mean(parts, 0)
    print(f"The reference's own risk is {np.var(parts, 0, ddof=1).mean() / len(parts):.0e}")

    compiled = {each: compile_steps(make_kernel(each, rows, mode), len(rows)) for each in steps}
    curves, draws = {each: [] for each in steps}, {each: [] for each in steps}
    for number in range(chains):  # The settings take turns, so that they share the machine's load.
        for setting, advance in compiled.items():
            curve, states = run_chain(advance, steps[setting], number, x_test, truth)
            curves[setting].append(curve)
            draws[setting].extend(states)
    widths = {each: np.mean(np.std(draws[each], 0) / reference.std(0)) for each in steps}
    common.save(draw(curves), args.figure)
    return report(curves, widths)


if __name__ == "__main__":
    main()

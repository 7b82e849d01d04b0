"""How many of 25 Gaussians SGLD finds, with and without cycles (Zhang et al. 2020)."""

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import tfp_bdl as bdl
from examples.mcmc import common

AXIS = np.arange(-4, 5, 2, dtype="float32")
VARIANCE = 0.03
STEPS_PER_CYCLE = 1667
CHAINS = (1, 4, 8, 12)


def log_density(points):
    """The mixture on a grid is a product of one mixture per coordinate."""
    terms = -tf.square(points[..., tf.newaxis] - AXIS) / (2 * VARIANCE)
    return tf.reduce_sum(tf.reduce_logsumexp(terms, -1), -1)


def sample(step_size, steps, runs):
    """`[samples, runs, chains, 2]`, without the exploration stages."""
    start = np.random.default_rng(0).uniform(-10, 10, (runs, max(CHAINS), 2)).astype("float32")
    states, is_sampling = common.compile_chain(
        lambda: bdl.mcmc.StochasticGradientLangevinDynamics(log_density, step_size=step_size),
        steps,
        trace=lambda results: results.is_sampling,
    )(start)
    return states[is_sampling]


def visits(samples):
    """For one chain's `[samples, 2]`, how many lie within 0.25 of each mode."""
    nearest = np.searchsorted((AXIS[1:] + AXIS[:-1]) / 2, samples)
    is_close = np.hypot(*(samples - AXIS[nearest]).T) < 0.25
    return np.bincount(nearest[is_close] @ [len(AXIS), 1], minlength=len(AXIS) ** 2)


def modes_found(samples):
    """`[runs, chains]`: the modes in which a run's first chains have more than 100 samples."""
    counts = [list(map(visits, run)) for run in np.moveaxis(samples, 0, 2)]
    return np.sum(np.cumsum(counts, 1) > 100, -1)


def main(arguments=None):
    args = common.parse(__doc__, "gaussians", arguments)
    steps, runs = (10_000, 5) if args.quick else (50_000, 50)
    schedules = {
        "SGLD": bdl.schedules.Polynomial(0.05),
        "cSGLD": bdl.schedules.Cyclical(0.09, steps_per_cycle=STEPS_PER_CYCLE, exploration=0.25),
    }
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    panels, coverage = iter(figure.subplots(1, 4, sharey=True)), {}
    for name, schedule in schedules.items():
        samples = sample(schedule, steps, runs)
        found = modes_found(samples)
        for chains in CHAINS:
            counts = found[:, chains - 1]
            coverage[name, chains] = counts.mean()
            print(
                f"{chains} x {name:6}{counts.mean():5.2f} +- {counts.std(ddof=1) / runs**0.5:.2f} "
                f"modes; all 25 in {np.sum(counts == 25)} of {runs} runs"
            )
        for chains in (1, 4):
            axes = next(panels)
            axes.plot(*np.meshgrid(AXIS, AXIS), "+", color="0.6")
            axes.plot(*samples[::20, 0, :chains].reshape(-1, 2).T, ".", markersize=1, alpha=0.3)
            title = f"{chains} x {name}: {found[0, chains - 1]} of 25"
            axes.set(title=title, xlim=(-5.5, 5.5), ylim=(-5.5, 5.5), aspect="equal")
    common.save(figure, args.figure)
    return coverage


if __name__ == "__main__":
    main()

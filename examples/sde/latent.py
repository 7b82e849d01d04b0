"""A latent SDE learns a drift and a diffusion from noisy series, each seen at its own times."""

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import tfp_bdl as bdl
from examples.mcmc import common

DURATION, OBSERVATIONS, NOISE, BATCH_SIZE = 3.0, 12, 0.2, 16


def true_drift(t, y):
    return 1.5 * (y - y**3)


def true_diffusion(t, y):
    return 0.5 * tf.exp(0.3 * y)


def simulate(count):
    """A fine grid, the paths on it, and the times and values that are seen: `[count, 12]`."""
    grid, rng = np.linspace(0, DURATION, 601, dtype="float32"), np.random.default_rng(0)
    options = {"noise": "diagonal", "final_time": DURATION, "solution_times": grid, "seed": 0}
    solve = tf.function(
        lambda y: bdl.sde.solve(true_drift, true_diffusion, y, step_size=0.005, **options).states
    )
    paths = solve(tf.zeros([count])).numpy().T
    seen = np.sort(rng.integers(1, len(grid), (count, OBSERVATIONS)))
    values = np.take_along_axis(paths, seen, 1) + NOISE * rng.normal(size=seen.shape)
    return grid, paths, grid[seen], values.astype("float32")


def network(inputs, outputs=1):
    # With biases of zero, the drift would start as a line, and be slow to bend.
    biases = keras.initializers.RandomNormal(0, 1.5)
    hidden = keras.layers.Dense(32, "tanh", kernel_initializer="he_normal", bias_initializer=biases)
    last = keras.layers.Dense(outputs, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((inputs,)), hidden, last])


class LatentSDE(keras.Model):
    """The prior is the SDE to be learned. The posterior adds pulls to the next two observations."""

    def __init__(self):
        super().__init__()
        self.force, self.guide = network(1), network(5, 3)
        self.level, self.slope = (self.add_weight((), "zeros") for _ in range(2))
        self.built = True

    def drift(self, t, y):
        return self.force(y[:, None])[:, 0]

    def diffusion(self, t, y):
        return 0.7 * tf.exp(self.level + self.slope * y)

    def infer(self, times, values, wanted, seed):
        """One path of the posterior for each series, at the times `wanted`, and its KL."""

        def guided(t, y):
            past = tf.reduce_sum(tf.cast(times <= t, tf.int32), 1)
            ahead = tf.one_hot(past[:, None] + [0, 1], OBSERVATIONS)  # Zero past the last.
            gaps = tf.reduce_sum(ahead * (values - y[:, None])[:, None], 2)
            waits = tf.reduce_sum(ahead * (times - t)[:, None], 2)
            variance = self.diffusion(t, y)[:, None] ** 2
            pulls = gaps / (variance * waits + NOISE**2)  # Those of a Brownian bridge.
            guide = self.guide(tf.concat([y[:, None], gaps, 2 * waits], 1))
            push = tf.reduce_sum((guide[:, :2] + np.float32([1, 0])) * pulls, 1) + guide[:, 2]
            return self.drift(t, y) + variance[:, 0] * push

        results, kl = bdl.sde.solve_with_kl(
            guided,
            self.drift,
            self.diffusion,
            tf.zeros_like(values[:, 0]),
            batch_ndims=1,
            noise="diagonal",
            method="euler",
            final_time=DURATION,
            step_size=0.03,
            solution_times=wanted,
            seed=seed,
        )
        return tf.transpose(results.states), kl[-1]

    def negative_elbo(self, times, values, seed):
        # One solve stops at every series' times, and each series reads its own.
        wanted = tf.sort(tf.reshape(times, [-1]))
        paths, kl = self.infer(times, values, wanted, seed)
        rows = tf.reshape(tf.searchsorted(wanted, tf.reshape(times, [-1])), times.shape)
        errors = (values - tf.gather(paths, rows, batch_dims=1)) / NOISE
        return tf.reduce_mean(tf.reduce_sum(errors**2, 1) / 2 + kl)


def train(times, values, steps):
    model = LatentSDE()
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps))
    optimizer.build(model.trainable_weights)

    @tf.function(jit_compile=True, autograph=False)
    def train_step(times, values):
        with tf.GradientTape() as tape:
            loss = model.negative_elbo(times, values, seed=optimizer.iterations.value)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    data = tf.data.Dataset.from_tensor_slices((times, values)).shuffle(len(times), seed=0)
    losses = [train_step(*batch) for batch in data.repeat().batch(BATCH_SIZE).take(steps)]
    print(f"The loss fell from {np.mean(losses[:10]):.1f} to {np.mean(losses[-10:]):.1f} a series")
    return model


def main(arguments=None):
    args = common.parse(__doc__, "sde_latent", arguments)
    keras.utils.set_random_seed(0)
    grid, paths, times, values = simulate(2100)
    model = train(times[100:], values[100:], steps=150 if args.quick else 1500)

    copies = [np.repeat(part[:100], 50, 0) for part in (times, values)]
    draws = tf.function(lambda *seen: model.infer(*seen, grid, 0)[0], autograph=False)(*copies)
    low, high = np.quantile(np.reshape(draws, (100, 50, -1)), [0.05, 0.95], 1, method="weibull")
    coverage = np.mean((low <= paths[:100]) & (paths[:100] <= high))
    y = np.linspace(-1.3, 1.3, 53, dtype="float32")
    curves = {
        "drift": (model.drift(0, y), true_drift(0, y)),
        "diffusion": (model.diffusion(0, y), true_diffusion(0, y)),
    }
    errors = {name: np.sqrt(np.mean(np.subtract(*pair) ** 2)) for name, pair in curves.items()}
    print(f"The 90% bands of 100 new series hold {coverage:.1%} of their true paths")
    print("Root mean square errors:", *(f"{name} {error:.2f}" for name, error in errors.items()))

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    left, *others = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    for series, colour in zip(np.argsort(paths[:100, -1])[[25, 75]], ("C0", "C1"), strict=True):
        left.fill_between(grid, low[series], high[series], color=colour, alpha=0.25)
        left.plot(grid, paths[series], colour, linewidth=0.7)
        left.plot(times[series], values[series], "o", color=colour)
    left.set(title="Two new series: data, 90% band and true path", xlabel="time")
    for axes, (name, (learned, true)) in zip(others, curves.items(), strict=True):
        axes.plot(y, true, "k--", label="true")
        axes.plot(y, learned, label="learned")
        axes.set(title=f"The {name}", xlabel="state")
    others[0].legend()
    others[1].set_ylim(bottom=0)
    common.save(figure, args.figure)
    return coverage, errors


if __name__ == "__main__":
    main()

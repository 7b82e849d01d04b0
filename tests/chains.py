"""Posteriors with known answers for the kernels, and a way to run them."""

import warnings

import numpy as np

from tests.backends import tf, tfp


def run(kernel, state, steps, *, burn_in=0, thin=1, trace=None, seed=0, xla=True, results=None):
    """The states, the trace and the final results, as arrays."""

    @tf.function(jit_compile=xla, autograph=False)
    def sample(state):
        return tfp.mcmc.sample_chain(
            steps,
            state,
            previous_kernel_results=results,
            kernel=kernel,
            num_burnin_steps=burn_in,
            num_steps_between_results=thin - 1,
            trace_fn=lambda _, results: trace(results) if trace else (),
            return_final_kernel_results=True,
            seed=(0, seed),
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "supplied `TransitionKernel` is not calibrated")
        outputs = sample(tf.nest.map_structure(tf.convert_to_tensor, state))
    return tf.nest.map_structure(np.asarray, outputs)


class Regression:
    """Linear regression with unit noise, correlated inputs, and rows sorted by their target."""

    def __init__(self, size=2000, *, prior_scale=3.0, correlation=0.8, dtype="float64"):
        rng = np.random.default_rng(1)
        inputs = correlation + (1 - correlation) * np.eye(3)
        x = rng.multivariate_normal(np.zeros(3), inputs, size)
        y = x @ [1.0, -0.5, 0.3] + rng.normal(size=size)
        x, y = x[np.argsort(y)], np.sort(y)
        self.prior_scale = prior_scale
        self.data = (x.astype(dtype), y.astype(dtype))
        self.precision = x.T @ x + np.eye(3) / prior_scale**2
        self.covariance = np.linalg.inv(self.precision)
        self.mean = (self.covariance @ x.T @ y).astype(dtype)
        self.target = (self.log_prior, self.log_likelihood, self.data)

    def log_prior(self, weights):
        return -0.5 * tf.reduce_sum(tf.square(weights / self.prior_scale), -1)

    def log_likelihood(self, weights, batch):
        x, y = batch
        return -0.5 * tf.square(y - tf.tensordot(weights, x, [[-1], [1]]))

    def start(self, *chains):
        return np.broadcast_to(self.mean, (*chains, 3)).copy()

    def errors(self, draws):
        """The mean's largest error in posterior sds, and the variance ratios along all axes."""
        white = (np.reshape(draws, (-1, 3)) - self.mean) @ np.linalg.cholesky(self.precision)
        return np.abs(white.mean(0)).max(), np.linalg.eigvalsh(np.cov(white.T))

    def assert_matches(self, draws, *, mean=0.1, variance=0.1):
        error, ratios = self.errors(draws)
        assert error < mean
        np.testing.assert_allclose(ratios, 1, atol=variance)


class Logistic:
    """Logistic regression with two weights and sorted labels, solved on a grid."""

    def __init__(self, size=5000):
        rng = np.random.default_rng(2)
        x = rng.normal(size=(size, 2))
        y = (rng.random(size) < 1 / (1 + np.exp(-x @ [1.5, -1.0]))).astype(float)
        self.data = (x[np.argsort(y)], np.sort(y))
        self.target = (self.log_prior, self.log_likelihood, self.data)

    def log_prior(self, weights):
        return -0.5 * tf.reduce_sum(tf.square(weights), -1)

    def log_likelihood(self, weights, batch):
        x, y = batch
        logits = tf.tensordot(weights, x, [[-1], [1]])
        return y * logits - tf.nn.softplus(logits)

    def log_density(self, weights):
        logits = weights @ self.data[0].T
        return (self.data[1] * logits - np.logaddexp(0, logits)).sum(-1) - (weights**2).sum(-1) / 2

    def moments(self):
        axis = np.linspace(-0.35, 0.35, 36)
        grid = np.stack(np.meshgrid(1.5 + axis, axis - 1), -1).reshape(-1, 2)
        log_density = self.log_density(grid)
        shares = np.exp(log_density - log_density.max())
        mean = np.average(grid, 0, shares)
        return mean, np.sqrt(np.average((grid - mean) ** 2, 0, shares))

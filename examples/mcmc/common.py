"""What the MCMC examples share: their options, a compiled chain, and a logistic regression."""

import argparse
import io
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from PIL import Image
from scipy import special

import tfp_bdl as bdl


def parse(description, name, arguments, add_options=lambda parser: None):
    parser = argparse.ArgumentParser(description=description)
    add_options(parser)
    parser.add_argument("--quick", action="store_true", help="a short, rough run")
    parser.add_argument("--figure", type=Path, default=Path(f"figures/{name}.png"))
    tf.get_logger().setLevel("ERROR")  # TFP's effective sample size logs a harmless cast.
    return parser.parse_args(arguments)


def save(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(drawn := io.BytesIO(), dpi=110)
    Image.open(drawn).convert("RGB").quantize(64).save(path, optimize=True)  # A third of the size.
    print(f"Saved {path}")


def compile_chain(make_kernel, steps, *, burn_in=0, trace=lambda results: ()):
    """A function `(state, *settings) -> (states, trace)`, compiled once for all settings."""

    @tf.function(jit_compile=True, autograph=False)
    def sample(state, *settings):
        return tfp.mcmc.sample_chain(
            steps,
            state,
            kernel=make_kernel(*settings),
            num_burnin_steps=burn_in,
            trace_fn=lambda _, results: trace(results),
            seed=(0, 1),
        )

    def run(*arguments):
        with warnings.catch_warnings():  # How inexact these kernels are is the examples' subject.
            warnings.filterwarnings("ignore", "supplied `TransitionKernel` is not calibrated")
            outputs = sample(*map(tf.convert_to_tensor, arguments))
        return tf.nest.map_structure(np.asarray, outputs)

    return run


def effective_sample_size(draws):
    """Of `[draws, chains, weights]`: each chain's median over the weights, averaged."""
    sizes = tfp.mcmc.effective_sample_size(draws, filter_beyond_positive_pairs=True)
    return np.median(sizes, -1).mean()


class LogisticRegression:
    """Synthetic data, a standard normal prior, and the posterior by importance sampling."""

    def __init__(self, size, weights, *, correlation=0.0, reference_draws=20_000):
        rng = np.random.default_rng(0)
        inputs = correlation + (1 - correlation) * np.eye(weights)
        x = rng.multivariate_normal(np.zeros(weights), inputs, size).astype("float32")
        truth = rng.normal(size=weights) * 2 / np.sqrt(weights)
        y = (rng.random(size) < special.expit(x @ truth)).astype("float32")
        self.target = (self.log_prior, self.log_likelihood, (x, y))
        self.mode = bdl.mcmc.find_mode(*self.target, tf.zeros(weights))

        noise = rng.normal(size=(reference_draws // 2, weights))
        noise = np.concatenate([noise, -noise])
        self.draws = (
            self.mode.state.numpy() + 1.1 * noise @ np.linalg.cholesky(self.mode.covariance).T
        )
        log_density = [
            self.log_prior(part) + tf.reduce_sum(self.log_likelihood(part, (x, y)), -1)
            for part in np.array_split(self.draws.astype("float32"), 50)
        ]
        self.shares = special.softmax(np.concatenate(log_density) + (noise**2).sum(1) / 2)
        self.covariance = np.cov(self.draws.T, aweights=self.shares)

    @staticmethod
    def log_prior(weights):
        return -tf.reduce_sum(tf.square(weights), -1) / 2

    @staticmethod
    def log_likelihood(weights, batch):
        x, y = batch
        logits = tf.tensordot(weights, x, [[-1], [1]])
        return y * logits - tf.nn.softplus(logits)

    def start(self, chains):
        return np.tile(self.mode.state, (chains, 1))

    def covariance_error(self, draws):
        """The root mean square relative error of the variances along the principal axes."""
        variances, axes = np.linalg.eigh(self.covariance)
        found = np.var(draws.reshape(-1, len(axes)) @ axes, 0)
        return np.sqrt(np.mean((found / variances - 1) ** 2))

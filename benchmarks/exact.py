"""`sample` at its defaults against exact answers, for linear and logistic models of any height.

Ten features have a correlation of 0.9. The reference for a logistic model is importance sampling
around its Laplace approximation, which is itself exact to a fraction of a percent on many rows.
"""

import argparse
import time

import keras
import numpy as np
from scipy import special, stats

import tfp_bdl as bdl

FEATURES, NOISE = 10, 0.5
_MOST_ROWS_TO_REWEIGHT = 10_000


def make_model():
    return keras.Sequential([keras.Input((FEATURES,)), keras.layers.Dense(1, use_bias=False)])


def linear_posterior(x, y):
    covariance = np.linalg.inv(x.T @ x / NOISE**2 + np.eye(FEATURES))
    return covariance @ x.T @ y / NOISE**2, covariance


def logistic_posterior(x, y):
    mode = np.zeros(FEATURES)
    for _ in range(20):  # Newton's method.
        p = special.expit(x @ mode)
        covariance = np.linalg.inv((x.T * p * (1 - p)) @ x + np.eye(FEATURES))
        mode += covariance @ (x.T @ (y - p) - mode)
    if len(x) > _MOST_ROWS_TO_REWEIGHT:
        return mode, covariance
    proposal = stats.multivariate_t(mode, covariance, df=10, seed=0)
    draws = proposal.rvs(20_000)
    signed = x * (2 * y - 1)[:, None]
    fit = np.concatenate([special.log_expit(w @ signed.T).sum(1) for w in np.split(draws, 20)])
    weights = special.softmax(fit - np.sum(draws**2, 1) / 2 - proposal.logpdf(draws))
    return weights @ draws, np.cov(draws.T, aweights=weights)


def measure(kind, rows, seed):
    rng = np.random.default_rng(seed)
    x = 0.9**0.5 * rng.normal(size=(rows, 1)) + 0.1**0.5 * rng.normal(size=(rows, FEATURES))
    outputs = x @ rng.normal(size=FEATURES)
    outputs /= outputs.std()
    if kind == "linear":
        y, likelihood = outputs + NOISE * rng.normal(size=rows), bdl.likelihoods.Normal(NOISE)
    else:
        y, likelihood = rng.logistic(outputs) > 0, bdl.likelihoods.Bernoulli()
    mean, covariance = (linear_posterior if kind == "linear" else logistic_posterior)(x, y)

    began, options = time.monotonic(), {"prior": bdl.priors.Normal(), "seed": seed, "verbose": 0}
    posterior = bdl.sample(make_model, x, y, likelihood=likelihood, **options)
    seconds, draws = time.monotonic() - began, posterior.predict_draws(x[:500], verbose=0)[..., 0]
    stddev = np.sqrt(np.einsum("ij,jk,ik->i", x[:500], covariance, x[:500]))
    z = (draws.mean(0) - x[:500] @ mean) / stddev
    low, median, high = np.percentile(draws.std(0, ddof=1) / stddev, [5, 50, 95])
    print(
        f"{kind}, {rows} rows, seed {seed}: sd ratio {median:.2f} ({low:.2f} to {high:.2f}), "
        f"rms z {np.sqrt(np.mean(z**2)):.3f}, {seconds:.0f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 10_000, 1_000_000])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    for kind in "linear", "logistic":
        for rows in args.rows:
            for seed in args.seeds:
                measure(kind, rows, seed)


if __name__ == "__main__":
    main()

"""Conformal intervals on beijing_pm25 in time order, and the same method over gradient boosting.

    python -m benchmarks.drift FOLDER

Boosting has no `Posterior`. So its scores are computed here, and calibrated as the errors of a
standard normal, which gives it the same thresholds and updates.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from scipy import special
from sklearn.ensemble import HistGradientBoostingRegressor

import tfp_bdl as bdl

TRAINING, HELD_OUT, WINDOW, LEVEL = 16_000, 2_000, 2_000, 0.9
DEVIATES = np.linspace(-2, 2, 9)


def boost(x, y, **loss):
    """The latest 15% of the rows choose the number of trees, which are then fitted to all."""
    options, cut = {"learning_rate": 0.05, "random_state": 0, **loss}, int(0.85 * len(x))
    trial = HistGradientBoostingRegressor(max_iter=2000, early_stopping=True, **options)
    trial.set_params(n_iter_no_change=50).fit(x[:cut], y[:cut], X_val=x[cut:], y_val=y[cut:])
    trees = max(int(np.argmax(trial.validation_score_)), 1)
    return HistGradientBoostingRegressor(max_iter=trees, early_stopping=False, **options).fit(x, y)


def boosted_quantiles(x, y, x_later):
    levels = special.ndtr(DEVIATES)
    found = [boost(x, y, loss="quantile", quantile=each).predict(x_later) for each in levels]
    return np.sort(np.transpose(found)) + 1e-3 * DEVIATES


def boosted_mean(x, y, x_later):
    return boost(x, y).predict(x_later)[:, np.newaxis] + y.std() * DEVIATES


def boosted_logarithm(x, y, x_later):
    return np.expm1(boosted_mean(x, np.log1p(y), x_later))


def along(value, knots, heights):
    """Piecewise linear, and continued past the ends."""
    i = np.clip(np.searchsorted(knots, value), 1, len(knots) - 1)
    return heights[i] + (value - knots[i]) * np.diff(heights)[i - 1] / np.diff(knots)[i - 1]


def stream(predictor, x, y, batch):
    """The intervals of all the rows after the held-out ones. A `batch` of 0 never updates."""
    conformal, found = bdl.conformalize(predictor, x[:HELD_OUT], y[:HELD_OUT], verbose=0), []
    for start in range(HELD_OUT, len(y), batch or len(y)):
        rows = slice(start, start + (batch or len(y)))
        found.append(np.column_stack(conformal.interval(x[rows], LEVEL)))
        conformal = conformal.update(x[rows], y[rows])
    return np.concatenate(found)


def stream_of_quantiles(quantiles, y, batch):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    normal = bdl.Posterior.from_model(model, num_draws=1, likelihood=bdl.likelihoods.Normal(1.0))
    deviates = np.array([along(*pair, DEVIATES) for pair in zip(y, quantiles, strict=True)])
    ends = stream(normal, np.zeros((len(y), 1)), deviates, batch)
    pairs = zip(ends, quantiles[HELD_OUT:], strict=True)
    return np.array([along(own, DEVIATES, heights) for own, heights in pairs])


def report(name, batch, ends, y):
    low, high = np.maximum(ends, 0).T  # No concentration is negative.
    is_covered, width = (low <= y) & (y <= high), high - low
    windows = np.convolve(is_covered, np.ones(WINDOW) / WINDOW, "valid")
    score = width + 2 / (1 - LEVEL) * np.maximum(np.maximum(low - y, y - high), 0)
    print(
        f"{name:20} batch {batch:3}  coverage {is_covered.mean():.1%}, windows {windows.min():.1%} "
        f"to {windows.max():.1%}  width: mean {width.mean():.0f}, median {np.median(width):.0f}  "
        f"interval score {score.mean():.0f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batches", type=int, nargs="+", default=[0, 24, 100, 168])
    parser.add_argument("--drop", nargs="+", default=[], help="columns to leave out")
    args = parser.parse_args()
    path = args.folder / "tables" / "beijing_pm25.csv.gz"
    table = pd.read_csv(path, dtype={"cbwd": "category"}).drop(columns=args.drop)
    targets = table.pop("pm25").to_numpy(float)
    training, (x, y) = (
        (table[:TRAINING], targets[:TRAINING]),
        (table[TRAINING:], targets[TRAINING:]),
    )
    regressor = bdl.sklearn.BayesianRegressor(random_state=0).fit(*training)
    for batch in args.batches:
        report("BayesianRegressor", batch, stream(regressor, x, y, batch), y[HELD_OUT:])
    for rival in (boosted_quantiles, boosted_mean, boosted_logarithm):
        quantiles = rival(*training, x)
        for batch in args.batches:
            report(rival.__name__, batch, stream_of_quantiles(quantiles, y, batch), y[HELD_OUT:])


if __name__ == "__main__":
    main()

"""Gradient boosting on the ten tables. It needs catboost, ngboost and pandas, and not `tfp_bdl`.

    python -m benchmarks.tables.rivals FOLDER

Every rival stops early on the same 15% of the training rows.
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import catboost
import ngboost
import numpy as np
import pandas as pd
from scipy import interpolate, special
from sklearn import ensemble, metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder

from benchmarks.tables import data

FITTED_LEVELS = np.array([0.02, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.98])
SCORED_LEVELS = (np.arange(490) + 0.5) / 490  # They include 0.05 and 0.95.
MOST_TREES, PATIENCE = 3000, 100
CATBOOST = {
    "early_stopping_rounds": PATIENCE,
    "iterations": MOST_TREES,
    "allow_writing_files": False,
    "thread_count": 1,
    "verbose": 0,
}


class Rows(NamedTuple):
    """Classes are numbered, and a real target is standardised."""

    x: pd.DataFrame
    x_stop: pd.DataFrame
    y: np.ndarray
    y_stop: np.ndarray
    x_test: pd.DataFrame

    @property
    def text(self) -> list[str]:
        return list(self.x.select_dtypes(exclude="number"))

    def encoded(self, encode: Callable) -> "Rows":
        return self._replace(**{k: encode(getattr(self, k)) for k in ("x", "x_stop", "x_test")})


def fit_catboost(model: catboost.CatBoost, rows: Rows) -> catboost.Pool:
    """Returns the test rows, as the model reads them."""
    rows = rows.encoded(lambda x: x.fillna(dict.fromkeys(rows.text, "missing")))
    pool = functools.partial(catboost.Pool, cat_features=rows.text)
    model.fit(pool(rows.x, rows.y), eval_set=pool(rows.x_stop, rows.y_stop))
    return pool(rows.x_test)


def catboost_classes(rows: Rows) -> np.ndarray:
    model = catboost.CatBoostClassifier(**CATBOOST)
    return model.predict_proba(fit_catboost(model, rows))


def catboost_normal(rows: Rows) -> np.ndarray:
    loss = "RMSEWithUncertainty"
    model = catboost.CatBoostRegressor(loss_function=loss, learning_rate=0.05, **CATBOOST)
    mean, variance = model.predict(fit_catboost(model, rows)).T
    return normal_quantiles(mean, np.sqrt(variance))


def catboost_quantiles(rows: Rows) -> np.ndarray:
    loss = "MultiQuantile:alpha=" + ",".join(map(str, FITTED_LEVELS))
    model = catboost.CatBoostRegressor(loss_function=loss, learning_rate=0.08, **CATBOOST)
    return interpolated(model.predict(fit_catboost(model, rows)))


def fit_ngboost(make: Callable, rows: Rows) -> ngboost.NGBoost:
    """Returns the test rows' distribution."""
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=30)
    encoder = make_column_transformer(
        (one_hot, make_column_selector(dtype_exclude="number")),
        remainder=SimpleImputer(strategy="median", add_indicator=True),
    )
    rows = rows.encoded(encoder.fit(rows.x).transform)
    model = make(n_estimators=MOST_TREES // 3, learning_rate=0.08, verbose=False, random_state=0)
    model.fit(rows.x, rows.y, rows.x_stop, rows.y_stop, early_stopping_rounds=PATIENCE // 3)
    return model.pred_dist(rows.x_test, max_iter=model.best_val_loss_itr + 1)


def ngboost_classes(rows: Rows) -> np.ndarray:
    classes = ngboost.distns.k_categorical(rows.y.max() + 1)
    return fit_ngboost(functools.partial(ngboost.NGBClassifier, classes), rows).class_probs()


def ngboost_normal(rows: Rows) -> np.ndarray:
    normal = fit_ngboost(ngboost.NGBRegressor, rows)
    return normal_quantiles(normal.loc, normal.scale)


def fit_histogram(make: Callable, rows: Rows) -> tuple[object, pd.DataFrame]:
    """Returns the model and the test rows."""
    rows = rows.encoded(lambda x: x.astype(dict.fromkeys(rows.text, "category")))
    model = make(max_iter=MOST_TREES // 3, early_stopping=True, random_state=0)
    return model.fit(rows.x, rows.y, X_val=rows.x_stop, y_val=rows.y_stop), rows.x_test


def histogram_classes(rows: Rows) -> np.ndarray:
    model, x_test = fit_histogram(ensemble.HistGradientBoostingClassifier, rows)
    return model.predict_proba(x_test)


def histogram_quantiles(rows: Rows) -> np.ndarray:
    make = functools.partial(ensemble.HistGradientBoostingRegressor, loss="quantile")
    fits = (fit_histogram(functools.partial(make, quantile=q), rows) for q in FITTED_LEVELS)
    return interpolated(np.transpose([model.predict(x_test) for model, x_test in fits]))


def normal_quantiles(mean: np.ndarray, stddev: np.ndarray) -> np.ndarray:
    return mean[:, None] + stddev[:, None] * special.ndtri(SCORED_LEVELS)


def interpolated(quantiles: np.ndarray) -> np.ndarray:
    """Linear in the normal score, so that a few levels are not penalised for being few."""
    line = interpolate.make_interp_spline(
        special.ndtri(FITTED_LEVELS), np.sort(quantiles), 1, axis=1
    )
    return line(special.ndtri(SCORED_LEVELS))


FOR_CLASSES = {
    "CatBoost": catboost_classes,
    "HistGradientBoosting": histogram_classes,
    "NGBoost": ngboost_classes,
}
FOR_NUMBERS = {
    "CatBoost": catboost_normal,
    "CatBoost, quantiles": catboost_quantiles,
    "HistGradientBoosting": histogram_quantiles,
    "NGBoost": ngboost_normal,
}


def score(rival: Callable[[Rows], np.ndarray], split: data.Split) -> dict[str, float]:
    if split.has_classes:
        classes, y = np.unique(split.y, return_inverse=True)
    else:
        centre, unit = split.y.mean(), split.y.std()
        y = (split.y.to_numpy() - centre) / unit
    answer = rival(
        Rows(*train_test_split(split.x, y, test_size=0.15, random_state=0), split.x_test)
    )
    if split.has_classes:
        return {"loss": metrics.log_loss(split.y_test, answer, labels=classes)}
    errors = split.y_test.to_numpy()[:, None] - (centre + unit * answer)
    pinball = np.maximum(SCORED_LEVELS * errors, (SCORED_LEVELS - 1) * errors)
    low, high = (errors[:, np.abs(SCORED_LEVELS - q).argmin()] for q in (0.05, 0.95))
    return {"loss": 2 * pinball.mean(), "coverage": np.mean((low >= 0) & (high <= 0))}


def main() -> None:
    args = data.parse_arguments(__doc__)
    for number, table in itertools.product(args.splits, args.tables):
        split = data.load(args.folder, table, number)
        for method, rival in (FOR_CLASSES if split.has_classes else FOR_NUMBERS).items():
            key = {"table": table, "split": number, "method": method}
            if not data.has_result(args.results, **key):
                start = time.perf_counter()
                scores = score(rival, split)
                data.add_result(args.results, **key, **scores, seconds=time.perf_counter() - start)


if __name__ == "__main__":
    main()

"""An estimator's targets, checked, and the likelihood that suits them."""

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from tfp_bdl import likelihoods
from tfp_bdl._base import TensorLike
from tfp_bdl._data import centre_and_spread, read_table, require_known, wild_values
from tfp_bdl.likelihoods import RankedOrdinal

# The least scale of a component, as a share of the target's deviation.
_FLOOR, _HIGHEST_FLOOR = 0.003, 0.12
_SHARE_OF_A_GAP = 0.4
_SHARE_OF_ZEROS, _FEWEST_OTHERS, _FINE_ROUNDING = 0.05, 20, 0.1


def as_classes(y: TensorLike, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, and the position of each row's among them."""
    y = column_or_1d(y, warn=True)
    require_known(~read_table({"y": y})["y"].is_missing, rows)
    y = y[rows]
    if y.dtype == object and not isinstance(y[0], str):  # As from a nullable column.
        y = np.array(y.tolist())
    check_classification_targets(y)
    classes, positions = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"`y` must have two classes or more. Received: one class, {y[0]!r}")
    return classes, positions


def in_order_of(
    y: TensorLike, classes: np.ndarray, likelihood: likelihoods.Ordinal
) -> likelihoods.Ordinal:
    """The likelihood for positions in `classes`, which scikit-learn needs to be sorted."""
    if likelihood.cutpoints is not None and len(likelihood.cutpoints) != len(classes) - 1:
        raise ValueError(
            f"`Ordinal` must have {len(classes) - 1} cutpoints for the classes {classes.tolist()}. "
            f"Received: {likelihood.cutpoints}"
        )
    series = nw.from_native(y, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and nw.is_ordered_categorical(series):
        order = series.cat.get_categories().to_list()
        ranks = np.argsort(np.argsort([order.index(label) for label in classes.tolist()]))
        return RankedOrdinal(ranks.tolist(), likelihood.cutpoints, dtype=likelihood.dtype)
    if classes.dtype.kind not in "biuf":
        raise ValueError(
            "With `Ordinal`, `y` must be numbers, or a series with an ordered categorical dtype. "
            f"Received: the labels {classes.tolist()}, in no order"
        )
    return likelihood


def default_likelihood(y: np.ndarray) -> likelihoods.Likelihood:
    """A mixture of normals. Many exact zeros get their own part, as a spike would stall a chain."""
    others = y[y != 0]
    has_zeros = y.shape[1] == 1 and _FEWEST_OTHERS <= len(others) <= (1 - _SHARE_OF_ZEROS) * len(y)
    if has_zeros and _rounding(others) < _FINE_ROUNDING * centre_and_spread(others)[1]:
        return likelihoods.ZeroInflated(default_likelihood(others[:, np.newaxis]))
    floors = list(map(_floor, y.T))
    return likelihoods.NormalMixture(min_scale=floors if len(floors) > 1 else floors[0])


def _floor(column: np.ndarray) -> float:
    """A least scale, so that components cannot collapse onto the values of a rounded target."""
    if len(wild := column[wild_values(column)]):
        raise ValueError(
            "A few targets are so far from the others that they would decide every prediction. "
            "Correct them or drop them. If they are right, give a `likelihood` with heavy tails, "
            f"such as `LogNormal()` or `StudentT()`. Received: {wild[:3].tolist()}, where the "
            f"median is {np.median(column):.3g}"
        )
    spread = centre_and_spread(column)[1]
    floor = np.clip(_SHARE_OF_A_GAP * _rounding(column), _FLOOR * spread, _HIGHEST_FLOOR * spread)
    return float(f"{floor:.2g}")


def _rounding(column: np.ndarray) -> float:
    """The usual gap between values, if most of them repeat; otherwise 0."""
    gaps = np.diff(np.unique(column))
    return float(np.median(gaps)) if 0 < len(gaps) < len(column) / 2 else 0.0

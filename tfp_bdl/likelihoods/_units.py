"""How a likelihood's outputs depend on the units of its targets."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfp_bdl._data import Scaling, column_scaling
from tfp_bdl.likelihoods import _families
from tfp_bdl.likelihoods._likelihood import Likelihood, has_built_in_formulas
from tfp_bdl.likelihoods._multivariate import MultivariateNormal
from tfp_bdl.likelihoods._normal_mixture import NormalMixture
from tfp_bdl.likelihoods._tempered import Tempered
from tfp_bdl.likelihoods._wrappers import Censored, ZeroInflated

# A subclass may read its outputs in another way, so these are compared by their exact type.
_OF_REALS = (_families.Normal, _families.Laplace, _families.StudentT, _families.LogNormal)
_OF_COUNTS = (_families.Poisson, _families.NegativeBinomial)
_WRAPPERS = (Censored, ZeroInflated, Tempered)
_LARGEST_LOG_COUNT = 3.0
# Where this many targets have one value, a learned scale gets a floor, as a share of their spread.
_FEWEST_TIES, _LEAST_SHARE_OF_TIES, _FLOOR = 5, 0.005, 0.003


class HeadLayout(NamedTuple):
    """Which of a head's outputs have units. The first are the locations of the targets' columns.

    Attributes:
        targets: `[rows, columns]`, on the scale of the locations, and NaN where there is none.
        spreads: For each output after the locations that is in the targets' units, its location.
        num_softplus: How many of those, from the first, go through a softplus.
        is_log_count: Whether `targets` are the logarithms of mean counts, in a single row.
        components: How many adjacent locations each column has.
    """

    targets: np.ndarray
    spreads: list[int]
    num_softplus: int
    is_log_count: bool = False
    components: int = 1

    def by_location(self, by_column: np.ndarray) -> np.ndarray:
        return np.repeat(by_column, self.components, axis=-1)

    def scaling(self) -> Scaling:
        """The shift and scale of each location."""
        if not self.is_log_count:
            return Scaling(*map(self.by_location, column_scaling(self.targets)))
        shift = np.where(np.abs(self.targets[0]) > _LARGEST_LOG_COUNT, self.targets[0], 0)
        return Scaling(shift, np.ones_like(shift))


def head_layout(likelihood: Any, y: np.ndarray, width: int) -> HeadLayout | None:
    """The layout; None if the outputs have no units, or the likelihood is not a built-in one.

    `y` is NaN where a target is missing, and `width` is the length of the outputs' last axis.
    """
    kind = type(likelihood)
    if kind in _WRAPPERS:
        inner_width = width - 1 if kind is ZeroInflated else width
        return head_layout(likelihood.likelihood, _inner_targets(likelihood, y), inner_width)
    if kind is MultivariateNormal:
        size = y.shape[-1]
        if width <= size:
            return HeadLayout(y.reshape(-1, size), [], 0)
        spreads = [*range(size), *np.tril_indices(size, -1)[0].tolist()]
        return HeadLayout(y.reshape(-1, size), spreads, size)
    if kind is NormalMixture:
        size, components = width // 3, likelihood.components
        table = y.reshape(-1, size // components)
        return HeadLayout(table, list(range(size)), size, components=components)
    if kind not in (*_OF_REALS, *_OF_COUNTS):
        return None
    is_learned = _families.learns_spread(likelihood)
    size = width // 2 if is_learned else width
    table = y.reshape(-1, size)
    if kind in _OF_COUNTS:
        means = (np.nansum(table, 0) + 1) / (np.isfinite(table).sum(0) + 1)
        return HeadLayout(np.log(means)[np.newaxis], [], 0, is_log_count=True)
    spreads = list(range(size)) if is_learned else []
    if kind is _families.LogNormal:
        table = np.log(table)
    return HeadLayout(table, spreads, len(spreads))


def floor_for(likelihood: Any, heads: list[tuple[np.ndarray, int]]) -> list[float] | None:
    """The `min_scale` that a learned scale needs, if a group of the targets may be constant.

    The likelihood of such a group grows without bound as its scale shrinks, and the step sizes
    that suit it then freeze the rest of the network. For a component of a mixture, any one target
    is such a group. `heads` has the `y` and the `width` of each head that the likelihood serves;
    several share the least of their floors.
    """
    layouts = [head_layout(likelihood, *head) for head in heads]
    tables = [each.targets for each in layouts if each and each.num_softplus]
    columns = [column[~np.isnan(column)] for table in tables for column in table.T]
    inner = _innermost(likelihood)
    may_collapse = type(inner) is NormalMixture or any(map(_has_ties, columns))
    if not may_collapse or np.any(inner.min_scale):
        return None
    floors = [float(f"{_FLOOR * _spread_of(column):.1g}") for column in columns]
    return floors if len(heads) == 1 else [min(floors)]


def with_floor(likelihood: Any, floor: Sequence[float]) -> Likelihood:
    """A copy with `floor` as its `min_scale`. An empty `floor` removes the `min_scale`."""
    changed = copy.copy(likelihood)
    if type(likelihood) in _WRAPPERS:
        changed.likelihood = with_floor(likelihood.likelihood, floor)
    elif floor:
        changed.min_scale = floor if len(floor) > 1 else floor[0]
    else:
        vars(changed).pop("min_scale", None)
    return changed


def without_floor(likelihood: Likelihood | None) -> Likelihood | None:
    return None if likelihood is None else with_floor(likelihood, ())


def is_of_reals(likelihood: Any) -> bool:
    """Whether it describes real numbers, and not labels or counts, by the built-in formulas."""
    is_real = isinstance(_innermost(likelihood), _families.WithMinScale | MultivariateNormal)
    return is_real and has_built_in_formulas(likelihood)


def _innermost(likelihood: Any) -> Any:
    return _innermost(likelihood.likelihood) if type(likelihood) in _WRAPPERS else likelihood


def _inner_targets(wrapper: Likelihood, y: np.ndarray) -> np.ndarray:
    """The targets that the wrapper's inner likelihood describes; NaN for the others."""
    if isinstance(wrapper, Censored):
        is_observed = y[..., 1] == 1
        return np.where(is_observed | (is_observed.sum() < 2), y[..., 0], np.nan)
    return np.where(y == 0, np.nan, y) if isinstance(wrapper, ZeroInflated) else y


def _has_ties(column: np.ndarray) -> bool:
    ties = np.unique(column, return_counts=True)[1].max(initial=0)
    return bool(ties >= max(_FEWEST_TIES, _LEAST_SHARE_OF_TIES * len(column)))


def _spread_of(column: np.ndarray) -> float:
    if len(column) and np.ptp(column):
        return float(column.std())
    return float(np.abs(column).max(initial=0)) or 1.0

"""Choosing a temperature on held-out data: 1, unless a colder one is clearly better."""

from collections.abc import Iterator, Mapping

import numpy as np

from tfp_bdl._data import arrays, streams, weighting
from tfp_bdl._data.streams import Rows
from tfp_bdl.posterior import Posterior

CANDIDATES = (1.0, 0.3, 0.1)

_STANDARD_ERRORS = 3.0
# The standard error is of the examples alone. Two chains at one temperature can differ by this.
_LEAST_RELATIVE_GAIN = 0.01
_BLOCKS, _ROWS_AT_A_TIME = 32, 2**15


def choose(pilots: Mapping[float, Posterior], held_out: Rows) -> float:
    """`pilots` has a posterior at each temperature. They are compared on the same examples."""
    totals, sizes = [], []
    for block in _blocks(held_out):
        counts = weighting.of_examples(block.sample_weight)
        if size := streams.count_examples(block) if counts is None else counts.sum():
            totals.append([size * _nll(pilot, block) for pilot in pilots.values()])
            sizes.append(size)
    losses = dict(zip(pilots, np.transpose(totals), strict=True))
    warmest = max(pilots)
    better = [t for t in pilots if _is_clearly_lower(losses[t], losses[warmest], np.array(sizes))]
    return min(better, key=lambda t: losses[t].sum(), default=warmest)


def _nll(posterior: Posterior, block: Rows) -> float:
    x, y, weights = Rows(iter([tuple(block)])) if streams.is_joined(block) else block
    return posterior.evaluate(x, y, sample_weight=weights, verbose=0)["nll"]


def _is_clearly_lower(losses: np.ndarray, baseline: np.ndarray, sizes: np.ndarray) -> bool:
    """Each argument has a total for each block."""
    gains, count = baseline - losses, len(sizes)
    if count < _BLOCKS // 4:
        return False
    error = np.std(gains - gains.sum() * sizes / sizes.sum(), ddof=1) * np.sqrt(count)
    return bool(gains.sum() > max(_STANDARD_ERRORS * error, _LEAST_RELATIVE_GAIN * baseline.sum()))


def _blocks(held_out: Rows) -> Iterator[Rows]:
    """Strided, so that sorted examples give blocks that are alike."""
    num_batches = arrays.count_batches(held_out.x, _ROWS_AT_A_TIME) or _BLOCKS
    for batch in streams.weighted(*held_out, _ROWS_AT_A_TIME):
        lengths = {len(leaf) for leaf in arrays.leaves(batch)}
        count = min(-(-_BLOCKS // num_batches), *lengths) if len(lengths) == 1 else 1
        yield from (arrays.take(batch, slice(start, None, count)) for start in range(count))

"""How unlike a prediction a target is, and the threshold that held-out targets set for that."""

import hashlib
import math

import numpy as np

from tfp_bdl._base.types import Nest
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods._prediction import Prediction


def threshold(scores: np.ndarray, level: float) -> np.ndarray:
    """A new score is at most this with probability `level` or more. `scores` has a row each."""
    rank = math.ceil((len(scores) + 1) * level - 1e-9)
    if rank > len(scores):
        raise ValueError(
            f"A `level` of {level} needs {math.ceil(level / (1 - level) - 1e-9)} held-out examples "
            f"or more. Received: {len(scores)} in `conformalize`"
        )
    return np.partition(scores, max(rank - 1, 0), axis=0)[max(rank - 1, 0)]


def excess(prediction: Prediction, y: np.ndarray, level: float) -> np.ndarray:
    """By how many standard deviations each target lies outside its interval; negative inside."""
    low, high = prediction.interval(level)
    return np.maximum(low - y, y - high) / prediction.stddev()


def widened(prediction: Prediction, level: float, by: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The targets whose `excess` is at most `by`; where there are none, the interval's middle."""
    (low, high), stddev = prediction.interval(level), prediction.stddev()
    # A count can tie with the threshold, and must not be left out by rounding.
    margin, middle = (by + 1e-12 * (1 + np.abs(by))) * stddev, (low + high) / 2
    return np.minimum(low - margin, middle), np.maximum(high + margin, middle)


def of_classes(prediction: Prediction, uniforms: np.ndarray) -> np.ndarray:
    """For each class, the probability of the likelier ones, and a uniform share of its own.

    The likeliest class scores 0, so that no set is empty.
    """
    probabilities = prediction.mean()
    uniforms = uniforms[: len(probabilities)]  # Of joined graphs, another head may have more rows.
    if prediction.task == "binary":
        probabilities = np.stack([1 - probabilities, probabilities], axis=-1)
    order = np.argsort(-probabilities, axis=-1, kind="stable")
    ranked = np.take_along_axis(probabilities, order, axis=-1)
    scores = np.cumsum(ranked, axis=-1) - uniforms.reshape(-1, *[1] * (ranked.ndim - 1)) * ranked
    scores[..., 0] = 0
    return np.take_along_axis(scores, np.argsort(order, axis=-1), axis=-1)


def uniforms_of(x: Nest, seed: int) -> np.ndarray:
    """A uniform number for each example, from its inputs: the same in any batch, on any day."""

    def as_bytes(value: np.ndarray) -> bytes:
        if value.dtype.kind in "OSU":
            return b"\0".join(v if isinstance(v, bytes) else v.encode() for v in value.flat)
        return (value.astype(np.float32) + 0).tobytes()  # -0.0 is 0.0.

    columns = [each.reshape(len(each), -1) for each in arrays.leaves(x)]
    rows = (b"".join(map(as_bytes, row)) for row in zip(*columns, strict=True))
    digests = (hashlib.blake2b(row, digest_size=6, key=str(seed).encode()) for row in rows)
    return np.array([int.from_bytes(each.digest()) / 2**48 for each in digests])

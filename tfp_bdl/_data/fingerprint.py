"""A fingerprint that tells the training data from other data, in any order of its rows.

A fingerprint has an entry for the inputs, the targets, the weights and their pairing. A dataset is
read twice. Inputs that change between the two, as augmented ones do, are known by their moments.
"""

import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from tfp_bdl._base import Inputs, Nest
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.streams import Rows
from tfp_bdl._keras import datasets

Fingerprint: TypeAlias = dict[str, dict[str, Any]]
_Hashes: TypeAlias = dict[str, np.ndarray]  # For each part, a hash of each of its rows.

# A pass of more bytes is read only for a run of many epochs, to which two passes add little.
_MOST_BYTES, _MANY_EPOCHS = 2**30, 10
_SLICES, _FEWEST_BATCHES, _STANDARD_ERRORS = 8, 8, 6.0
_SKETCH_SIZE = 256
_NUMBERS_AT_A_TIME = 2**22
# The names of a fingerprint's entries.
_PARTS = _INPUTS, _TARGETS, _WEIGHTS = "inputs", "targets", "sample weights"
_PAIRING, _SOURCE = "pairing of inputs and targets", "arrays behind the dataset"
_MOMENTS = "inputs' mean or spread"


class _Pass(NamedTuple):
    hashes: _Hashes
    batch_sizes: list[int]
    moments: list[np.ndarray]  # Of each batch's inputs.


def fingerprint_arrays(rows: Rows) -> Fingerprint:
    return {name: _entry(hashes, 0) for name, hashes in _hash_parts(rows).items()}


def fingerprint_dataset(
    data: Inputs, *, examples: int | None, is_finite: bool, epochs: float = 0
) -> Fingerprint:
    """A dataset's fingerprint, which is empty if it is too large or its length is unknown.

    Args:
        data: A dataset, or a generator, whose batches are used up.
        examples: The number of examples, if the user has given it.
        is_finite: Whether a pass ends, though the dataset may not say when.
        epochs: How many passes the run makes over it.
    """
    sources = [_rows_of(order.arrays) for order in datasets.orders_of(data)]
    if isinstance(data, datasets.Ordered) and not data.contents.is_mapped:
        return fingerprint_arrays(sources[0])
    found = {}
    if sources:
        behind = np.concatenate([hash_examples(rows) for rows in sources])
        found[_SOURCE] = _entry(behind, 0)
        examples = len(behind) if datasets.repeats(data) else examples
    if not arrays.is_stream(data):
        return found
    data = datasets.without_repeat(data)
    has_length = arrays.count_batches(data, 1) is not None
    is_one_pass = (has_length or is_finite) and not datasets.repeats(data)
    if not (is_one_pass or examples):
        return found
    with datasets.keeping_position(data):
        endless = _batches(data)
        sources_of_passes = (_batches(data) if is_one_pass else endless for _ in range(2))
        # A generator's batches are held until the run has used them.
        is_bounded = epochs < _MANY_EPOCHS or isinstance(data, Iterator)
        limits = None if is_one_pass else examples, _MOST_BYTES if is_bounded else math.inf
        passes = [_read(each, *limits) for each in sources_of_passes]
    if not all(each.batch_sizes for each in passes):
        return found
    sizes = passes[0].batch_sizes
    is_whole = is_one_pass and (
        sum(sizes) == examples or sizes[-1] < sizes[0] or datasets.keeps_remainder(data)
    )
    return found | _stable_entries(*passes, dropped=0 if is_whole else max(sizes) / sum(sizes))


def fingerprint_differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    """The names of the entries that differ. If a part differs, the derived entries are left out."""
    found = [name for name in old if name in new and _differ(old[name], new[name])]
    if _TARGETS in old and _TARGETS in new and (_WEIGHTS in old) != (_WEIGHTS in new):
        found.append(_WEIGHTS)
    return [name for name in found if name in _PARTS] or found


def are_comparable(old: Fingerprint, new: Fingerprint) -> bool:
    """Whether both describe the inputs. Balanced data sets of one size have the same targets."""
    return bool(old.keys() & new.keys() & {_INPUTS, _SOURCE, _MOMENTS})


def fingerprint_without_inputs(fingerprint: Fingerprint) -> Fingerprint:
    return {k: v for k, v in fingerprint.items() if k not in (_INPUTS, _PAIRING, _MOMENTS)}


def hash_examples(rows: Rows) -> np.ndarray:
    """A hash of each example, with its target and its weight."""
    return _joined(_hash_parts(rows).values())


def _entry(hashes: np.ndarray, slack: float) -> dict[str, Any]:
    """`slack` is the share of the rows that may differ between two passes over the same data."""
    least = np.sort(_numbered(hashes))[:_SKETCH_SIZE]
    exact = {} if slack else {"sum": f"{int(hashes.sum()):x}"}
    return exact | {
        "slack": slack,
        "sketch": " ".join(f"{each >> 16:x}" for each in least.tolist()),
    }


def _differ(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Compares two entries by their moments, by their exact sums, or else by their sketches."""
    if "means" in old:
        if len(old["means"]) != len(new["means"]):
            return True
        allowed = _STANDARD_ERRORS * np.hypot(old["errors"], new["errors"])
        return not np.allclose(old["means"], new["means"], 1e-3, allowed)
    if "sum" in old and "sum" in new:
        return bool(old["sum"] != new["sum"])
    if (slack := max(old["slack"], new["slack"])) > 0.5:
        return False
    # The least hashes of a set are a random sample of it, and the same sample in an equal set.
    first, second = ({int(word, 16) for word in each["sketch"].split()} for each in (old, new))
    sample = sorted(first | second)[:_SKETCH_SIZE]
    shared = sum(each in first and each in second for each in sample)
    missing = 1 - 2 * shared / (len(sample) + shared)
    return missing > min(2 * slack + 0.1, 0.95)


def _stable_entries(first: _Pass, second: _Pass, *, dropped: float) -> Fingerprint:
    """The entries on which two passes agree. A pass may lack the share `dropped` of the rows."""
    found = {}
    for name, hashes in first.hashes.items():
        again = np.isin(_numbered(hashes), _numbered(second.hashes.get(name, hashes[:0])))
        slack = max(dropped, 1 - float(again.mean()))
        if slack <= 0.5 or name == _WEIGHTS:  # That there are weights at all is worth knowing.
            found[name] = _entry(hashes, slack)
    if len(moments := np.array(first.moments + second.moments)) >= 2 * _FEWEST_BATCHES:
        means = np.average(moments, 0, first.batch_sizes + second.batch_sizes)
        errors = moments.std(0, ddof=1) / np.sqrt(len(first.moments))
        if means.size and np.isfinite(errors).all():
            found[_MOMENTS] = {"means": means.tolist(), "errors": errors.tolist()}
    return found


def _moments_of(x: Nest) -> np.ndarray:
    """The mean and the mean square of a few slices of the rows of each numeric input."""
    found = []
    for leaf in (each for each in arrays.leaves(x) if each.dtype.kind in "biuf"):
        table = leaf.reshape(len(leaf), leaf.size // max(len(leaf), 1)).astype(np.float64)
        for part in np.array_split(table, _SLICES, axis=1):
            found += [np.sum(part**power) / max(part.size, 1) for power in (1, 2)]
    return np.array(found)


def _batches(data: Inputs) -> Iterator[Rows]:
    return map(_rows_of, streams.elements(data))


def _rows_of(element: Nest) -> Rows:
    return Rows(*keras.utils.unpack_x_y_sample_weight(element))


def _read(batches: Iterable[Rows], examples: int | None, most_bytes: float) -> _Pass:
    """Reads up to `examples`, or to the end. The result is empty if that takes too many bytes."""
    parts, sizes, moments, rows, size_in_bytes = [], [], [], 0, 0
    for batch in batches:
        batch = keras.tree.map_structure(_as_rows, batch)
        parts.append(_hash_parts(batch))
        moments.append(_moments_of(batch.x))
        sizes.append(streams.excerpt_length(batch))
        rows += sizes[-1]
        size_in_bytes += arrays.count_bytes(batch)
        if size_in_bytes * max((examples or 0) / rows, 1) > most_bytes:
            return _Pass({}, [], [])
        if examples and rows >= examples:
            break
    names = [name for name in (*_PARTS, _PAIRING) if parts and all(name in p for p in parts)]
    hashes = {name: np.concatenate([p[name] for p in parts]) for name in names}
    return _Pass(hashes, sizes, moments)


def _hash_parts(rows: Rows) -> _Hashes:
    by_leaf = [[_hash_rows(_as_rows(leaf)) for leaf in arrays.leaves(part)] for part in rows]
    found = {name: _joined(each) for name, each in zip(_PARTS, by_leaf, strict=True) if each}
    if len(found) > 1 and len(set(map(len, found.values()))) == 1:
        found[_PAIRING] = _joined(found.values())
    return found


def _as_rows(leaf: Any) -> Any:
    if leaf is None:
        return None
    leaf = getattr(leaf, "flat_values", leaf)  # Of a ragged tensor.
    return np.atleast_1d(np.asarray(leaf.values if hasattr(leaf, "dense_shape") else leaf))


def _joined(hashes: Iterable[np.ndarray]) -> np.ndarray:
    """A hash of each row of all the arrays; or of each array's rows, if they differ in length."""
    salted = [_mixed(each + np.uint64(index)) for index, each in enumerate(hashes)]
    is_by_row = len(set(map(len, salted))) == 1
    return _mixed(np.sum(salted, 0)) if is_by_row else np.concatenate(salted)


def _hash_rows(array: np.ndarray) -> np.ndarray:
    """A hash of each row, which is the same in any numeric dtype and for `[n]` as for `[n, 1]`."""
    table = array.reshape(len(array), array.size // max(len(array), 1))
    factors = _mixed(np.arange(1, table.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    blocks = np.array_split(table, table.size // _NUMBERS_AT_A_TIME + 1)
    return _mixed(np.concatenate([_as_words(block) @ factors for block in blocks]))


def _as_words(table: np.ndarray) -> np.ndarray:
    if table.dtype.kind not in "OSU":
        return table.astype(np.float32).view(np.uint32).astype(np.uint64)
    texts = (each if isinstance(each, bytes) else str(each).encode() for each in table.flat)
    return np.fromiter(map(zlib.crc32, texts), np.uint64).reshape(table.shape)


def _numbered(hashes: np.ndarray) -> np.ndarray:
    """Equal rows get distinct hashes, so that sets of them can be compared."""
    ordered = np.sort(hashes)
    occurrence = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    return _mixed(ordered + occurrence.astype(np.uint64))


def _mixed(words: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele et al. 2014)."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words ^ (words >> np.uint64(31))

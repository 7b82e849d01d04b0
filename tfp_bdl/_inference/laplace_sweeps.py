"""One pass over the data, which sums the Gauss-Newton curvature of the chosen weights."""

import abc
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import autodiff, compiling, devices, ops, randomness
from tfp_bdl._base import Nest, Tensor, sizes
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference.laplace_gaussian import Block, Scales
from tfp_bdl._inference.laplace_plan import CurvaturePlan, LinearMap, Tap, by_place, run_model
from tfp_bdl._model import Outputs, head_targets, head_weights
from tfp_bdl.likelihoods import (
    Distribution,
    Likelihood,
    broadcast_weights,
    combine_weights,
    count_elements,
    distribution_at,
    log_probs,
    unpadded,
)

MOST_EXACT = 128  # Outputs of an example. Each takes a backward pass.
_RANDOM_PROBES = 32
_GRADIENT_BYTES = 2**27  # The most to hold at once, of the examples' own gradients.
_PENDING_BYTES = 32 * 2**20
_KEPT_EXAMPLES, _KEPT_TARGETS, _KEPT_BYTES = 1024, 2**17, 2**27
_FEWEST_KEPT = 32


@dataclasses.dataclass(frozen=True)
class Fisher:
    """The likelihood's Fisher matrix in the model's outputs, as a sum of probes' outer products."""

    likelihoods: list[Any]  # One per head, or None.
    names: list[str]

    def counts(self, outputs: Outputs, sample_weight: Nest) -> list[Tensor | None]:
        """For each head, how many times each target counts; None if each counts once."""
        return list(map(combine_weights, outputs.masks, head_weights(sample_weight, self.names)))

    def fit(self, outputs: Outputs, y: Nest, sample_weight: Nest) -> Tensor:
        """The log-likelihood, and the number of targets, as `float64[2]`."""
        targets = head_targets(y, self.names, [each is not None for each in self.likelihoods])
        total, counts = ops.zeros([2], "float64"), self.counts(outputs, sample_weight)
        for head, likelihood, values in self._scored(outputs):
            each = ops.cast(log_probs(likelihood, targets[head], values, counts[head]), "float64")
            counted = _times_root(ops.ones_like(each), counts[head])
            total += ops.stack([ops.sum(each), ops.sum(ops.square(counted))])
        return total

    def exact_count(self, outputs: Outputs) -> int | None:
        """How many probes give the matrix exactly; None if they are to be random."""
        counts: list[Any] = []
        for _, likelihood, values in self._scored(outputs):
            if not (pairs := distribution_at(likelihood, values).fisher_information()):
                return None
            counts += [count_elements(parameter.shape[1:]) for parameter, _ in pairs]
        return sum(counts) if None not in counts and sum(counts) <= MOST_EXACT else None

    def probe(
        self, outputs: Outputs, sample_weight: Nest, index: Tensor, seed: Tensor
    ) -> list[Tensor]:
        """A cotangent for each head. `seed` is an `int32[2]`."""
        is_exact, start = self.exact_count(outputs) is not None, 0
        cotangents = [ops.zeros_like(values) for values in outputs.values]
        seed, counts = randomness.fold_in(seed, index), self.counts(outputs, sample_weight)

        def noise_like(parameter: Tensor) -> Tensor:
            nonlocal start
            if is_exact:
                size = math.prod(shape := parameter.shape[1:])
                start += size
                return ops.reshape(ops.one_hot(index + size - start, size, parameter.dtype), shape)
            start += 1
            signs = randomness.signs(ops.dynamic_shape(parameter), seed + start)
            return ops.cast(signs, parameter.dtype)

        def probed(head: int, likelihood: Likelihood, values: Tensor) -> Tensor:
            distribution = distribution_at(likelihood, values)
            terms = [
                parameter
                * ops.stop_gradient(_root_times(distribution, each, noise_like(parameter)))
                for parameter, each in distribution.fisher_information()
            ] or [_log_prob_of_a_sample(distribution, counts[head], seed - head)]
            return ops.add_n([ops.sum(_times_root(term, counts[head])) for term in terms])

        gain = 1.0 if is_exact else _RANDOM_PROBES**-0.5
        for head, likelihood, values in self._scored(outputs):
            total = functools.partial(probed, head, likelihood)
            cotangents[head] = gain * autodiff.gradient(total, ops.identity(values))
        return cotangents

    def _scored(self, outputs: Outputs) -> Iterator[tuple[int, Likelihood, Tensor]]:
        for head, likelihood in enumerate(self.likelihoods):
            if likelihood is not None:
                yield head, likelihood, outputs.values[head]


class Sweep(abc.ABC):
    """Sums the curvature over batches, which it is given one by one.

    Attributes:
        fit: The log-likelihood so far, and the number of targets.
        is_exact: False once random probes have been used.
    """

    def __init__(self, plan: CurvaturePlan, fisher: Fisher, weights: list[Tensor]) -> None:
        self._plan, self._fisher, self._weights = plan, fisher, weights
        self.fit, self.is_exact = np.zeros(2), True
        self._fit_of = compiling.in_float64(
            lambda batch: fisher.fit(Outputs(*batch[0]), *batch[1:])
        )

    @abc.abstractmethod
    def add(self, batch: Rows) -> None: ...

    @abc.abstractmethod
    def blocks(self, scales: Scales) -> list[Block]: ...


class OfOutputLayers(Sweep):
    """For layers that give a head's parameters directly, and so need no backward pass.

    At each place the Fisher matrix in the layer's outputs is diag(d) - p p'. For a categorical head
    p is d / sqrt(sum(d)), and otherwise it is zero.
    """

    def __init__(self, plan: CurvaturePlan, fisher: Fisher, weights: list[Tensor]) -> None:
        super().__init__(plan, fisher, weights)
        self._sums = {each: _OutputCurvature(each, plan.kind) for each in plan.maps}
        self._run = compiling.jit(self._rows)

    def add(self, batch: Rows) -> None:
        x, y, sample_weight = arrays.as_tensors(batch)
        outputs, rows = compiling.call_for_any_batch(self._run, (x, sample_weight), self._weights)
        self.fit += np.asarray(self._fit_of((outputs, y, sample_weight)))
        for linear, own in zip(self._plan.calls, rows, strict=True):
            self._sums[linear].add(own)

    def blocks(self, scales: Scales) -> list[Block]:
        return [each.block(scales) for each in self._sums.values()]

    def _rows(self, batch: Nest, weights: list[Tensor]) -> Nest:
        """The outputs of a pass, and the terms of each tap."""
        x, sample_weight = batch
        heads, likelihoods = self._plan.heads or [], self._fisher.likelihoods
        maps: list[LinearMap] = []

        def distribution_of(outputs: Outputs, head: int) -> Distribution:
            return distribution_at(likelihoods[head], outputs.values[head])

        def run(mark: autodiff.Mark) -> Nest:
            outputs, taps = self._plan.tapped.forward(weights, x, mark)
            maps[:] = [tap.map for tap in taps]
            pairs = [distribution_of(outputs, head).fisher_information() for head in heads]
            parameters = [parameter for own in pairs for parameter, _ in own]
            information = [[each for _, each in own] for own in pairs]
            return parameters, (outputs, [tap.inputs for tap in taps], information)

        (outputs, inputs, information), pull_back = autodiff.vjp_at_marks(run)
        starts = list(itertools.accumulate(map(len, information), initial=0))

        def diagonal(number: int, counts: Tensor | None) -> Tensor:
            distribution, width = distribution_of(outputs, heads[number]), maps[number].width
            if distribution.task == "categorical":
                roots = [_times_root(ops.sqrt(distribution.marginals("float64").mean()), counts)]
            else:
                roots = []
                for place, each in enumerate(information[number], starts[number]):
                    alone: list[Any] = [None] * starts[-1]
                    alone[place] = _times_root(ops.sqrt(each), counts)
                    roots.append(pull_back(alone)[number])
            squares = [ops.square(by_place(each, width)) for each in roots]
            return ops.reshape(ops.add_n(squares), [-1, width])

        rows, counts = [], self._fisher.counts(outputs, sample_weight)
        for number, (linear, head) in enumerate(zip(maps, heads, strict=True)):
            patches = ops.reshape(linear.patches(inputs[number]), [-1, linear.fan_in])
            d = diagonal(number, counts[head])
            own = ops.ones_like(d[:, 0])
            if counts[head] is not None:  # A place counts as its targets do, on average.
                total = ops.sum(d, 1)
                own = ops.where(total == 0, total, total / ops.sum(diagonal(number, None), 1))
            is_categorical = self._plan.tasks[head] == "categorical"
            rows.append(_PlaceTerms(patches, d, own, ops.ones_like(own) * float(is_categorical)))
        return outputs, rows


class ByBackpropagation(Sweep):
    """A backward pass for each probe. `plan.others` need a gradient for each example."""

    def __init__(
        self, plan: CurvaturePlan, fisher: Fisher, weights: list[Tensor], seed: int
    ) -> None:
        super().__init__(plan, fisher, weights)
        self._rng = np.random.default_rng(seed)
        self._of_maps: Nest = None
        self._of_others: Any = 0
        self._num_gradients = 0
        self._run = compiling.jit(self._factors)
        self._run_others = compiling.jit(self._gradients)
        counts = [sum(math.prod(weights[i].shape) for i in plan.others), 1]
        counts += [each.fan_in * each.width for each in plan.maps if plan.kind == "diagonal"]
        room = sizes.within(_GRADIENT_BYTES, devices.free_bytes())
        self._rows = max(room // (4 * max(counts)), 1)

    def add(self, batch: Rows) -> None:
        if streams.is_joined(batch):
            raise ValueError(
                "A batch whose parts differ in length, as joined graphs do, cannot be split into "
                "examples. So `layers` must be the model's last Dense layers."
            )
        for start in range(0, streams.count_examples(batch), self._rows):
            part = arrays.take(batch, slice(start, start + self._rows))
            self._add(*arrays.as_tensors((*part, arrays.example_weights(part.sample_weight))))

    def blocks(self, scales: Scales) -> list[Block]:
        plan, found = self._plan, []
        for linear, (outputs, inputs, count, rows) in zip(plan.maps, self._of_maps, strict=True):
            if plan.kind == "kronecker":
                factors = inputs / (count or 1), outputs
                found.append(Block.kronecker(linear.positions, scales, *factors, rows))
            else:
                found.append(Block.diagonal(linear.positions, scales, outputs))
        if plan.others and plan.kind == "full":
            found.append(Block.full(plan.others, scales, self._of_others, self._num_gradients))
        elif plan.others:
            found.append(Block.diagonal(plan.others, scales, self._of_others))
        return found

    def _add(self, x: Nest, y: Nest, sample_weight: Nest, per_example: Tensor | None) -> None:
        seed, batch = ops.cast(self._rng.integers(2**30, size=2), "int32"), (x, sample_weight)
        count, outputs, sums = compiling.call_for_any_batch(
            self._run, (*batch, per_example), self._weights, seed
        )
        self.fit += np.asarray(self._fit_of((outputs, y, sample_weight)))
        sums = keras.tree.map_structure(lambda each: np.asarray(each, np.float64), sums)
        if self._of_maps:
            sums = keras.tree.map_structure(np.add, self._of_maps, sums)
        self._of_maps = sums
        for index in range(int(count)) if self._plan.others else ():
            rows = compiling.call_for_any_batch(
                self._run_others, (*batch, outputs), self._weights, ops.cast(index, "int32"), seed
            )
            rows = np.asarray(rows, np.float64)
            self._num_gradients += int(rows.any(axis=1).sum())
            is_full = self._plan.kind == "full"
            self._of_others += rows.T @ rows if is_full else np.einsum("ij,ij->j", rows, rows)

    def _factors(self, batch: Nest, weights: list[Tensor], seed: Tensor) -> Nest:
        x, sample_weight, per_example = batch
        maps: list[LinearMap] = []

        def run(mark: autodiff.Mark) -> Nest:
            outputs, taps = self._plan.tapped.forward(weights, x, mark)
            maps[:] = [tap.map for tap in taps]
            return outputs.values, (outputs, [tap[1:] for tap in taps])

        (outputs, tensors), pull_back = autodiff.vjp_at_marks(run)
        exact = self._fisher.exact_count(outputs)
        self.is_exact &= exact is not None
        calls = [[i for i, each in enumerate(maps) if each == linear] for linear in self._plan.maps]
        groups = [[Tap(maps[i], *tensors[i]) for i in own] for own in calls]
        patches = [[tap.map.patches(tap.inputs) for tap in group] for group in groups]

        def add_probe(index: Tensor, totals: list[Tensor]) -> Nest:
            found = pull_back(self._fisher.probe(outputs, sample_weight, index, seed))
            cotangents = [[found[i] for i in own] for own in calls]
            terms = map(self._of_probe, self._plan.maps, patches, cotangents)
            return index + 1, [total + term for total, term in zip(totals, terms, strict=True)]

        count, is_diagonal = exact or _RANDOM_PROBES, self._plan.kind == "diagonal"
        shapes = [(m.fan_in if is_diagonal else m.width, m.width) for m in self._plan.maps]
        totals = [ops.namespace().zeros(shape, "float64") for shape in shapes]
        if totals:
            totals = ops.while_loop(lambda i, _: i < count, add_probe, (0, totals))[1]
        inputs = [
            (0, 0, 0) if is_diagonal else _moment(*each, per_example)
            for each in zip(groups, patches, strict=True)
        ]
        sums = [(total, *each) for total, each in zip(totals, inputs, strict=True)]
        return count, outputs, sums

    def _of_probe(self, linear: LinearMap, patches: Nest, cotangents: Nest) -> Tensor:
        """Each argument has an entry for each call of the map."""
        pairs = [
            (a, by_place(g, linear.width))
            for a, g in zip(patches, cotangents, strict=True)
            if g is not None
        ]
        if not pairs:  # No scored head reads it.
            return ops.zeros([], "float64")
        if self._plan.kind == "kronecker":
            rows = [ops.reshape(g, [-1, linear.width]) for _, g in pairs]
            return ops.cast(ops.add_n([ops.inner_products(g, g) for g in rows]), "float64")
        if len(pairs) == 1 and pairs[0][0].shape[1] == 1:
            a, g = (ops.square(each[:, 0]) for each in pairs[0])
            return ops.cast(ops.inner_products(a, g), "float64")
        each = ops.add_n([ops.inner_products(a, g) for a, g in pairs])
        return ops.cast(ops.sum(ops.square(each), 0), "float64")

    def _gradients(self, batch: Nest, weights: list[Tensor], index: Tensor, seed: Tensor) -> Tensor:
        """`[examples, weights]`, for one probe."""
        chosen = [weights[i] for i in self._plan.others]

        def of_example(example: Nest) -> Tensor:
            def run(chosen: list[Tensor]) -> list[Tensor]:
                by_position = dict(zip(self._plan.others, chosen, strict=True))
                values = [by_position.get(i, value) for i, value in enumerate(weights)]
                return run_model(self._plan.function, values, example[0]).values

            found = autodiff.gradient(run, chosen, example[1])
            return ops.concatenate(
                [ops.cast(ops.reshape(g, [-1]), chosen[0].dtype) for g in found], 0
            )

        x, sample_weight, outputs = batch
        probe = self._fisher.probe(Outputs(*outputs), sample_weight, index, seed)
        return compiling.map_examples(of_example, (x, probe))


class Reservoir:
    """Keeps a uniform sample of the examples that have a target for one of the `heads`."""

    def __init__(self, names: list[str], heads: Sequence[int]) -> None:
        self._names, self._heads, self._rng = names, heads, np.random.default_rng(0)
        # An example or a joined batch, after its random key and its share of the room.
        self._kept: list[tuple[float, float, Rows]] = []
        self._largest_key, self._batch_size = 1.0, 1

    def add(self, batch: Rows) -> None:
        if not self._heads:
            return
        size, given = streams.count_examples(batch), head_weights(batch.sample_weight, self._names)
        counts = arrays.example_weights([given[head] for head in self._heads])
        keys, self._batch_size = self._rng.random(size), max(self._batch_size, size)
        is_read = np.ones(size, bool) if counts is None else counts > 0
        targets = sum(each.size for each in arrays.leaves(batch.y)) / _KEPT_TARGETS
        share = max(size / _KEPT_EXAMPLES, targets, arrays.count_bytes(batch) / _KEPT_BYTES)
        if not streams.is_joined(batch):
            chosen = np.flatnonzero(is_read & (keys < self._largest_key))
            share = min(share / size, 1 / _FEWEST_KEPT)
            self._kept += [(keys[i], share, arrays.take(batch, [i])) for i in chosen]
        elif is_read.any() and keys[0] < self._largest_key:
            self._kept.append((keys[0], share, arrays.copy(batch)))
        self._kept.sort(key=lambda each: each[0])
        count = int(np.searchsorted(np.cumsum([each[1] for each in self._kept]), 1)) + 1
        if count < len(self._kept):
            self._largest_key, self._kept = self._kept[count][0], self._kept[:count]

    def batches(self) -> list[Rows]:
        """The examples, with those of one shape in batches again."""
        groups = collections.defaultdict(list)
        for key, _, rows in self._kept:
            shapes = tuple(each.shape for each in arrays.leaves(rows))
            groups[shapes if all(shape[0] == 1 for shape in shapes) else key].append(rows)
        return [
            keras.tree.map_structure(arrays.join, *group[start : start + self._batch_size])
            for group in groups.values()
            for start in range(0, len(group), self._batch_size)
        ]


class _PlaceTerms(NamedTuple):
    """What a tap gives, with a row for each place of each example."""

    patches: Tensor
    d: Tensor
    counts: Tensor
    is_categorical: Tensor


class _OutputCurvature:
    """Sums one map's curvature, in float64."""

    def __init__(self, linear: LinearMap, kind: str) -> None:
        self._map, self._kind = linear, kind
        self._pending: list[list[np.ndarray]] = []
        self._sums: list[np.ndarray] = []
        self._count, self._rows, self._rank, self._pending_count = 0.0, 0, 0, 0
        columns = linear.fan_in * linear.width if kind == "full" else linear.fan_in + linear.width
        self._most_pending = max(_PENDING_BYTES // (8 * columns), 1)

    def add(self, rows: _PlaceTerms) -> None:
        self._pending.append([np.asarray(each) for each in rows])
        self._pending_count += len(rows.d)
        if self._pending_count >= self._most_pending:
            self._flush()

    def block(self, scales: Scales) -> Block:
        self._flush()
        if self._kind == "kronecker":
            inputs, outputs = self._sums
            factors = inputs / (self._count or 1), outputs
            return Block.kronecker(self._map.positions, scales, *factors, self._rows)
        [total] = self._sums
        if self._kind == "full":
            return Block.full(self._map.positions, scales, total, self._rank)
        return Block.diagonal(self._map.positions, scales, total)

    def _flush(self) -> None:
        """Adds the pending rows. One large product is faster than a product for each batch."""
        parts = [np.concatenate(each) for each in zip(*self._pending, strict=True)]
        for start in range(0, self._pending_count, self._most_pending):
            rows = [each[start : start + self._most_pending].astype(np.float64) for each in parts]
            is_data = rows[2] != 0
            a, d, counts, is_categorical = rows if is_data.all() else (r[is_data] for r in rows)
            p = None
            if is_categorical.any():  # A rounded count in place of the sum would add a direction.
                p = d / np.sqrt(np.where(is_categorical, d.sum(axis=1), np.inf))[:, np.newaxis]
            terms = self._terms(a, d, p, counts)
            self._sums = list(map(np.add, self._sums, terms)) if self._sums else terms
            self._count, self._rows = self._count + counts.sum(), self._rows + len(a)
            self._rank += int(d.size - is_categorical.sum())
        self._pending, self._pending_count = [], 0

    def _terms(
        self, a: np.ndarray, d: np.ndarray, p: np.ndarray | None, counts: np.ndarray
    ) -> list[np.ndarray]:
        if self._kind == "diagonal":
            return [np.square(a).T @ (d if p is None else d - p * p)]
        if self._kind == "kronecker":
            a = a * np.sqrt(counts[:, np.newaxis])
            return [a.T @ a, np.diag(d.sum(axis=0)) - (0 if p is None else p.T @ p)]
        width = self._map.width
        full = np.zeros((self._map.fan_in * width,) * 2)
        if p is not None:
            products = (a[:, :, np.newaxis] * p[:, np.newaxis]).reshape(len(a), len(full))
            full -= products.T @ products
        for unit in range(width):
            scaled = a * np.sqrt(d[:, unit : unit + 1])
            full[unit::width, unit::width] += scaled.T @ scaled
        return [full]


def _times_root(values: Tensor, counts: Tensor | None) -> Tensor:
    """Scales each target's values so that their products count `counts` times."""
    if counts is None:
        return values
    roots = ops.sqrt(ops.cast(broadcast_weights(counts, values), values.dtype))
    return unpadded(values, roots > 0) * roots


def _root_times(distribution: Distribution, information: Tensor, noise: Tensor) -> Tensor:
    """R times the noise, where R R' is the Fisher matrix."""
    scaled = ops.sqrt(information) * noise
    if distribution.task != "categorical":
        return scaled
    return scaled - information * ops.sum(scaled, -1, keepdims=True)


def _log_prob_of_a_sample(
    distribution: Distribution, counts: Tensor | None, seed: Tensor
) -> Tensor:
    """The Fisher matrix is the covariance of this term's gradient, even if it has no formula."""
    y = ops.stop_gradient(randomness.sample(distribution, seed))
    if counts is None:
        return distribution.log_prob(y)
    return distribution.marginal_log_prob(y, ops.cast(counts, "bool"))


def _moment(
    taps: Sequence[Tap], patches: Sequence[Tensor], per_example: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Without padding: the weighted sum of the patches' products, its weight, and their number."""
    products, count = [], ops.zeros([], "float64")
    number = count
    for tap, rows in zip(taps, patches, strict=True):
        mask, places = tap.mask, ops.ones_like(rows[..., 0])
        if mask is not None and tap.inputs.ndim == 3 and tap.map.layer.kernel.ndim == 2:
            rows, places = unpadded(rows, mask), unpadded(places, mask)
        if per_example is not None:  # The layer's rows may be steps, example after example.
            examples = ops.size(per_example)
            rows, places = (
                _times_root(ops.reshape(each, [examples, -1]), per_example)
                for each in (rows, places)
            )
        rows = ops.cast(ops.reshape(rows, [-1, tap.map.fan_in]), "float64")
        products.append(ops.inner_products(rows, rows))
        count = count + ops.sum(ops.square(ops.cast(places, "float64")))
        number = number + ops.sum(ops.cast(places > 0, "float64"))
    return ops.add_n(products), count, number

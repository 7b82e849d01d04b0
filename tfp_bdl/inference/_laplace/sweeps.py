"""One pass over the data, which sums the Gauss-Newton curvature of the chosen weights."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfp_bdl._backend import keras_internals, vectorizing
from tfp_bdl._base.types import Nest
from tfp_bdl._data import arrays
from tfp_bdl._model.function import Outputs, for_any_batch
from tfp_bdl.inference._laplace import output_layers
from tfp_bdl.inference._laplace.blocks import Block, Scales
from tfp_bdl.inference._laplace.fisher import RANDOM_PROBES, Fisher
from tfp_bdl.inference._laplace.plan import CurvaturePlan
from tfp_bdl.inference._laplace.taps import LinearMap, Tap, by_place, run_model
from tfp_bdl.likelihoods._targets import unpadded

_MOST_GRADIENTS = 2**25  # Numbers, of the examples whose own gradients are held at once.


class Sweep(abc.ABC):
    """It is given the batches one by one.

    Attributes:
        fit: The log-likelihood so far, and the number of targets.
        is_exact: False once random probes have been used.
    """

    def __init__(self, plan: CurvaturePlan, fisher: Fisher, weights: list[tf.Tensor]) -> None:
        self._plan, self._fisher, self._weights = plan, fisher, weights
        self.fit, self.is_exact = np.zeros(2), True

    @abc.abstractmethod
    def add(self, x: Nest, y: Nest) -> None:
        """They are nests of tensors."""

    @abc.abstractmethod
    def blocks(self, scales: Scales) -> list[Block]: ...


class OfOutputLayers(Sweep):
    def __init__(self, plan: CurvaturePlan, fisher: Fisher, weights: list[tf.Tensor]) -> None:
        super().__init__(plan, fisher, weights)
        self._sums = {each: output_layers.OutputCurvature(each, plan.kind) for each in plan.maps}
        self._run = tf.function(self._rows, autograph=False)

    def add(self, x: Nest, y: Nest) -> None:
        fit, rows = for_any_batch(self._run, (x, y), self._weights)
        self.fit += fit.numpy()
        for linear, own in zip(self._plan.calls, rows, strict=True):
            self._sums[linear].add(own)

    def blocks(self, scales: Scales) -> list[Block]:
        return [each.block(scales) for each in self._sums.values()]

    def _rows(self, batch: Nest, weights: list[tf.Tensor]) -> Nest:
        outputs, taps = self._plan.tapped.forward(weights, batch[0])
        pairs = zip(taps, self._plan.heads or (), strict=True)
        rows = [output_layers.rows_of(tap, head, outputs, self._fisher) for tap, head in pairs]
        return self._fisher.fit(outputs, batch[1]), rows


class ByBackpropagation(Sweep):
    """A backward pass for each probe. The weights of `plan.others` need each example's own."""

    def __init__(
        self, plan: CurvaturePlan, fisher: Fisher, weights: list[tf.Tensor], seed: int
    ) -> None:
        super().__init__(plan, fisher, weights)
        self._rng = np.random.default_rng(seed)
        self._of_maps: Nest = None
        self._of_others: Any = 0
        self._run, self._run_others = (
            tf.function(self._factors, autograph=False),
            tf.function(self._gradients, autograph=False),
        )
        sizes = [sum(math.prod(weights[i].shape) for i in plan.others), 1]
        sizes += [each.fan_in * each.width for each in plan.maps if plan.kind == "diagonal"]
        self._rows = max(_MOST_GRADIENTS // max(sizes), 1)

    def add(self, x: Nest, y: Nest) -> None:
        for start in range(0, len(arrays.leaves(x)[0]), self._rows):
            self._add(*arrays.take((x, y), slice(start, start + self._rows)))

    def blocks(self, scales: Scales) -> list[Block]:
        plan, found = self._plan, []
        for linear, (outputs, inputs, count) in zip(plan.maps, self._of_maps, strict=True):
            if plan.kind == "kronecker":
                found.append(Block.kronecker(linear.positions, scales, inputs / count, outputs))
            else:
                found.append(Block.diagonal(linear.positions, scales, outputs))
        make = Block.full if plan.kind == "full" else Block.diagonal
        return [*found, make(plan.others, scales, self._of_others)] if plan.others else found

    def _add(self, x: Nest, y: Nest) -> None:
        seed = tf.constant(self._rng.integers(2**30, size=2), tf.int32)
        fit, count, outputs, sums = for_any_batch(self._run, (x, y), self._weights, seed)
        self.fit += fit.numpy()
        sums = tf.nest.map_structure(lambda each: np.asarray(each, np.float64), sums)
        self._of_maps = (
            tf.nest.map_structure(np.add, self._of_maps, sums) if self._of_maps else sums
        )
        for index in range(count) if self._plan.others else ():
            rows = for_any_batch(
                self._run_others, (x, outputs), self._weights, tf.constant(index), seed
            )
            rows = np.asarray(rows, np.float64)
            is_full = self._plan.kind == "full"
            self._of_others += rows.T @ rows if is_full else np.einsum("ij,ij->j", rows, rows)

    def _factors(self, batch: Nest, weights: list[tf.Tensor], seed: tf.Tensor) -> Nest:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([weights[each.positions[0]] for each in self._plan.maps])
            outputs, taps = self._plan.tapped.forward(weights, batch[0])
        exact = self._fisher.exact_count(outputs)
        self.is_exact &= exact is not None
        groups = [[tap for tap in taps if tap.map == each] for each in self._plan.maps]
        patches = [[tap.map.patches(tap.inputs) for tap in group] for group in groups]

        def add_probe(index: tf.Tensor, totals: list[tf.Tensor]) -> Nest:
            probe = self._fisher.probe(outputs, index, seed)
            found = tape.gradient(outputs.values, [[t.outputs for t in g] for g in groups], probe)
            terms = map(self._of_probe, self._plan.maps, patches, found)
            return index + 1, [total + term for total, term in zip(totals, terms, strict=True)]

        count, is_diagonal = exact or RANDOM_PROBES, self._plan.kind == "diagonal"
        shapes = [(m.fan_in if is_diagonal else m.width, m.width) for m in self._plan.maps]
        totals = [tf.zeros(shape, tf.float64) for shape in shapes]
        if totals:
            loop = tf.while_loop(
                lambda i, _: i < count, add_probe, (0, totals), parallel_iterations=1
            )
            totals = loop[1]
        inputs = [
            (0, 0) if is_diagonal else _moment(*each) for each in zip(groups, patches, strict=True)
        ]
        sums = [(total, *each) for total, each in zip(totals, inputs, strict=True)]
        return self._fisher.fit(outputs, batch[1]), count, outputs, sums

    def _of_probe(self, linear: LinearMap, patches: Nest, cotangents: Nest) -> tf.Tensor:
        """Each argument has an entry for each call of the map."""
        pairs = [
            (a, by_place(tf.convert_to_tensor(g), linear.width))
            for a, g in zip(patches, cotangents, strict=True)
            if g is not None
        ]
        if not pairs:  # No scored head reads it.
            return tf.zeros([], tf.float64)
        if self._plan.kind == "kronecker":
            rows = [tf.reshape(g, [-1, linear.width]) for _, g in pairs]
            return tf.cast(tf.add_n([tf.matmul(g, g, transpose_a=True) for g in rows]), tf.float64)
        if len(pairs) == 1 and pairs[0][0].shape[1] == 1:
            a, g = (tf.square(each[:, 0]) for each in pairs[0])
            return tf.cast(tf.matmul(a, g, transpose_a=True), tf.float64)
        each = tf.add_n([tf.matmul(a, g, transpose_a=True) for a, g in pairs])
        return tf.cast(tf.reduce_sum(tf.square(each), 0), tf.float64)

    def _gradients(
        self, batch: Nest, weights: list[tf.Tensor], index: tf.Tensor, seed: tf.Tensor
    ) -> tf.Tensor:
        """`[examples, weights]`, for one probe."""
        chosen = [weights[i] for i in self._plan.others]

        def of_example(example: Nest) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(chosen)
                outputs = run_model(self._plan.function, weights, example[0])
            found = tape.gradient(outputs.values, chosen, example[1], unconnected_gradients="zero")
            return tf.concat([tf.cast(tf.reshape(g, [-1]), chosen[0].dtype) for g in found], 0)

        x, outputs = batch
        probe = self._fisher.probe(Outputs(*outputs), index, seed)
        return vectorizing.map_examples(of_example, (x, probe))


def _moment(taps: Sequence[Tap], patches: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """The sum of the patches' outer products, and their number, without padding."""
    products, count = [], tf.zeros([], tf.float64)
    for tap, rows in zip(taps, patches, strict=True):
        mask, places = keras_internals.mask_of(tap.inputs), tf.ones_like(rows[..., 0], tf.float64)
        if mask is not None and tap.inputs.shape.rank == 3 and tap.map.layer.kernel.ndim == 2:
            rows, places = unpadded(rows, mask), unpadded(places, mask)
        rows = tf.cast(tf.reshape(rows, [-1, tap.map.fan_in]), tf.float64)
        products.append(tf.matmul(rows, rows, transpose_a=True))
        count += tf.reduce_sum(places)
    return tf.add_n(products), count

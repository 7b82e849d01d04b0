"""The curvature of layers that give a head's parameters directly. It needs no backward pass.

At each place the Fisher matrix in the layer's outputs is diag(d) - p p', where p is zero but for a
categorical head.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfp_bdl._backend import graphs
from tfp_bdl._model.function import Outputs
from tfp_bdl.inference._laplace.blocks import Block, Scales
from tfp_bdl.inference._laplace.fisher import Fisher
from tfp_bdl.inference._laplace.taps import LinearMap, Tap, by_place
from tfp_bdl.likelihoods import Categorical, _scoring, _targets
from tfp_bdl.likelihoods._targets import unpadded

_COPYING = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims"}
_AFFINE = {"Mul", "AddV2", "Sub", "ConcatV2"}  # With a constant, as for `LearnedScale`.
_PENDING_BYTES = 32 * 2**20


class PlaceTerms(NamedTuple):
    """Each has a row for each place of each example."""

    patches: tf.Tensor
    d: tf.Tensor
    p: tf.Tensor | None


def heads_of(
    program: graphs.Program, outputs: Outputs, taps: Sequence[Tap], fisher: Fisher
) -> list[int] | None:
    """For each tap, the scored head that it gives; None unless the heads are linear in them all."""
    reaches = [program.downstream([tap.outputs.op], through=graphs.reads_values) for tap in taps]
    heads = [[h for h in fisher.heads if outputs.values[h].op in reach] for reach in reaches]
    if any(len(each) != 1 for each in heads) or len({h for [h] in heads}) < len(taps):
        return None
    for tap, reach, [head] in zip(taps, reaches, heads, strict=True):
        tensor, likelihood = outputs.values[head], fisher.likelihoods[head]
        law = _scoring.law_of(likelihood, tensor)
        is_categorical = law.task == "categorical"
        ending = _targets.ending_of(tensor)
        if is_categorical:
            squash = "Softmax" if not getattr(likelihood, "from_logits", True) else None
            is_plain = type(likelihood) is Categorical and tensor.shape[-1] == tap.map.width
            if not is_plain or (ending[0].type if ending else None) != squash:
                return None
        elif ending and ending[0].type == "Softmax":
            return None
        allowed = _COPYING if is_categorical else _COPYING | _AFFINE
        while tensor is not tap.outputs:
            sources = [each for each in tensor.op.inputs if each.op in reach]
            is_allowed = tensor.op.type in allowed or tensor.op in ending[:1]
            if len(sources) != 1 or not is_allowed or _spreads(tensor, sources[0]):
                return None
            [tensor] = sources
        if not law.information():
            return None
    return [head for [head] in heads]


def rows_of(tap: Tap, head: int, outputs: Outputs, fisher: Fisher) -> PlaceTerms:
    law, mask = _scoring.law_of(fisher.likelihoods[head], outputs.values[head]), outputs.masks[head]
    patches = tap.map.patches(tap.inputs)
    if law.task == "categorical":
        d = p = unpadded(law.arranged("float64").mean(), mask)
    else:
        roots = [(each, unpadded(tf.sqrt(info), mask)) for each, info in law.information()]
        slopes = [tf.gradients(each, tap.outputs, root)[0] for each, root in roots]
        d, p = tf.add_n([tf.square(by_place(each, tap.map.width)) for each in slopes]), None
    if mask is not None:  # Padding must not count in the mean of the patches' products.
        is_data = tf.reduce_any(tf.reshape(d, [*tf.unstack(tf.shape(patches)[:2]), -1]) > 0, -1)
        patches = tf.where(is_data[..., tf.newaxis], patches, np.nan)
    d, p = (each if each is None else tf.reshape(each, [-1, tap.map.width]) for each in (d, p))
    return PlaceTerms(tf.reshape(patches, [-1, tap.map.fan_in]), d, p)


class OutputCurvature:
    """Sums one map's curvature, in float64."""

    def __init__(self, linear: LinearMap, kind: str) -> None:
        self._map, self._kind = linear, kind
        self._pending: list[list[np.ndarray]] = []
        self._sums: list[np.ndarray] = []
        self._count = self._pending_count = 0
        columns = linear.fan_in * linear.width if kind == "full" else linear.fan_in + linear.width
        self._most_pending = max(_PENDING_BYTES // (8 * columns), 1)

    def add(self, rows: PlaceTerms) -> None:
        self._pending.append([each.numpy() for each in rows if each is not None])
        self._pending_count += len(rows.d)
        if self._pending_count >= self._most_pending:
            self._flush()

    def block(self, scales: Scales) -> Block:
        self._flush()
        if self._kind == "kronecker":
            inputs, outputs = self._sums
            return Block.kronecker(self._map.positions, scales, inputs / self._count, outputs)
        make = Block.full if self._kind == "full" else Block.diagonal
        return make(self._map.positions, scales, *self._sums)

    def _flush(self) -> None:
        """Large products are faster than a batch's."""
        parts = [np.concatenate(each) for each in zip(*self._pending, strict=True)]
        for start in range(0, self._pending_count, self._most_pending):
            rows = [each[start : start + self._most_pending].astype(np.float64) for each in parts]
            is_data = ~np.isnan(rows[0][:, 0]) | rows[1].any(axis=1)
            terms = self._terms(*(rows if is_data.all() else [each[is_data] for each in rows]))
            self._sums = list(map(np.add, self._sums, terms)) if self._sums else terms
            self._count += is_data.sum()
        self._pending, self._pending_count = [], 0

    def _terms(self, a: np.ndarray, d: np.ndarray, p: np.ndarray | None = None) -> list[np.ndarray]:
        if self._kind == "diagonal":
            return [np.square(a).T @ (d if p is None else d - p * p)]
        if self._kind == "kronecker":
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


def _spreads(result: tf.Tensor, source: tf.Tensor) -> bool:
    """Whether arithmetic broadcasts one of the layer's outputs to several of the head's."""
    is_arithmetic = result.op.type in _AFFINE - {"ConcatV2"}
    return is_arithmetic and result.shape.as_list() != source.shape.as_list()

"""The noise of each output of the heads that were trained on a mean squared error."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._backend import compiling
from tfp_bdl._base import Nest, Progress, Tensor
from tfp_bdl._data import arrays
from tfp_bdl._inference.laplace_layers import run_model
from tfp_bdl._model import ModelFunction, Outputs, head_targets, per_head
from tfp_bdl.likelihoods import Likelihoods, read_targets, unpadded

Batches: TypeAlias = Iterator[tuple[Nest, Nest]]

# It stands for a normal whose scale is still to be found.
UNKNOWN = likelihoods.Normal(1.0, dtype="float64")


class NoiseScales:
    """The root mean squared errors of the heads whose likelihood is `UNKNOWN`.

    Args:
        likelihood: As `laplace` read it from the loss.
        names: Those of all the heads.
        function: The model's.
        traced: Its outputs.
    """

    def __init__(
        self, likelihood: Likelihoods, names: list[str], function: ModelFunction, traced: Outputs
    ) -> None:
        self._likelihood, self._names, self._function = likelihood, names, function
        self._of_heads = per_head(likelihood, names)
        declared = getattr(function.model, "outputs", None) or traced.values
        # By head, the sum of each output's squared errors, and their number.
        self._sums = {
            head: np.zeros((2, _count_noises(declared[head], traced.masks[head])))
            for head, each in enumerate(self._of_heads)
            if each is UNKNOWN
        }

    @property
    def scale_all_heads(self) -> bool:
        """Whether a common factor on them is a factor on the whole curvature."""
        return all(each is UNKNOWN or each is None for each in self._of_heads)

    @property
    def need_a_pass(self) -> bool:
        """They do not if the marginal likelihood is to set the only one."""
        return sum(each.shape[1] for each in self._sums.values()) > int(self.scale_all_heads)

    def squared_error(self, log_likelihood: float, num_targets: float) -> float:
        """Of all the targets, in units of their scales, if `scale_all_heads`."""
        if self.need_a_pass or not self._sums:
            return num_targets
        [(squares, counts)] = self._sums.values()
        variance = _scales(squares, counts).item() ** 2
        return -2 * log_likelihood - num_targets * math.log(2 * math.pi * variance)

    def measure(
        self,
        weights: list[Tensor],
        batches: Batches,
        again: Callable[[], Batches] | None,
        progress: Progress,
    ) -> Batches:
        """Returns all the batches anew. Without `again`, those that it reads are held for that."""
        if not self._sums:
            return batches
        if again is None or not self.need_a_pass:
            ahead, batches = itertools.tee(batches)
            self._add_all(weights, ahead, progress)
            return batches
        self._add_all(weights, batches, progress)
        return again()

    def as_likelihood(self, factor: float = 1.0, dtype: str | None = None) -> Likelihoods:
        """With normals of these scales, times the factor, in place of `UNKNOWN`."""
        normals = {
            head: likelihoods.Normal(np.squeeze(factor * _scales(*each)).tolist(), dtype=dtype)
            for head, each in self._sums.items()
        }
        if not keras.tree.is_nested(self._likelihood):  # One loss serves every head.
            listed: list[Any] = list(normals.values()) or [self._likelihood]
            return listed if len(listed) > 1 else listed[0]
        found = keras.tree.flatten(self._likelihood)
        places = keras.tree.pack_sequence_as(self._likelihood, list(range(len(found))))
        for head, normal in normals.items():
            found[per_head(places, self._names)[head]] = normal
        return keras.tree.pack_sequence_as(self._likelihood, found)

    def _add_all(
        self, weights: list[Tensor], batches: Iterable[tuple[Nest, Nest]], progress: Progress
    ) -> None:
        run = compiling.jit(lambda x, weights: run_model(self._function, weights, x))
        is_unknown = [each is UNKNOWN for each in self._of_heads]
        for x, y in map(arrays.as_tensors, batches):
            values, masks = compiling.for_any_batch(run, x, weights)
            targets = head_targets(y, self._names, is_unknown)
            for head, total in self._sums.items():
                self._sums[head] = _added(total, _terms(targets[head], values[head], masks[head]))
            if self.need_a_pass:
                progress.advance()
            elif all(squares.any() for squares, _ in self._sums.values()):
                return  # Any scale of about the right size will do as the unit of the factor.


def _count_noises(head: Tensor, mask: Tensor | None) -> int:
    """One for each output along the last axis, unless that is of examples or of steps."""
    leading_axes = 1 if mask is None else len(mask.shape)
    return (head.shape[-1] or 1) if len(head.shape) > leading_axes else 1


def _terms(y: Nest, means: Tensor, mask: Tensor | None) -> np.ndarray:
    """Each target's squared error, and then a 1 for each; zeros at padding."""
    means, mask = np.asarray(means).astype(np.float64), None if mask is None else np.asarray(mask)
    errors = np.asarray(read_targets(UNKNOWN, np.asarray(y), means, mask)) - means
    terms = np.stack([unpadded(each, mask) for each in (np.square(errors), np.ones_like(errors))])
    if not np.isfinite(terms).all():
        raise FloatingPointError("The model's outputs are not finite. Check it on `x`.")
    return terms


def _added(total: np.ndarray, terms: np.ndarray) -> np.ndarray:
    if total.shape[1] != terms.shape[-1]:  # An axis whose length varies has one noise.
        total = total.sum(axis=1, keepdims=True)
    return total + terms.reshape(2, -1, total.shape[1]).sum(axis=1)


def _scales(squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """An output with no error, such as a constant one, gets the least noise of the others."""
    if not (has_error := squares > 0).any():
        raise ValueError(
            "The model fits its targets exactly, so their noise cannot be estimated. Give the "
            "`likelihood`, such as `likelihoods.Normal(scale)`."
        )
    scales = np.sqrt(squares / np.maximum(counts, 1))
    return np.where(has_error, scales, scales[has_error].min())

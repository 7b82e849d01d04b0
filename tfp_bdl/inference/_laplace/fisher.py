"""The likelihood's Fisher matrix in the model's outputs, as a sum of outer products of probes."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from tfp_bdl._backend import autodiff, ops, randomness
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._model.function import Outputs
from tfp_bdl._model.heads import head_targets
from tfp_bdl.likelihoods import Likelihood, _scoring
from tfp_bdl.likelihoods._laws import Law
from tfp_bdl.likelihoods._targets import count_elements, unpadded

MOST_EXACT = 128  # Outputs of an example. Each takes a backward pass.
RANDOM_PROBES = 32


@dataclasses.dataclass(frozen=True)
class Fisher:
    """Its methods take the outputs of a pass."""

    likelihoods: list[Any]  # One per head, or None.
    names: list[str]

    def fit(self, outputs: Outputs, y: Nest) -> Tensor:
        """The log-likelihood, and the number of targets, as `float64[2]`."""
        targets = head_targets(y, self.names, [each is not None for each in self.likelihoods])
        total = ops.zeros([2], "float64")
        for head, likelihood, values, mask in self._scored(outputs):
            each = ops.cast(_scoring.log_probs(likelihood, targets[head], values, mask), "float64")
            total += ops.stack([ops.sum(each), ops.sum(unpadded(ops.ones_like(each), mask))])
        return total

    def exact_count(self, outputs: Outputs) -> int | None:
        """How many probes give the matrix exactly; None if they are to be random."""
        laws = [_scoring.law_of(each, values) for _, each, values, _ in self._scored(outputs)]
        sizes: list[Any] = [
            count_elements(p.shape[1:]) for law in laws for p, _ in law.information()
        ]
        is_known = all(law.information() for law in laws) and None not in sizes
        return sum(sizes) if is_known and sum(sizes) <= MOST_EXACT else None

    def probe(self, outputs: Outputs, index: Tensor, seed: Tensor) -> list[Tensor]:
        """A cotangent for each head. `seed` is an `int32[2]`."""
        is_exact, start = self.exact_count(outputs) is not None, 0
        cotangents = [ops.zeros_like(values) for values in outputs.values]
        seed = randomness.fold_in(seed, index)

        def noise_like(parameter: Tensor) -> Tensor:
            nonlocal start
            if is_exact:
                size = math.prod(shape := parameter.shape[1:])
                start += size
                return ops.reshape(ops.one_hot(index + size - start, size, parameter.dtype), shape)
            start += 1
            signs = randomness.signs(ops.dynamic_shape(parameter), seed + start)
            return ops.cast(signs, parameter.dtype)

        def probed(head: int, likelihood: Likelihood, mask: Tensor, values: Tensor) -> Tensor:
            law = _scoring.law_of(likelihood, values)
            terms = [
                parameter * ops.stop_gradient(_root_times(law, each, noise_like(parameter)))
                for parameter, each in law.information()
            ] or [_score_of_a_sample(law, seed - head)]
            return ops.add_n([ops.sum(unpadded(term, mask)) for term in terms])

        gain = 1.0 if is_exact else RANDOM_PROBES**-0.5
        for head, likelihood, values, mask in self._scored(outputs):
            total = functools.partial(probed, head, likelihood, mask)
            cotangents[head] = gain * autodiff.gradient(total, ops.identity(values))
        return cotangents

    def _scored(self, outputs: Outputs) -> Iterator[tuple[int, Likelihood, Tensor, Tensor]]:
        for head, likelihood in enumerate(self.likelihoods):
            if likelihood is not None:
                yield head, likelihood, outputs.values[head], outputs.masks[head]

    @functools.cached_property
    def heads(self) -> list[int]:
        """Those that are scored."""
        return [head for head, each in enumerate(self.likelihoods) if each is not None]


def _root_times(law: Law, information: Tensor, noise: Tensor) -> Tensor:
    """R times the noise, where R R' is the Fisher matrix."""
    scaled = ops.sqrt(information) * noise
    if law.task != "categorical":
        return scaled
    return scaled - information * ops.sum(scaled, -1, keepdims=True)


def _score_of_a_sample(law: Law, seed: Tensor) -> Tensor:
    """Where the Fisher matrix has no formula: it is the covariance of this one's gradient."""
    return law.log_prob(ops.stop_gradient(randomness.sample(law, seed)))

"""The likelihood's Fisher matrix in the model's outputs, as a sum of outer products of probes."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfp_bdl._base.types import Nest
from tfp_bdl._model.function import Outputs
from tfp_bdl._model.heads import head_targets
from tfp_bdl.likelihoods import Likelihood, _scoring
from tfp_bdl.likelihoods._laws import Law
from tfp_bdl.likelihoods._targets import unpadded

MOST_EXACT = 128  # Outputs of an example. Each takes a backward pass.
RANDOM_PROBES = 32


@dataclasses.dataclass(frozen=True)
class Fisher:
    """Its methods take the outputs of a pass that is being traced."""

    likelihoods: list[Any]  # One per head, or None.
    names: list[str]

    def fit(self, outputs: Outputs, y: Nest) -> tf.Tensor:
        """The log-likelihood, and the number of targets, as `float64[2]`."""
        targets = head_targets(y, self.names, [each is not None for each in self.likelihoods])
        total = tf.zeros([2], tf.float64)
        for head, likelihood, values, mask in self._scored(outputs):
            each = tf.cast(_scoring.log_probs(likelihood, targets[head], values, mask), tf.float64)
            total += [tf.reduce_sum(each), tf.reduce_sum(unpadded(tf.ones_like(each), mask))]
        return total

    def exact_count(self, outputs: Outputs) -> int | None:
        """How many probes give the matrix exactly; None if they are to be random."""
        laws = [_scoring.law_of(each, values) for _, each, values, _ in self._scored(outputs)]
        sizes = [p.shape[1:].num_elements() for law in laws for p, _ in law.information()]
        is_known = all(law.information() for law in laws) and None not in sizes
        return sum(sizes) if is_known and sum(sizes) <= MOST_EXACT else None

    def probe(self, outputs: Outputs, index: tf.Tensor, seed: tf.Tensor) -> list[tf.Tensor]:
        """A cotangent for each head. `seed` is an `int32[2]`."""
        is_exact, start = self.exact_count(outputs) is not None, 0
        cotangents = [tf.zeros_like(values) for values in outputs.values]
        seed = tf.random.fold_in(seed, index)

        def noise_like(parameter: tf.Tensor) -> tf.Tensor:
            nonlocal start
            if is_exact:
                shape = parameter.shape[1:]
                pick = tf.one_hot(index - start, shape.num_elements(), dtype=parameter.dtype)
                start += shape.num_elements()
                return tf.reshape(pick, shape)
            start += 1
            uniform = tf.random.stateless_uniform(tf.shape(parameter), seed + start)
            return 2 * tf.cast(uniform < 0.5, parameter.dtype) - 1

        for head, likelihood, values, mask in self._scored(outputs):
            with tf.GradientTape() as tape:
                tape.watch(values := tf.identity(values))
                law = _scoring.law_of(likelihood, values)
                terms = [
                    parameter * tf.stop_gradient(_root_times(law, each, noise_like(parameter)))
                    for parameter, each in law.information()
                ] or [_score_of_a_sample(likelihood, law, values, seed - head)]
                total = tf.add_n([tf.reduce_sum(unpadded(term, mask)) for term in terms])
            gain = 1.0 if is_exact else RANDOM_PROBES**-0.5
            cotangents[head] = gain * tf.convert_to_tensor(tape.gradient(total, values))
        return cotangents

    def _scored(self, outputs: Outputs) -> Iterator[tuple[int, Likelihood, tf.Tensor, tf.Tensor]]:
        for head, likelihood in enumerate(self.likelihoods):
            if likelihood is not None:
                yield head, likelihood, outputs.values[head], outputs.masks[head]

    @functools.cached_property
    def heads(self) -> list[int]:
        """Those that are scored."""
        return [head for head, each in enumerate(self.likelihoods) if each is not None]


def _root_times(law: Law, information: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """R times the noise, where R R' is the Fisher matrix."""
    scaled = tf.sqrt(information) * noise
    if law.task != "categorical":
        return scaled
    return scaled - information * tf.reduce_sum(scaled, -1, keepdims=True)


def _score_of_a_sample(
    likelihood: Likelihood, law: Law, values: tf.Tensor, seed: tf.Tensor
) -> tf.Tensor:
    """For a user's distribution. The Fisher matrix is the covariance of its gradient."""
    distribution = likelihood.distribution(_scoring.cast_outputs(likelihood, values))
    return law.log_prob(tf.stop_gradient(distribution.sample(seed=seed)))

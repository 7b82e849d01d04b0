"""Predictions of a model that draws noise of its own, and the split of their uncertainty.

The mixture's components differ in their draw and in their noise. Only the first difference is
epistemic: it is the disagreement of the draws' means, once each is averaged over the noise.
"""

import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, TensorLike, checks
from tfp_bdl._model import Outputs, common_keys
from tfp_bdl._posterior.predicting import Chunk, Passes
from tfp_bdl.likelihoods import ModelPrediction, Prediction, draw_means

_UNSEEDED = (
    "The model draws noise from `tf.random`, which cannot be repeated, so it cannot be told apart "
    "from the uncertainty in the weights. Draw it with `keras.random` instead."
)


class Reruns:
    """Runs a prediction's inputs again under other noise, for the summaries that need that."""

    def __init__(self, passes: Passes, weights: np.ndarray) -> None:
        """`passes` has run all its data, and `weights` are the draws' shares of the mixture."""
        self._draws, self._batches, self._heads = passes.draws, passes.batches, passes.likelihoods
        self.weights = weights
        self.is_seeded = not any(each.has_unseeded_noise for each in passes.draws.functions)

    def predictions(self, passes: Passes, outputs: Outputs) -> list[Prediction | None]:
        """As `passes.predictions`, but with the model's noise counted as aleatoric."""
        found = passes.predictions(outputs, np.tile(self.weights, len(passes.noises)))
        for head, plain in enumerate(found):
            if plain is not None:
                options = {"weights": plain.weights, "mask": plain.mask, **passes.facts_of(head)}
                found[head] = NoisyPrediction(
                    plain.outputs, plain.likelihood, reruns=self, head=head, **options
                )
        return found

    @functools.cached_property
    def means(self) -> list[np.ndarray]:
        """Per head, each draw's means or else its outputs, averaged over the noise."""
        draws, by_chunk = range(len(self.weights)), []
        keys = common_keys(len(draws))
        for chunk in self._chunks():
            totals: Any = [0.0] * len(self._heads)
            for noise in keys:
                found = map(means_of, chunk.run(draws, noise).values, self._heads)
                totals = [total + each for total, each in zip(totals, found, strict=True)]
            by_chunk.append(totals)
        return [np.concatenate(parts, axis=1) / len(keys) for parts in zip(*by_chunk, strict=True)]

    def joint_outputs(self, head: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """`[count, examples, ...]`. Each row has one draw, and new noise for each example."""
        draws, by_chunk = rng.choice(len(self.weights), count, p=self.weights), []
        for chunk in self._chunks():
            keys = rng.integers(2**32, size=(count, 1, 2), dtype="uint32")
            keys = np.broadcast_to(keys, (count, len(self.weights), 2))
            each = (
                chunk.run(range(draw, draw + 1), noise, shares_noise=False).values[head]
                for draw, noise in zip(draws, keys, strict=True)
            )
            by_chunk.append(np.concatenate(list(each)))
        return np.concatenate(by_chunk, axis=1)

    def _chunks(self) -> Iterator[Chunk]:
        return iter(Passes(self._draws, None, iter(self._batches), batch_size=1, verbose=0))


class NoisyPrediction(ModelPrediction):
    """One head's prediction; `Prediction` documents the methods. `head` is its position."""

    def __init__(self, *args: Any, reruns: Reruns, head: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self._reruns, self._head = reruns, head
        self._rerun_rows = np.arange(len(self))  # Its examples' positions in the reruns.

    def __getitem__(self, rows: int | slice | TensorLike) -> Self:
        part = super().__getitem__(rows)
        part._rerun_rows = np.atleast_1d(self._rerun_rows[rows])  # noqa: SLF001
        for cached in ("_of_draws", "_parts"):
            vars(part).pop(cached, None)
        return part

    def epistemic(self) -> np.ndarray:
        return np.array(self._parts[0])

    def aleatoric(self) -> np.ndarray:
        return np.array(self._parts[1])

    def stddev(self) -> np.ndarray:
        return self._of_draws.stddev() if self._spreads_over_draws else super().stddev()

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        return (
            self._of_draws.interval(level) if self._spreads_over_draws else super().interval(level)
        )

    def quantile(self, q: TensorLike) -> np.ndarray:
        return self._of_draws.quantile(q) if self._spreads_over_draws else super().quantile(q)

    def sample(self, num_samples: int, *, seed: int | None = None) -> np.ndarray:
        rng = np.random.default_rng(checks.seed(seed))
        outputs = self._reruns.joint_outputs(
            self._head, checks.integer("num_samples", num_samples), rng
        )[:, self._rerun_rows]
        as_one_draw = Prediction(outputs.reshape(1, -1, *outputs.shape[2:]), self.likelihood)
        [flat] = as_one_draw.sample(1, seed=int(rng.integers(2**31)))
        return flat.reshape(*outputs.shape[:2], *flat.shape[1:])

    @property
    def _spreads_over_draws(self) -> bool:
        """Whether a spread is that of a classifier's probabilities, without the noise's share."""
        return self.task != "regression" and self._reruns.is_seeded

    @functools.cached_property
    def _of_draws(self) -> Prediction:
        if not self._reruns.is_seeded:
            raise NotImplementedError(_UNSEEDED)
        means, reader = self._reruns.means[self._head], likelihood_of_means(self.task)
        return Prediction(means[:, self._rerun_rows], reader, weights=self._reruns.weights)

    @functools.cached_property
    def _parts(self) -> tuple[Tensor, Tensor]:
        parts = self._of_draws.epistemic(), super().epistemic(), super().aleatoric()
        with ops.in_numpy():
            return split_uncertainty(*parts)


def means_of(outputs: np.ndarray, likelihood: likelihoods.Likelihood | None) -> np.ndarray:
    """Each draw's means or class probabilities, or else its outputs."""
    try:
        return outputs if likelihood is None else draw_means(Prediction(outputs, likelihood))
    except NotImplementedError:  # A user's distribution may have no mean.
        return outputs


def likelihood_of_means(task: str) -> likelihoods.Likelihood:
    """A likelihood whose outputs are a task's means or probabilities themselves."""
    if task == "regression":
        return likelihoods.Normal(1.0)
    kind = likelihoods.Bernoulli if task == "binary" else likelihoods.Categorical
    return kind(from_logits=False)


def split_uncertainty(
    of_draws: Tensor, of_components: Tensor, of_likelihood: Tensor
) -> tuple[Tensor, Tensor]:
    """The epistemic and the aleatoric part, which add up to the mixture's whole uncertainty."""
    epistemic = ops.minimum(of_draws, of_components)
    return epistemic, of_likelihood + (of_components - epistemic)

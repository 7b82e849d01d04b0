"""Turning the outputs of draws into a `Prediction` for each head."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, TensorLike, checks
from tfp_bdl._data import Rows
from tfp_bdl._model import Outputs, common_keys, per_head
from tfp_bdl._posterior.passes import Chunk, Passes
from tfp_bdl._posterior.running import DrawCache
from tfp_bdl.likelihoods import (
    Likelihoods,
    ModelPrediction,
    Prediction,
    check_last_layer,
    draw_means,
    look_like_probabilities,
)

# MERGED _noisy:
# The prediction of a model that draws noise of its own, and the split of its uncertainty.
#
# The mixture's components differ in their draw and in their noise. Only the first is epistemic: it
# is the disagreement of the draws' means, once each is averaged over the noise.


_UNSEEDED = (
    "The model draws noise from `tf.random`, which cannot be repeated, so it cannot be told apart "
    "from the doubt about the weights. Draw it with `keras.random` instead."
)


def reader_of_means(task: str) -> likelihoods.Likelihood:
    """A likelihood whose outputs are a task's means or probabilities themselves."""
    if task == "regression":
        return likelihoods.Normal(1.0)
    kind = likelihoods.Bernoulli if task == "binary" else likelihoods.Categorical
    return kind(from_logits=False)


def split(of_draws: Tensor, of_components: Tensor, of_likelihood: Tensor) -> tuple[Tensor, Tensor]:
    """The epistemic and the aleatoric part, which add up to the mixture's whole uncertainty."""
    epistemic = ops.minimum(of_draws, of_components)
    return epistemic, of_likelihood + (of_components - epistemic)


class Reruns:
    """Runs a prediction's inputs again under other noise, for the summaries that need that."""

    def __init__(
        self, lineup: DrawCache, batches: list[Rows], heads: list[Any], weights: np.ndarray
    ) -> None:
        """`heads` has each one's likelihood or None, and `weights` each draw's share."""
        self._lineup, self._batches, self._heads, self.weights = lineup, batches, heads, weights
        self.is_seeded = not any(each.has_unseeded_noise for each in lineup.functions)

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._lineup.draws, self._batches, self._heads, self.weights, self.is_seeded
        return _unpickled, state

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
        """`[count, examples, ...]`. Each has one draw, and other noise for each example."""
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
        return iter(Passes(self._lineup, iter(self._batches), None, batch_size=1, verbose=0))


class NoisyPrediction(ModelPrediction):
    """`Prediction` defines its methods. `head` is its position among the model's outputs."""

    def __init__(self, *args: Any, reruns: Reruns, head: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self._reruns, self._head = reruns, head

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
        )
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
        means, reader = self._reruns.means[self._head], reader_of_means(self.task)
        return Prediction(means, reader, weights=self._reruns.weights)

    @functools.cached_property
    def _parts(self) -> tuple[Tensor, Tensor]:
        return split(self._of_draws.epistemic(), super().epistemic(), super().aleatoric())


def means_of(outputs: np.ndarray, likelihood: likelihoods.Likelihood | None) -> np.ndarray:
    """Each draw's means or class probabilities, or else its outputs."""
    try:
        return outputs if likelihood is None else draw_means(Prediction(outputs, likelihood))
    except NotImplementedError:  # A user's distribution may have no mean.
        return outputs


def _unpickled(draws: Any, batches: Any, heads: Any, weights: Any, is_seeded: bool) -> Reruns:
    reruns = Reruns(DrawCache(draws), batches, heads, weights)
    reruns.is_seeded = is_seeded
    return reruns


# MERGED _predicting


# Turns outputs and the draws' weights into a prediction per head, or None where it is not scored.
Predict = Callable[[Outputs, np.ndarray], list[Prediction | None]]


def require_posterior_likelihood(likelihood: Likelihoods) -> None:
    if not any(leaf is not None for leaf in keras.tree.flatten(likelihood)):
        raise ValueError(
            "This posterior needs a `likelihood`, since the model's loss was not one. Use "
            "`posterior.with_likelihood(tfp_bdl.likelihoods.Normal(scale))`, say, or "
            "`predict_draws` for the raw outputs."
        )


def predictor(likelihood: Likelihoods, passes: Passes) -> Predict:
    likelihoods = per_head(likelihood, passes.head_names)

    def check_last_layers() -> None:
        for function in passes.lineup.functions:
            for likelihood, is_squashed in zip(likelihoods, function.is_squashed, strict=False):
                if likelihood is not None:
                    check_last_layer(likelihood, is_squashed=is_squashed)

    def predict(outputs: Outputs, weights: np.ndarray) -> list[Prediction | None]:
        check_last_layers()  # Again, for the chains that had not been traced.
        for likelihood, values in zip(likelihoods, outputs.values, strict=True):
            if getattr(likelihood, "from_logits", False):
                check_last_layer(likelihood, is_squashed=look_like_probabilities(values[0]))
        heads = enumerate(zip(likelihoods, *outputs, strict=True))
        return [
            likelihood
            and ModelPrediction(values, likelihood, weights=weights, mask=mask, **_of(passes, head))
            for head, (likelihood, values, mask) in heads
        ]

    check_last_layers()
    return predict


def predict_all(
    likelihood: Likelihoods, passes: Passes, weights: np.ndarray
) -> tuple[Outputs, list[Prediction | None], Reruns | None]:
    """Runs all the data. There are reruns only for a model with noise of its own."""
    predict, repeats = predictor(likelihood, passes), len(passes.noises)
    outputs = passes.run_all()
    predictions = predict(outputs, np.tile(weights, repeats))
    if not passes.has_noise:
        return outputs, predictions, None
    heads = per_head(likelihood, passes.head_names)
    reruns = Reruns(passes.lineup, passes.batches, heads, weights)

    def noisy(head: int, plain: Prediction) -> Prediction:
        options = {"weights": plain.weights, "mask": plain.mask, **_of(passes, head)}
        return NoisyPrediction(plain.outputs, plain.likelihood, reruns=reruns, head=head, **options)

    return outputs, [each and noisy(head, each) for head, each in enumerate(predictions)], reruns


def _of(passes: Passes, head: int) -> dict[str, Any]:
    """What a `ModelPrediction` knows of a head."""
    places = "y", f"y[{passes.head_names[head]!r}]", f"y[{head}]"
    labels = next(filter(None, map(passes.columns.get, places)), None)
    lost = (each.masks_lost_in[head] for each in passes.lineup.functions if each.masks_lost_in)
    return {
        "columns": {"y": labels} if labels else {},
        "mask_lost_in": next(filter(None, lost), None),
    }

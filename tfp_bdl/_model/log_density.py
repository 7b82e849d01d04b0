"""A model's log-likelihood and log prior, as functions of its weights."""

import dataclasses
from collections.abc import Callable, Sequence

import keras

from tfp_bdl import priors
from tfp_bdl._backend import autodiff, ops
from tfp_bdl._base import Nest, Tensor, TensorLike
from tfp_bdl._data import Rows
from tfp_bdl._keras import apply, keras_internals
from tfp_bdl._model.function import forward_pass
from tfp_bdl._model.heads import scored_heads
from tfp_bdl._model.preprocessing import batch_for, build_preprocessor, mark_preprocessed
from tfp_bdl.likelihoods import Likelihoods, combine_weights, log_probs, sum_per_example


class NotFixedError(ValueError):
    """The model has no log density: it is random, has running statistics, or adds a loss."""


@dataclasses.dataclass(frozen=True)
class VariablePrior:
    """One variable's prior: a `Prior` and a Keras regularizer, either of which may be None.

    A regularizer's penalty is on the scale of the mean loss, so it counts `num_data` times.
    """

    prior: priors.Prior | None
    regularizer: Callable[[Tensor], Tensor] | None
    num_data: int

    def log_prob(self, value: Tensor, temperature: TensorLike = 1.0) -> Tensor:
        """`temperature` is the sampler's, which a hierarchical prior cancels."""
        total = ops.zeros([], value.dtype)
        if self.prior is not None:
            factor = priors.factor_beside_loss(self.prior, temperature, num_data=1)
            log_prob = ops.cast(self.prior.log_prob(value), total.dtype)
            total += ops.cast(factor, total.dtype) * log_prob
        if self.regularizer is not None:
            penalty = ops.sum(self.regularizer(value))  # Keras sums one of any shape.
            total -= self.num_data * ops.cast(penalty, total.dtype)
        return total

    def score(self, value: Tensor) -> Tensor:
        """The gradient of `log_prob` at temperature 1."""
        total = ops.zeros_like(value) if self.prior is None else self.prior.score(value)
        if self.regularizer is None:
            return total
        return total - self.num_data * autodiff.gradient(self.regularizer, value)


@dataclasses.dataclass(frozen=True)
class LogDensity:
    """The methods take `weights`, a value for each of `variables`, and leave the model as it is.

    Attributes:
        variable_priors: For each of `variables`; None for one that is held fixed.
    """

    model: keras.Model
    likelihood: Likelihoods
    variables: Sequence[keras.Variable]
    variable_priors: Sequence[VariablePrior | None]

    def log_prior(self, weights: Sequence[Tensor], temperature: TensorLike = 1.0) -> Tensor:
        pairs = zip(self.variable_priors, weights, strict=True)
        terms = [prior.log_prob(value, temperature) for prior, value in pairs if prior is not None]
        return ops.add_n([ops.cast(term, terms[0].dtype) for term in terms])

    def log_likelihood(
        self, weights: Sequence[Tensor], x: Nest, y: Nest, sample_weight: Nest = None
    ) -> Tensor:
        """One value for each example, in inference mode. It is twice differentiable."""
        raw = Rows(x, y, sample_weight)
        x, y, sample_weight = batch_for(self.model, raw, training=False)
        outputs = self._outputs(self.variables, weights, mark_preprocessed(x), training=False)
        terms = []
        heads = scored_heads(self.model, self.likelihood, outputs, y, sample_weight)
        for likelihood, target, head, own in heads:
            own = combine_weights(keras_internals.mask_of(head), own)
            terms.append(sum_per_example(log_probs(likelihood, target, head, own)))
        return ops.add_n([ops.cast(term, terms[0].dtype) for term in terms])

    def require_fixed_function(self, x: Nest) -> None:
        """Refuses a model that trains on another function than it predicts with."""
        self._outputs([], [], x, training=True)

    def _outputs(
        self,
        variables: Sequence[keras.Variable],
        values: Sequence[Tensor],
        x: Nest,
        *,
        training: bool,
    ) -> Nest:
        build_preprocessor(self.model)
        forward = forward_pass(x, training=training, use_cudnn=False)
        result = apply(self.model, variables, values, forward)
        changed = result.changed(self.model.non_trainable_variables)
        if changed or result.added_losses:
            fault = f"changes {changed}" if changed else "adds a loss of its own"
            raise NotFixedError(
                "The model must be a fixed function of its weights, with nothing but the prior and "
                f"the likelihood. Received: a model that {fault} when called"
            )
        return result.outputs

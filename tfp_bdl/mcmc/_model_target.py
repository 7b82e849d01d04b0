"""A Keras model as a log prior and a log-likelihood of its trainable weights."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfp_bdl import priors
from tfp_bdl._backend import compiling, late, positions_of
from tfp_bdl._base import Nest, TensorLike, checks, configs
from tfp_bdl._model import (
    Blueprint,
    LogDensity,
    VariablePrior,
    check_likelihood,
    copy_weights,
    read_compiled_loss,
    require_compiled_likelihood,
)
from tfp_bdl.likelihoods import Likelihoods
from tfp_bdl.mcmc._density import Table
from tfp_bdl.mcmc._parts import Parts

_MAX_ROWS_IN_FLOAT32 = 100_000  # Floats near their sum are about 0.01 nats apart.


class ModelTarget:
    """A built Keras model as the functions that a kernel takes. The model is never changed.

    The state is the list of its trainable weights, with any leading axes as chains, and the data
    is `(x, y)` or `(x, y, sample_weight)`. The model runs with `training=False`, and is refused if
    it is random then, or calls `add_loss`. Each chain is a separate call in the graph, so keep to a
    few. `Posterior.from_chain(target, states)` turns the samples back into predictions. An LSTM or
    a GRU runs without cuDNN, which has no second derivative.

    The posterior of a line's slope:

    >>> import keras, numpy as np, tensorflow as tf, tensorflow_probability as tfp, tfp_bdl as bdl
    >>> x, noise = np.random.default_rng(7).normal(size=(2, 100, 1)).astype("float32")
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> target = bdl.mcmc.ModelTarget(model, likelihood=bdl.likelihoods.Normal(1.0))
    >>> kernel = bdl.mcmc.StochasticGradientLangevinDynamics(
    ...     target.log_prior_fn, target.log_likelihood_fn, (x, 2 * x + noise),
    ...     batch_size=50, step_size=2e-3, seed=0,
    ... )
    >>> states = tf.function(tfp.mcmc.sample_chain, autograph=False)(
    ...     200, target.initial_state, kernel=kernel, trace_fn=None,
    ...     num_burnin_steps=100, num_steps_between_results=5,
    ... )
    >>> slope = bdl.Posterior.from_chain(target, states).predict(np.ones((1, 1)), verbose=0)
    >>> print(f"{slope.mean().item():.1f} +- {slope.epistemic().item() ** 0.5:.1f}")
    2.0 +- 0.1

    Args:
        model: A built model, with no constraint on a trainable weight.
        likelihood: A likelihood, or a list or dict with one for each output. By default it is the
            model's compiled loss.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. If left out it is
            `Normal(1.0)` for each variable with no regularizer. `priors.Hierarchical` is refused.
        num_data: The number of training examples. It is needed only with regularizers, whose
            penalties are on the scale of the mean loss.
    """

    def __init__(
        self,
        model: keras.Model,
        *,
        likelihood: Likelihoods = None,
        prior: priors.PriorSpec = priors.DEFAULT,
        num_data: int | None = None,
    ) -> None:
        late.require_tensorflow("`mcmc.ModelTarget`")
        if not isinstance(model, keras.Model):
            raise TypeError(checks.message("model", "a Keras model", model))
        if not model.built or not model.trainable_weights:
            rule = "built, with trainable weights: call it on a batch first"
            raise ValueError(checks.message("model", rule, model))
        self.model = model
        self.likelihood = check_likelihood(likelihood) or _read_likelihood(model)
        self._variables = list(model.trainable_weights)
        priors.require_unconstrained(self._variables)
        their_priors = priors.resolve(priors.check_spec(prior), self._variables)
        for each in filter(None, their_priors):
            # This raises for a hierarchical prior. A kernel tempers the whole log density, which
            # below temperature 1 would pull such a prior's variables to zero.
            each.distribution()
        num_data = checks.optional_integer("num_data", num_data)
        if num_data is None and any(v.regularizer is not None for v in self._variables):
            rule = (
                "given for a model with regularizers, whose prior is `num_data` times the penalty"
            )
            raise ValueError(checks.message("num_data", rule, num_data))
        self._priors = [
            VariablePrior(each, variable.regularizer, num_data or 0)
            for each, variable in zip(their_priors, self._variables, strict=True)
        ]

    def __repr__(self) -> str:
        size = sum(math.prod(variable.shape) for variable in self._variables)
        return (
            f"<ModelTarget of the model {self.model.name!r}: {size:,} trainable weights, "
            f"likelihood={configs.show(self.likelihood)}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """By default the model would be pickled as a file, and `_variables` as unrelated copies."""
        model = Blueprint.of(self.model).portable(), self.model.get_weights()
        positions = positions_of(self._variables, self.model.weights)
        return vars(self) | {"model": model, "_variables": positions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        blueprint, weights = state["model"]
        self.model = blueprint.unpickle()
        copy_weights(self.model, weights)
        self._variables = [self.model.weights[position] for position in state["_variables"]]

    @property
    def initial_state(self) -> Parts:
        """The model's trainable weights as they are now."""
        return [tf.identity(variable.value) for variable in self._variables]

    @tf.autograph.experimental.do_not_convert
    def log_prior_fn(self, *weights: TensorLike) -> tf.Tensor:
        """The log prior, regularizers included: a kernel's `log_prior_fn`.

        Args:
            *weights: A tensor for each trainable weight, with any leading axes as chains.

        Returns:
            A tensor of shape `[*chains]`.
        """
        return self._for_each_chain(self._density.log_prior, weights)

    @tf.autograph.experimental.do_not_convert
    def log_likelihood_fn(self, *weights_and_batch: Nest) -> tf.Tensor:
        """Each example's log-likelihood, summed over the heads: a kernel's `log_likelihood_fn`.

        Args:
            *weights_and_batch: A tensor for each trainable weight, with any leading axes as chains;
                and last the batch, `(x, y)` or `(x, y, sample_weight)`.

        Returns:
            A tensor of shape `[*chains, examples]`.
        """
        *weights, batch = weights_and_batch
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise ValueError(
                "The data of a `ModelTarget` must be `(x, y)` or `(x, y, sample_weight)`. "
                f"Received: a {type(batch).__name__}"
            )
        batch = tf.nest.map_structure(tf.convert_to_tensor, tuple(batch))
        return self._for_each_chain(lambda w: self._density.log_likelihood(w, *batch), weights)

    def target_log_prob_fn(
        self, x: Nest, y: Nest, sample_weight: Nest = None
    ) -> Callable[..., tf.Tensor]:
        """The log posterior on all the data, for TFP's own kernels such as NUTS.

        It has the state's dtype. Past 100,000 rows float32 cannot resolve its changes, and is
        refused: cast the state to float64, which the model need not be.

        Args:
            x: The inputs: an array, or a nest of them. The model runs on all rows at once.
            y: Their targets.
            sample_weight: What multiplies the log-likelihood of each example, or of each target.

        Returns:
            A function `(*weights) -> [*chains]`, the log posterior up to a constant.
        """
        table = Table((x, y) if sample_weight is None else (x, y, sample_weight))

        @tf.autograph.experimental.do_not_convert
        def log_prob(*weights: TensorLike) -> tf.Tensor:
            dtype = tf.convert_to_tensor(weights[0]).dtype
            if table.size > _MAX_ROWS_IN_FLOAT32 and dtype != tf.float64:
                raise ValueError(
                    f"The state must be float64, since {dtype.name} cannot resolve changes in a "
                    f"sum over {table.size:,} rows. Cast it; the model can stay as it is."
                )
            with compiling.full_precision("`target_log_prob_fn`"):
                each = self.log_likelihood_fn(*weights, table.tensors)
            total = tf.reduce_sum(tf.cast(each, tf.float64), -1)
            total += tf.cast(self.log_prior_fn(*weights), tf.float64)
            return tf.cast(total, dtype)

        return log_prob

    @property
    def _density(self) -> LogDensity:
        return LogDensity(self.model, self.likelihood, self._variables, self._priors)

    def _for_each_chain(self, function: Callable[..., tf.Tensor], weights: Any) -> tf.Tensor:
        """Unrolls the chains, since not every layer and higher derivative can be vectorised."""
        parts, chains = self._check_state(weights)
        if not chains.rank:
            return function(parts)
        columns = [
            tf.unstack(tf.reshape(part, [chains.num_elements(), *variable.shape]))
            for part, variable in zip(parts, self._variables, strict=True)
        ]
        values = tf.stack([function(list(row)) for row in zip(*columns, strict=True)])
        return tf.reshape(values, [*chains, *[-1] * (values.shape.rank - 1)])

    def _check_state(self, weights: Any) -> tuple[Parts, tf.TensorShape]:
        parts = [tf.convert_to_tensor(part) for part in weights]
        wanted = [tuple(variable.shape) for variable in self._variables]
        chains = parts[0].shape[: parts[0].shape.rank - len(wanted[0])] if parts else None
        if chains is None or [tuple(p.shape) for p in parts] != [(*chains, *s) for s in wanted]:
            raise ValueError(
                f"The state must be the model's trainable weights, of shapes {wanted} after any "
                f"axes of chains. Received: shapes {[tuple(part.shape) for part in parts]}"
            )
        return [tf.cast(p, v.dtype) for p, v in zip(parts, self._variables, strict=True)], chains


def _read_likelihood(model: keras.Model) -> Likelihoods:
    if getattr(model, "loss", None) is None:
        rule = "one of `tfp_bdl.likelihoods`, unless the model is compiled with one"
        raise ValueError(checks.message("likelihood", rule, None))
    require_compiled_likelihood(model)
    return read_compiled_loss(model)

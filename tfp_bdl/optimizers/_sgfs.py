"""Stochastic gradient Fisher scoring as a Keras optimizer."""

import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import Layout, autodiff, compiling, noise, ops, replicas
from tfp_bdl._base import Tensor, checks, warn
from tfp_bdl._keras import fitting
from tfp_bdl._model import VariablePrior
from tfp_bdl._rules import Stages, fisher_scoring
from tfp_bdl.optimizers._example_gradients import example_gradients
from tfp_bdl.optimizers._rule_optimizer import Gradients, Variables, unwrapped
from tfp_bdl.optimizers._sampler import Sampler
from tfp_bdl.optimizers._sampling import Sampling

_NOT_OPTIONS = ("learning_rate", "temperature", "loss_scale_factor")


@keras.saving.register_keras_serializable("tfp_bdl.optimizers")
class SGFS(Sampler):
    """Stochastic gradient Fisher scoring: a sampler that takes no learning rate.

    SGFS is Langevin dynamics preconditioned by the covariance of the examples' gradients. Keras
    gives an optimizer only their mean, so call `SGFS.prepare(model)` before `fit`. A step holds
    `batch_size` copies of the gradient in memory. Dropout and unfrozen BatchNormalization are
    refused. `learning_rate` reads `1 / (1 + alpha**2)`, and the temperature is 1. On a GPU or a TPU
    its products have full precision. TensorFlow sets that for the whole process, with a warning.

    The gradients' covariance must be about as large as the curvature. If the likelihood's fixed
    noise is much larger than the real noise, the posterior is too wide, and `fit` ends with a
    warning.

    Ahn, Korattikara & Welling 2012, [Bayesian Posterior Sampling via Stochastic Gradient Fisher
    Scoring](https://arxiv.org/abs/1206.6380).

    The posterior of a line's slope:

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> x, noise = np.random.default_rng(7).normal(size=(2, 100, 1))
    >>> data = bdl.batches(x, 2 * x + noise, batch_size=50, seed=0).repeat()
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> sampler = bdl.optimizers.SGFS(num_data=100, alpha=2.0, adaptation_steps=200, seed=0)
    >>> model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=20)
    >>> model = bdl.optimizers.SGFS.prepare(model)
    >>> collector = bdl.callbacks.SampleCollector(every=20)
    >>> _ = model.fit(data, steps_per_epoch=2000, callbacks=[collector], shuffle=False, verbose=0)
    >>> slope = collector.posterior.predict(np.ones((1, 1)), verbose=0)
    >>> print(f"{slope.mean().item():.1f} +- {slope.epistemic().item() ** 0.5:.1f}")
    2.0 +- 0.1

    Args:
        num_data: The number of training examples.
        prior: A `priors.Prior` for every variable, a dict from regular expressions on their paths
            to priors, or None to leave it to the model's regularizers. If left out it is
            `Normal(1.0)` for each variable that has no regularizer.
        alpha: The noise to add, as a multiple of the batch's; 2 is a sound first choice. At 0 the
            chain mixes fastest, in about an epoch, but is right only for a nearly Gaussian
            posterior. Mixing takes `1 + alpha**2` times as long, and the error falls as much.
        diagonal: Whether to keep only the covariance's diagonal, which a model with more than 2,000
            weights must do. A correlated posterior then needs a larger `alpha`, or the samples are
            wrong and the chain can diverge.
        adaptation_steps: The length of a warm-up that brings the chain in from far away. A
            collector takes no sample in it.
        shuffled_epochs: True if each epoch is a shuffled pass over the data, as in
            `tfp_bdl.batches`; False if every batch is drawn anew, with replacement. The batches'
            noise is part of the sampler's, so at a small `alpha` the wrong choice changes the
            posterior's variance.
        seed: The seed of the noise. If it is None, one is drawn, which
            `keras.utils.set_random_seed` makes repeatable.
        **kwargs: Keras's `name`. Loss scaling, weight decay, clipping, EMA and gradient
            accumulation are refused.
    """

    def __init__(
        self,
        *,
        num_data: int,
        prior: priors.PriorSpec = priors.DEFAULT,
        alpha: float,
        diagonal: bool = True,
        adaptation_steps: int = 1000,
        shuffled_epochs: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        for name in _NOT_OPTIONS:
            if name in kwargs:
                rule = "unset for SGFS, whose steps `alpha` alone sets"
                raise ValueError(checks.message(name, rule, kwargs[name]))
        rate = 1 / (1 + checks.non_negative("alpha", alpha) ** 2)
        super().__init__(rate, num_data=num_data, prior=prior, seed=seed, **kwargs)
        self._diagonal = bool(diagonal)
        self._adaptation_steps = checks.integer("adaptation_steps", adaptation_steps, minimum=0)
        self._shuffled_epochs = bool(shuffled_epochs)
        self._inbox = _Inbox()

    @staticmethod
    def prepare(model: keras.Model) -> keras.Model:
        """Makes the model's training step show SGFS each example's gradient.

        Call it before or after `compile`, and again after loading. The model keeps its class and
        its own `train_step`, and trains as before under any other optimizer.

        Args:
            model: It is changed in place.

        Returns:
            The same model.
        """
        model.train_step = functools.partial(_observed_step, model)
        model.train_function = None
        return model

    @property
    def alpha(self) -> float:
        """The noise that each step adds, as a multiple of the batch's."""
        return math.sqrt(max(1 / float(np.asarray(self.learning_rate)) - 1, 0))

    @property
    def temperature(self) -> float:
        """Always 1. Setting another value raises `ValueError`."""
        return 1.0

    @temperature.setter
    def temperature(self, value: float) -> None:
        if value != 1:
            raise ValueError(checks.message("temperature", "1 for SGFS", value))

    def observe(self, example_gradients: Sequence[Tensor]) -> None:
        """In a loop of your own, call this before each `apply`, instead of `prepare`.

        Args:
            example_gradients: Per variable, `[examples, ...]`: the gradient of each example's
                negative log-likelihood.
        """
        self._inbox.put(example_gradients)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        self._layout = Layout(variables)
        fisher_scoring.check_dimension(self._layout.size, diagonal=self._diagonal)
        dtypes = {ops.dtype_of(variable) for variable in variables}
        if len(dtypes) > 1:
            raise ValueError(f"SGFS needs variables of one dtype. Received: {sorted(dtypes)}")
        super().build(variables)
        with ops.in_numpy():
            vector = ops.zeros([self._layout.size], dtypes.pop())
            start = fisher_scoring.initial_state(vector, diagonal=self._diagonal)
        # Replicas can round a sum differently, so all of them use the first replica's state.
        self._fisher = [
            self.add_variable(
                zeros.shape, "zeros", zeros.dtype.name, "only_first_replica", name=name
            )
            for name, zeros in start._asdict().items()
        ]
        # On JAX it wraps around at 2**32, which only cuts one epoch's noise short.
        self._examples_seen = self._add_setting("examples_seen", 0, compiling.KEY_DTYPE)

    @compiling.without_autograph
    def apply(self, grads: Gradients, trainable_variables: Variables = None) -> None:
        examples = self._inbox.take()
        if examples is None:
            raise ValueError(
                "SGFS needs each example's gradient, which Keras does not give an optimizer. Call "
                "`tfp_bdl.optimizers.SGFS.prepare(model)` before `fit`; or, in a loop of your own, "
                "`optimizer.observe(example_gradients)` before each step."
            )
        if trainable_variables is None:
            trainable_variables = self._trainable_variables
        variables = list(trainable_variables)
        self.build(variables)
        order = [self._get_variable_index(variable) for variable in variables]
        shapes = [list(gradient.shape[1:]) for gradient in examples]
        if order != list(range(len(self._layout.shapes))) or shapes != self._layout.shapes:
            raise ValueError(
                "SGFS must be given all its variables, in one order, and examples' gradients of "
                f"shapes {self._layout.shapes} after the first axis. Received: shapes {shapes}"
            )
        with compiling.full_precision("SGFS"):
            displacement = self._advance(self._observation(grads, examples, variables))
        super().apply(self._layout.split(displacement), variables)

    @compiling.without_autograph
    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        """`apply` has already turned the gradient into a displacement."""
        self.assign_add(variable, gradient)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        super().finalize_variable_values(var_list)
        if self.built:
            overshoot = fisher_scoring.FisherState(*self._fisher).overshoot.numpy()
            if fault := fisher_scoring.describe_overshoot(overshoot):
                warn(fault)

    def get_config(self) -> dict[str, Any]:
        config = {k: v for k, v in super().get_config().items() if k not in _NOT_OPTIONS}
        return config | {
            "alpha": self.alpha,
            "diagonal": self._diagonal,
            "adaptation_steps": self._adaptation_steps,
            "shuffled_epochs": self._shuffled_epochs,
        }

    def _backend_update_step(self, *arguments: Any) -> None:
        """Keras's own loop over the variables, since adding a displacement needs no bundles."""
        keras.Optimizer._backend_update_step(self, *arguments)  # noqa: SLF001

    def _sampling(self) -> Sampling:
        stages = Stages(settling=self._adaptation_steps)
        return dataclasses.replace(super()._sampling(), stages=lambda: stages)

    def _weighted(self, grads: Gradients) -> Gradients:
        """Every replica has found the same displacement, which must count once."""
        return [replicas.only_on_first(displacement) for displacement in grads]

    def _observation(
        self, grads: Gradients, examples: list[Tensor], variables: list[keras.Variable]
    ) -> fisher_scoring.Observation:
        gradient, covariance, size = _over_replicas(
            self._layout.flatten(
                [
                    ops.zeros(v.shape, v.dtype) if g is None else ops.convert(g)
                    for g, v in zip(grads, variables, strict=True)
                ]
            ),
            self._layout.flatten(examples),
            diagonal=self._diagonal,
        )
        scores, curvatures = [], []
        for variable, prior in zip(variables, self._priors, strict=True):
            value = ops.identity(ops.convert(variable))
            scores.append(ops.zeros_like(value) if prior is None else prior.score(value))
            curvatures.append(_prior_curvature(value, prior, variable, self.num_data))
        score = self._layout.flatten(scores) - self.num_data * gradient
        return fisher_scoring.Observation(score, covariance, self._layout.flatten(curvatures), size)

    def _advance(self, seen: fisher_scoring.Observation) -> Tensor:
        shape, dtype = seen.score.shape, ops.dtype_of(seen.score)
        seed, step, count = map(ops.convert, (self._seed, self.iterations, self._examples_seen))

        def draw(stream: int, index: Tensor) -> Tensor:
            return noise.normal(shape, noise.make_key(seed, "sgfs", stream), index, dtype)

        displacement, state = fisher_scoring.step(
            fisher_scoring.FisherState(*map(ops.convert, self._fisher)),
            seen,
            (draw(0, step), draw(1, step)),
            num_data=self.num_data,
            alpha=ops.sqrt(ops.maximum(1 / ops.cast(self.learning_rate, dtype) - 1, 0)),
            progress=fisher_scoring.warm_up_progress(step, self._adaptation_steps, dtype),
            epoch_noise=draw(2, count // self.num_data) if self._shuffled_epochs else None,
        )
        for variable, value in zip(self._fisher, state, strict=True):
            variable.assign(value)
        self._examples_seen.assign_add(ops.cast(seen.batch_size, compiling.KEY_DTYPE))
        return displacement


@compiling.without_autograph
def _observed_step(model: keras.Model, *arguments: Any) -> Any:
    """The last of the arguments of `train_step` is the batch, on either backend."""
    optimizer = unwrapped(model.optimizer)
    if not isinstance(optimizer, SGFS):
        return type(model).train_step(model, *arguments)
    with compiling.full_precision("SGFS"):
        with fitting.variables_of_step(model, arguments):
            optimizer.observe(example_gradients(model, arguments[-1]))
        return type(model).train_step(model, *arguments)


class _Inbox:
    """Carries the examples' gradients from `observe` to `apply`.

    Keras does not track this object's attributes. Each replica's step has a place of its own.
    """

    def __init__(self) -> None:
        self._by_thread: weakref.WeakKeyDictionary[threading.Thread, list[Tensor]]
        self._by_thread = weakref.WeakKeyDictionary()

    def put(self, gradients: Sequence[Tensor]) -> None:
        self._by_thread[replicas.thread_of_step()] = list(gradients)

    def take(self) -> list[Tensor] | None:
        return self._by_thread.pop(replicas.thread_of_step(), None)


def _over_replicas(
    gradient: Tensor, examples: Tensor, *, diagonal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The whole batch's gradient, the covariance of its examples' gradients, and its size.

    `gradient` is this replica's as Keras gives it, divided by the number of replicas.
    """
    size = ops.cast(ops.dynamic_shape(examples)[0], ops.dtype_of(examples))
    if replicas.count() == 1:
        return gradient, fisher_scoring.covariance(examples, diagonal=diagonal), size
    gradient, summed, size = replicas.all_sum(
        [gradient * (size * replicas.count()), ops.sum(examples, 0), size]
    )
    scatter = fisher_scoring.scatter(examples - summed / size, diagonal=diagonal)
    return gradient / size, replicas.all_sum(scatter) / ops.maximum(size - 1, 1), size


def _prior_curvature(
    value: Tensor, prior: priors.Prior | None, variable: Any, num_data: int
) -> Tensor:
    """The curvature, by element, of the prior and the variable's regularizer together."""
    score = VariablePrior(prior, getattr(variable, "regularizer", None), num_data).score
    return fisher_scoring.prior_terms(
        score, value, ops.zeros_like(value), autodiff.gradient_with_aux
    )[1]

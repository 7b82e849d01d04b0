"""The compiled loop of `sample`: many steps of one chain on data in memory, in a single call.

The loop is pure. Everything that differs between chains is an argument, so all the chains of one
architecture share one trace, at any temperature and for any length of run.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import autodiff, compiling, ops, positions_of, replicas
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._chain.stepping import ChainState, Dynamics, has_centres, step
from tfp_bdl._data import Rows, arrays, as_batch, batched
from tfp_bdl._keras import fitting, keras_internals
from tfp_bdl._model import has_preprocessor, scored_heads, training_pass
from tfp_bdl._rules import Automatic, Lengths
from tfp_bdl.likelihoods import Likelihoods
from tfp_bdl.priors import Prior

_ROWS_AT_A_TIME = 2**18  # Several epochs are shuffled in one call, up to this many rows.
_BATCHES_IN_A_GRADIENT = 32


class RunState(NamedTuple):
    """Everything that a chain of a Keras model needs to carry on, as one nest of arrays.

    Attributes:
        chain: The sampler's state. Outside the loop, its `rule_states` has one entry for each
            variable, as an optimizer's slots and a checkpoint do.
        others: The model's variables that are not sampled, such as Dropout's seeds.
    """

    chain: ChainState
    others: list[Tensor]

    @classmethod
    def of(cls, model: keras.Model, values: Sequence[Any], **fields: Any) -> Self:
        """`values` are those of `model.variables`, and `fields` the rest of the `ChainState`."""
        sampled = positions_of(model.trainable_weights, model.variables)
        chain = ChainState(weights=[values[i] for i in sampled], **fields)
        return cls(chain, _without(values, sampled))

    def values(self, model: keras.Model) -> list[Any]:
        """The value of each of `model.variables`."""
        sampled = positions_of(model.trainable_weights, model.variables)
        weights, others = dict(zip(sampled, self.chain.weights, strict=True)), iter(self.others)
        count = len(weights) + len(self.others)
        return [weights[i] if i in weights else next(others) for i in range(count)]


class Anchor(NamedTuple):
    """The control variate of Baker et al. 2019: weights near the mode, and their exact gradient.

    Attributes:
        share: How much of a batch's error at these weights is subtracted from its gradient: 1 or 0.
    """

    weights: list[Tensor]
    gradients: list[Tensor]
    share: Tensor


class Loop:
    """Takes the steps that `fit` would take with `AutoSGHMC` on `tfp_bdl.batches`.

    Args:
        model: It gives the architecture, and is neither read nor changed.
        likelihood: The loss.
        priors: One for each of `model.trainable_weights`.
        settings: The sampler's. Their lengths and `tolerance` give way to those given to `advance`.
        data: All the training data.
        batch_size: Each epoch leaves out the examples that do not fill a batch.
        example: The state of any chain, to compile for.
        has_anchor: Whether `advance` can be given an `Anchor`. A step then takes two gradients.
    """

    def __init__(
        self,
        model: keras.Model,
        likelihood: Likelihoods,
        priors: Sequence[Prior | None],
        settings: Automatic,
        data: Rows,
        batch_size: int,
        example: RunState,
        *,
        has_anchor: bool = False,
    ) -> None:
        assert settings.steps is not None
        self._model, self._likelihood, self._priors = model, likelihood, priors
        self._settings, self._data, self._batch_size = settings, as_batch(data), batch_size
        size = arrays.count_examples(x=data.x)
        self._steps_per_epoch = size // batch_size
        epochs = min(max(_ROWS_AT_A_TIME // size, 1), settings.steps // self._steps_per_epoch)
        self.steps_per_order = epochs * self._steps_per_epoch
        self._shuffle = None
        if batch_size < size:
            self._shuffle = batched.shuffler(size, epochs, self._steps_per_epoch * batch_size)
        self.strategy = replicas.strategy_for(model)
        weights = example.chain.weights
        self._unused_anchor = Anchor(weights, weights, ops.cast(0, "int32")) if has_anchor else None
        # The update gains from XLA even where the model's pass does not.
        self._fused_step = compiling.jit(self._step, xla=compiling.has_xla())
        self._compile(example, uses_xla=_suits_xla(model))

    def order(self, seed: int, first_step: int) -> Tensor:
        """The rows of `steps_per_order` batches from `first_step` on, `[steps, batch_size]`."""
        if self._shuffle is None:
            return ops.zeros([0], "int32")
        rows = self._shuffle(seed, first_step // self._steps_per_epoch)
        return ops.reshape(rows, [-1, self._batch_size])

    def advance(
        self,
        state: RunState,
        order: Tensor,
        count: int,
        settings: Automatic,
        anchor: Anchor | None = None,
    ) -> tuple[RunState, Tensor]:
        """The state after `count` more steps, which `order` must cover, and their mean loss."""
        return self._compiled(*self._arguments(state, order, count, settings, anchor))

    def anchor_at(self, state: RunState) -> Anchor:
        """An anchor at the state's weights. It takes a pass over the data."""
        size, weights = arrays.count_examples(x=self._data.x), state.chain.weights
        totals = [np.zeros(each.shape) for each in weights]
        # The activations of a frozen backbone may fit in memory for no more than a batch.
        has_backbone = any(len(each.shape) > 1 for each in self._model.non_trainable_weights)
        count = self._batch_size * (1 if has_backbone else _BATCHES_IN_A_GRADIENT)
        for start in range(0, size, count):
            rows = arrays.take(self._data, slice(start, start + count))
            for total, gradient in zip(totals, self._gradients(state, rows)[0], strict=True):
                total += np.asarray(ops.convert(gradient)) * min(size - start, count)
        means = [ops.cast(t / size, w.dtype) for t, w in zip(totals, weights, strict=True)]
        return Anchor(weights, means, ops.cast(1, "int32"))

    def _compile(self, example: RunState, *, uses_xla: bool) -> None:
        arguments = self._arguments(example, self.order(0, 0), 0, self._settings, None)
        try:
            self._compiled = compiling.jit_disposable(self._steps, *arguments, xla=uses_xla)
            self._compiled(*arguments)
        except compiling.XLA_ERRORS:
            if not uses_xla:
                raise
            self._compile(example, uses_xla=False)  # A layer has an operation that XLA lacks.

    def _arguments(
        self, state: RunState, order: Tensor, count: int, settings: Automatic, anchor: Anchor | None
    ) -> tuple[Nest, ...]:
        lengths = Lengths(*(ops.cast(each, "int64") for each in settings.rule([]).lengths))
        varying = {"lengths": lengths, "tolerance": ops.cast(settings.tolerance, "float64")}
        anchor = anchor or self._unused_anchor
        return state, self._data, order, ops.cast(count, "int64"), varying, anchor

    def _steps(
        self,
        state: RunState,
        data: Rows,
        order: Tensor,
        count: Tensor,
        varying: Nest,
        anchor: Anchor | None,
    ) -> tuple[RunState, Tensor]:
        """The pure function behind `advance`. `varying` replaces some fields of the rule."""

        def one_step(chain: ChainState, others: list[Tensor], total: Tensor) -> Nest:
            batch = self._batch(data, order, chain.index)
            gradients, (loss, others) = self._gradients(RunState(chain, others), batch)
            if anchor is not None:
                at_anchor = RunState(chain._replace(weights=anchor.weights), others)
                parts = gradients, self._gradients(at_anchor, batch)[0], anchor.gradients
                gradients = [
                    ops.convert(g)
                    - ops.cast(anchor.share, exact.dtype) * (ops.convert(own) - exact)
                    for g, own, exact in zip(*parts, strict=True)
                ]
            take_step = self._step if compiling.is_in_xla() else self._fused_step
            chain = take_step(chain, gradients, varying)
            return chain, others, total + ops.cast(loss, total.dtype)

        dynamics, end = self._dynamics(varying), state.chain.index + count
        bundled = state.chain._replace(rule_states=dynamics.join(state.chain.rule_states))
        chain, others, total = ops.while_loop(
            lambda chain, *_: chain.index < end,
            one_step,
            (bundled, state.others, ops.namespace().zeros([], "float64")),
        )
        chain = chain._replace(rule_states=dynamics.split(chain.rule_states))
        return RunState(chain, others), total / ops.cast(count, total.dtype)

    def _batch(self, data: Rows, order: Tensor, index: Tensor) -> Rows:
        if self._shuffle is not None:
            rows = ops.take(order, index % order.shape[0])
            data = keras.tree.map_structure(lambda t: t if t is None else ops.take(t, rows), data)
        return replicas.shard_batch(self.strategy, data)

    def _gradients(self, state: RunState, batch: Rows) -> Nest:
        """The gradients of the loss of Keras's `train_step`, that loss, and the next `others`."""
        model = self._model

        def loss_of(weights: list[Tensor]) -> Nest:
            values = RunState(state.chain._replace(weights=weights), state.others).values(model)
            outputs, penalties, values = training_pass(model, values, batch.x)
            heads = scored_heads(model, self._likelihood, outputs, batch.y, batch.sample_weight)
            terms = [likelihood(*arguments) for likelihood, *arguments in heads]
            terms += map(ops.sum, penalties)
            loss = sum(ops.cast(term, terms[0].dtype) for term in terms)
            others = _without(values, positions_of(model.trainable_weights, model.variables))
            return loss, (loss, others)

        return autodiff.gradient_with_aux(loss_of, state.chain.weights)

    def _step(self, chain: ChainState, gradients: list[Tensor], varying: Nest) -> ChainState:
        return step(self._dynamics(varying), chain, gradients)

    def _dynamics(self, varying: Nest) -> Dynamics:
        variables = self._model.trainable_weights
        sizes = [math.prod(variable.shape) for variable in variables]
        rule = dataclasses.replace(self._settings.rule(sizes), **varying)
        priors, size = self._priors, self._settings.num_data
        return Dynamics(rule, variables, priors, size, is_fine_tuning=has_centres(priors))


def can_compile_loop(model: keras.Model) -> bool:
    """Whether the model's training step is Keras's own, on one device and all in a graph."""
    layers = keras_internals.all_layers(model)
    needs_loss_scaling = any(layer.compute_dtype == "float16" for layer in layers)
    return has_stock_step(model) and not (
        needs_loss_scaling
        or replicas.is_mirrored(model)
        or fitting.must_run_eagerly(model)
        or has_preprocessor(model)
    )


def has_stock_step(model: keras.Model) -> bool:
    """Whether the model has Keras's own `train_step` and `compute_loss`."""
    return all(
        name not in vars(model) and getattr(type(model), name) is getattr(keras.Model, name)
        for name in ("train_step", "compute_loss")
    )


def _suits_xla(model: keras.Model) -> bool:
    """On a CPU, XLA's convolutions are several times slower than TensorFlow's own."""
    layers = keras_internals.all_layers(model)
    convolves = any(hasattr(layer, "kernel_size") for layer in layers)
    is_supported = compiling.has_xla() and all(layer.supports_jit for layer in layers)
    return is_supported and (not convolves or compiling.has_accelerator())


def _without(values: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    left_out = set(positions)
    return [value for position, value in enumerate(values) if position not in left_out]

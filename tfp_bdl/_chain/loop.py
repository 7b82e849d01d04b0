"""The compiled loop of `sample`: many steps of a group of chains, in a single call.

The steps of one chain are a pure function, which a `ChainAxis` maps over the group. Everything that
differs between chains is an argument, so all the chains of one architecture share one program, at
any temperature and for any length of run.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import Workers, autodiff, chain_axis, compiling, devices, ops, replicas
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._chain.run_state import Packing, RunState, Snapshot, unsampled
from tfp_bdl._chain.stepping import ChainState, Dynamics, has_centres, step
from tfp_bdl._data import Rows, arrays, as_batch
from tfp_bdl._keras import fitting, keras_internals
from tfp_bdl._model import has_preprocessor, scored_heads, training_pass, treats_rows_alone
from tfp_bdl._rules import Automatic, Lengths
from tfp_bdl.likelihoods import Likelihoods
from tfp_bdl.priors import Prior

_BATCHES_IN_A_GRADIENT = 32


class GroupShape(NamedTuple):
    """How many chains take each step together.

    Attributes:
        is_in_phase: Whether they have the same settings, and so optimise for the same steps.
            Vectorised chains that do not must compute both stages' updates in every step.
    """

    devices: int = 1
    per_device: int = 1
    is_in_phase: bool = False

    @property
    def size(self) -> int:
        return self.devices * self.per_device


class Batches(NamedTuple):
    """One chain's batches for some successive steps.

    Attributes:
        rows: The examples, or None for those that all chains share.
        order: `[steps, batch_size]` positions in the rows; None if each batch is all of them.
        sizes: How many rows each batch really has; None if none is short. A short batch fills its
            line of `order` by repeating its rows.
    """

    rows: Rows | None = None
    order: Tensor | None = None
    sizes: Tensor | None = None


class Chunk(NamedTuple):
    """A group's stacked `batches`, for the steps from `first` to `end`, and the `shared` rows."""

    first: int
    end: int
    batches: Batches
    shared: Rows | None


class Anchor(NamedTuple):
    """The control variate of Baker et al. 2019: weights near the mode, and their exact gradient.

    Attributes:
        share: How much of a batch's error at these weights is subtracted from its gradient: 1 or 0.
    """

    weights: list[Tensor]
    gradients: list[Tensor]
    share: Tensor


class Advanced(NamedTuple):
    """A group's arrays after a call of the loop. They are stacked, and still on the devices.

    Attributes:
        total_loss: The sum of each chain's losses so far.
        packed: That loss and the chain's `Snapshot`, for `Loop.packing` to read.
    """

    state: RunState
    total_loss: Tensor
    packed: dict[str, Tensor]


class Loop:
    """Takes the steps that `fit` would take with `AutoSGHMC`, for each chain of a group.

    Args:
        model: It gives the architecture, and is neither read nor changed.
        likelihood: The loss.
        priors: One for each of `model.trainable_weights`.
        settings: The sampler's. Their lengths and `tolerance` give way to those given to `advance`.
        shape: The group's.

    Attributes:
        axis: It puts arrays on the group's devices.
        packing: How `Advanced.packed` is laid out. It is known after the first call of `advance`.
    """

    packing: Packing

    def __init__(
        self,
        model: keras.Model,
        likelihood: Likelihoods,
        priors: Sequence[Prior | None],
        settings: Automatic,
        shape: GroupShape,
    ) -> None:
        self._model, self._likelihood, self._priors = model, likelihood, priors
        self._settings, self.shape = settings, shape
        self.axis = chain_axis.ChainAxis(shape.devices, shape.per_device)
        self._strategy, self._uses_xla = replicas.strategy_for(model), _suits_xla(model)
        # The update gains from XLA even where the model's pass does not.
        self._fused_step = compiling.jit(self._step, xla=compiling.has_xla())
        self._compiled: dict[Hashable, Callable[[Nest, Nest], Advanced]] = {}  # By batches' shapes.
        self._varying = functools.cache(self._varying_of)
        self._no_loss = self.stack([np.zeros([], ops.dtype_of(ops.cast(0, "float64")))])

    @functools.cached_property
    def treats_rows_alone(self) -> bool:
        """Whether the model is known not to care which rows share a batch."""
        return treats_rows_alone(self._model)

    def stack(self, nests: Sequence[Nest]) -> Nest:
        """The chains' arrays, stacked on the devices. The first's fill any places that are left."""
        nests = [*nests, *[nests[0]] * (self.shape.size - len(nests))]
        return self.axis.split(keras.tree.map_structure(_stacked, *nests))

    def advance(
        self,
        state: RunState,
        chunk: Chunk,
        steps: range,
        settings: Sequence[Automatic],
        total_loss: Tensor | None = None,
        anchor: Anchor | None = None,
    ) -> Advanced:
        """Takes these steps, which `chunk` must cover. `settings` has an entry for each chain.

        With an `anchor`, a step takes two gradients. The devices may still be working on return.
        """
        own_settings, shared_settings = self._varying(tuple(settings))
        total_loss = self._no_loss if total_loss is None else total_loss
        own = state, total_loss, chunk.batches, own_settings, anchor
        bounds = self.axis.share(np.array([chunk.first, steps.start, steps.stop], np.int64))
        shared = chunk.shared, shared_settings, bounds
        key = tuple((tuple(each.shape), each.dtype) for each in arrays.leaves(chunk.batches))
        if key in self._compiled:
            return self._compiled[key](own, shared)
        self._compiled[key], result = self._compile(own, shared)
        return result

    def anchor_at(self, state: RunState, data: Rows, batch_size: int) -> Anchor:
        """One chain's anchor, at its weights. It takes a pass over the data."""
        state = arrays.as_tensors(state)
        size, weights = arrays.count_examples(x=data.x), state.chain.weights
        totals = [np.zeros(each.shape) for each in weights]
        # The activations of a frozen backbone may fit in memory for no more than a batch.
        has_backbone = any(len(each.shape) > 1 for each in self._model.non_trainable_weights)
        count = batch_size * (1 if has_backbone else _BATCHES_IN_A_GRADIENT)
        for start in range(0, size, count):
            rows = as_batch(arrays.take(data, slice(start, start + count)))
            for total, gradient in zip(totals, self._gradients(state, rows)[0], strict=True):
                total += np.asarray(ops.convert(gradient)) * min(size - start, count)
        means = [ops.cast(t / size, w.dtype) for t, w in zip(totals, weights, strict=True)]
        return Anchor(weights, means, np.int32(1))

    def _compile(self, own: Nest, shared: Nest) -> tuple[Callable[..., Advanced], Advanced]:
        """The compiled function and its first result, since only a call shows that it runs."""
        try:
            compiled = self.axis.compile(self._steps, own, shared, xla=self._uses_xla)
            result = compiled(own, shared)
            devices.wait_for(result.total_loss)
        except compiling.XLA_ERRORS:
            if not self._uses_xla or self.shape.size > 1:
                raise
            self._uses_xla = False  # A layer has an operation that XLA lacks.
            return self._compile(own, shared)
        return compiled, result

    def _varying_of(self, settings: Sequence[Automatic]) -> tuple[Nest, Nest]:
        """The fields of the rule that are arguments: each chain's own, or else shared ones."""
        fields = [
            {
                "lengths": Lengths(*map(np.int64, each.rule([]).lengths)),
                "tolerance": np.float64(each.tolerance),
            }
            for each in settings
        ]
        if self.shape.is_in_phase:
            return None, self.axis.share(keras.tree.map_structure(np.asarray, fields[0]))
        return self.stack(fields), None

    def _steps(self, own: Nest, shared: Nest) -> Advanced:
        """The pure function behind `advance`, for one chain."""
        state, total, batches, own_settings, anchor = own
        shared_rows, shared_settings, bounds = shared
        varying, (first, start, end) = own_settings or shared_settings, ops.unstack(bounds, 3)
        rows = shared_rows if batches.rows is None else batches.rows

        def one_step(chain: ChainState, others: list[Tensor], total: Tensor) -> Nest:
            batch, size = self._batch(batches._replace(rows=rows), chain.index - first)
            gradients, (loss, others) = self._gradients(RunState(chain, others), batch, size)
            if anchor is not None:
                at_anchor = RunState(chain._replace(weights=anchor.weights), others)
                parts = gradients, self._gradients(at_anchor, batch, size)[0], anchor.gradients
                gradients = [
                    ops.convert(g)
                    - ops.cast(anchor.share, exact.dtype) * (ops.convert(own) - exact)
                    for g, own, exact in zip(*parts, strict=True)
                ]
            share = None if size is None else ops.cast(size, "float32") / batches.order.shape[1]
            take_step = self._step if compiling.is_in_xla() else self._fused_step
            chain = take_step(chain, gradients, varying, share)
            return chain, others, total + ops.cast(loss, total.dtype)

        # With one index for the group, the loop's test and the rule's branches stay unvectorised.
        dynamics = self._dynamics(varying)
        joined = dynamics.join(state.chain.rule_states)
        chain, others, total = ops.while_loop(
            lambda chain, *_: chain.index < end,
            one_step,
            (state.chain._replace(rule_states=joined, index=start), state.others, total),
        )
        state = RunState(chain._replace(rule_states=dynamics.split(chain.rule_states)), others)
        snapshot = Snapshot.of(self._model, state, self.packing.positions)
        return Advanced(state, total, self.packing.pack(total, snapshot))

    def _batch(self, batches: Batches, number: Tensor) -> tuple[Rows, Tensor | None]:
        """The rows of one batch, and how many of them count if it may be short."""
        batch = batches.rows
        if batches.order is not None:
            chosen = ops.take(batches.order, number)
            batch = keras.tree.map_structure(
                lambda t: t if t is None else ops.take(t, chosen), batch
            )
        size = None if batches.sizes is None else ops.take(batches.sizes, number)
        return replicas.shard_batch(self._strategy, batch), size

    def _gradients(self, state: RunState, batch: Rows, size: Tensor | None = None) -> Nest:
        """The gradients of the loss of Keras's `train_step`, that loss, and the next `others`."""
        model = self._model

        def loss_of(weights: list[Tensor]) -> Nest:
            before = RunState(state.chain._replace(weights=weights), state.others).values(model)
            outputs, penalties, after = training_pass(model, before, batch.x)
            self._note_changing(before, after)
            heads = scored_heads(model, self._likelihood, outputs, batch.y, batch.sample_weight)
            terms = [
                likelihood(y, head, weights if size is None else _of_first(size, y, weights))
                for likelihood, y, head, weights in heads
            ]
            terms += map(ops.sum, penalties)
            loss = sum(ops.cast(term, terms[0].dtype) for term in terms)
            return loss, (loss, unsampled(model, after))

        return autodiff.gradient_with_aux(loss_of, state.chain.weights)

    def _note_changing(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
        """A snapshot leaves out the weights that are neither sampled nor assigned in a pass."""
        model = self._model
        pairs = zip(model.variables, before, after, strict=True)
        changing = {id(variable) for variable, old, new in pairs if new is not old}
        changing |= set(map(id, model.trainable_weights))
        if "packing" not in vars(self):
            positions = [i for i, each in enumerate(model.weights) if id(each) in changing]
            self.packing = Packing(model, positions)

    def _step(
        self, chain: ChainState, gradients: list[Tensor], varying: Nest, share: Tensor | None
    ) -> ChainState:
        return step(self._dynamics(varying), chain, gradients, share=share)

    def _dynamics(self, varying: Nest) -> Dynamics:
        variables = self._model.trainable_weights
        sizes = [math.prod(variable.shape) for variable in variables]
        may_branch = self.shape.is_in_phase or self.shape.per_device == 1
        rule = dataclasses.replace(self._settings.rule(sizes), may_branch=may_branch, **varying)
        priors, size = self._priors, self._settings.num_data
        return Dynamics(rule, variables, priors, size, is_fine_tuning=has_centres(priors))


def can_compile_loop(model: keras.Model) -> bool:
    """Whether the model's training step is Keras's own, in one process and all in a graph."""
    layers = keras_internals.all_layers(model)
    needs_loss_scaling = any(layer.compute_dtype == "float16" for layer in layers)
    return has_stock_step(model) and not (
        needs_loss_scaling
        or replicas.is_mirrored(model)
        or Workers(model).are_several
        or fitting.must_run_eagerly(model)
        or has_preprocessor(model)
    )


def has_stock_step(model: keras.Model) -> bool:
    """Whether the model has Keras's own `train_step` and `compute_loss`."""
    return all(
        name not in vars(model) and getattr(type(model), name) is getattr(keras.Model, name)
        for name in ("train_step", "compute_loss")
    )


def suits_vectorizing(model: keras.Model) -> bool:
    """Whether chains gain from being vectorised. On a CPU they do not."""
    layers = keras_internals.all_layers(model)
    is_possible = _suits_xla(model) and all(map(chain_axis.can_vectorize, layers))
    return compiling.has_accelerator() and is_possible and not replicas.strategy_for(model)


def _suits_xla(model: keras.Model) -> bool:
    """On a CPU, XLA's convolutions are several times slower than TensorFlow's own."""
    layers = keras_internals.all_layers(model)
    convolves = any(hasattr(layer, "kernel_size") for layer in layers)
    is_supported = compiling.has_xla() and all(layer.supports_jit for layer in layers)
    return is_supported and (not convolves or compiling.has_accelerator())


def _of_first(size: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
    """Sample weights that turn a batch's mean into that of its first `size` rows."""
    length, dtype = y.shape[0], keras.config.floatx()
    counts = ops.cast(ops.namespace().arange(length) < size, dtype)
    counts *= length / ops.cast(size, dtype)
    if weights is None:
        return counts
    return ops.cast(weights, dtype) * ops.reshape(counts, [length, *[1] * (len(weights.shape) - 1)])


def _stacked(*parts: Any) -> np.ndarray | None:
    """A single chain's array is not copied, since its model may be large."""
    if parts[0] is None:
        return None
    return np.stack(parts) if parts[1:] else np.expand_dims(parts[0], 0)

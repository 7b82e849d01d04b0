"""Chains through `model.fit`, one after another: for streams, strategies and callbacks."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl import distribute, priors
from tfp_bdl._backend import replicas
from tfp_bdl._base import Inputs, Logs, Nest, warn
from tfp_bdl._chain import RunState
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._data import batches as make_batches
from tfp_bdl._inference.chain import Group, Planned, RunningChain
from tfp_bdl._inference.data import TrainingData
from tfp_bdl._keras import datasets, fitting
from tfp_bdl._model import (
    ADDED_LOSS,
    ModelFunction,
    copy_model,
    global_seeds,
    has_preprocessor,
    head_names,
    head_targets,
    head_weights,
    preprocess_call,
    preprocessor_seeds,
)
from tfp_bdl._rules import Automatic
from tfp_bdl._units import network_of, units_of, wrap_in_units
from tfp_bdl.likelihoods import Likelihoods
from tfp_bdl.optimizers import AutoSGHMC, sampling_of

_Key: TypeAlias = tuple[ModelFunction, Automatic]


class ThroughFit:
    """Runs chains through `fit`. With `copies`, it fits a copy of the user's own model."""

    def __init__(
        self,
        data: TrainingData,
        likelihood: Likelihoods,
        callbacks: Sequence[keras.callbacks.Callback],
        validation_data: Inputs,
        *,
        copies: bool,
    ) -> None:
        self._data, self._likelihood, self._copies = data, likelihood, copies
        self._batches = data.endless
        # Only callbacks need epochs, and on small data starting one costs more than its steps.
        self.has_epochs, self.seconds_to_read = bool(callbacks), data.seconds_to_read
        self._callbacks = list(callbacks)
        self._validation_data = validation_data if callbacks else None  # Only callbacks read it.
        self._compiled: dict[_Key, tuple[keras.Model, keras.Optimizer]] = {}

    def groups_of(self, chains: Sequence[Planned]) -> list[Group]:
        return [Group([i], (c.start.function, c.recipe.sampler)) for i, c in enumerate(chains)]

    def count_at_once(self, chains: Sequence[Planned]) -> int:
        return 1

    def run_unseen(self, trials: Sequence[RunningChain], like: Sequence[Planned]) -> None:
        twin = copy.copy(self)  # It shares the compiled models.
        vars(twin).update(_callbacks=[], _batches=self._data.for_trial)
        twin.run(trials, lambda: None)

    def run(self, chains: Sequence[RunningChain], report: Callable[[], None]) -> None:
        """Calls `report` after each step."""
        for chain in chains:
            key = chain.start.function, chain.recipe.sampler
            if not self.is_compiled(key):
                model = self._compile(chain)
                self._compiled[key] = model, model.optimizer
            self._fit(self._compiled[key][0], chain, report)

    def is_compiled(self, key: _Key) -> bool:
        """A model that is not copied may since have been compiled for another recipe."""
        if key not in self._compiled:
            return False
        model, optimizer = self._compiled[key]
        return model.optimizer is optimizer

    def _compile(self, chain: RunningChain) -> keras.Model:
        original = chain.start.model
        # Workers must make equal variables, and a copy draws new seeds.
        with replicas.scope_of(original), global_seeds(chain.start.seed):
            model = original
            if self._copies:
                model = wrap_in_units(copy_model(network_of(original)), units_of(original))
            prior = priors.by_path(model.trainable_weights, chain.start.priors)
            # The seed and the temperature are variables, which each chain assigns.
            sampler = AutoSGHMC(
                **chain.recipe.sampler._asdict(), prior=prior, temperature=1.0, seed=0
            )
            fitting.allow_compiling(model)
            model.compile(sampler, self._likelihood, run_eagerly=original.run_eagerly)
            model.optimizer.build(model.trainable_weights)
        return distribute.prepare(model) if replicas.is_mirrored(model) else model

    def _fit(self, model: keras.Model, chain: RunningChain, report: Callable[[], None]) -> None:
        recipe, fields = chain.recipe, sampling_of(model.optimizer).chain()._asdict()
        del fields["weights"]
        variables = RunState.of(model, model.variables, **fields)
        flat = map(keras.tree.flatten, (variables, chain.first_state()))
        for variable, value in zip(*flat, strict=True):
            variable.assign(np.array(value))  # Copy: on JAX, Keras donates the buffers to the step.
        if (data := self._batches(recipe.batch_size, chain.start.seed, chain.step)) is None:
            return
        if replicas.even_size(1) > 1 and (isinstance(data, Iterator) or has_preprocessor(model)):
            raise ValueError(
                "JAX's processes can split the batches of arrays or of `tfp_bdl.batches`, but not "
                "those of a generator, a `PyDataset` or a model's preprocessor. Without a "
                "distribution over them, they share out the chains instead, on any data."
            )
        per_epoch = recipe.steps_per_epoch if self.has_epochs else recipe.steps
        fit = model.fit
        if has_preprocessor(model):
            seeds = preprocessor_seeds(chain.start.seed, chain.step)
            fit = functools.partial(
                _fit_with_preprocessor, model, seeds=seeds, validation_batch_size=recipe.batch_size
            )
        held_out = _for_workers(self._validation_data, recipe.batch_size)
        with contextlib.suppress(_DivergedError):
            fit(
                _with_weights_in_order(data, chain.start.function),
                initial_epoch=chain.step // per_epoch,
                epochs=recipe.steps // per_epoch,
                steps_per_epoch=per_epoch,
                callbacks=[_Follower(chain, variables, report), *self._callbacks],
                validation_data=_with_weights_in_order(held_out, chain.start.function),
                shuffle=False,
                verbose=0,
            )


def _for_workers(held_out: Inputs, batch_size: int) -> Inputs:
    """JAX's processes can split only even batches, so arrays lose the few rows that are over."""
    if not isinstance(held_out, tuple) or replicas.even_size(1) == 1:
        return held_out
    rows = Rows(*held_out)
    size = arrays.count_examples(x=rows.x)
    x, y, weights = arrays.take(rows, np.arange(replicas.even_size(size)) % size)
    return make_batches(x, y, sample_weight=weights, batch_size=batch_size, seed=0)


def _with_weights_in_order(data: Inputs, function: ModelFunction) -> Inputs:
    """Keras finds the targets of a list of outputs by their names, but not their weights."""

    def in_order(*parts: Nest) -> tuple[Nest, ...]:
        if not _has_named_weights(parts):
            return parts
        (x, y, weights), names = parts, head_names(function.model, function.structure)
        flat = head_targets(y, names, [False] * len(names)), head_weights(weights, names)
        nests = [keras.tree.pack_sequence_as(function.structure, each) for each in flat]
        return x, *keras.tree.lists_to_tuples(nests)  # tf.data would stack a list.

    if function.structure is None:
        return data
    if datasets.is_tf_dataset(data):
        return data.map(in_order) if _has_named_weights(data.element_spec) else data
    if isinstance(data, datasets.Ordered):
        return data.map(in_order)  # type: ignore[attr-defined]
    return in_order(*data) if isinstance(data, tuple) else data


def _has_named_weights(parts: Nest) -> bool:
    return isinstance(parts, tuple) and len(parts) == 3 and isinstance(parts[2], Mapping)


class _DivergedError(Exception):
    """Leaves `fit` early. At a normal end, the sampler would raise its own error for a NaN."""


class _Follower(keras.callbacks.Callback):
    """Reports each step to a chain. `state` holds the variables that `fit` updates."""

    def __init__(self, chain: RunningChain, state: RunState, report: Callable[[], None]) -> None:
        super().__init__()
        self._chain, self._state, self._report = chain, state, report
        self._mean_loss = 0.0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        model = self.model  # On JAX, reading it brings the variables up to date.
        if batch == 0 and fitting.has_added_loss(model):
            warn(ADDED_LOSS)
        before, self._mean_loss = self._mean_loss, float((logs or {})["loss"])
        loss = (batch + 1) * self._mean_loss - batch * before  # Keras logs the epoch's mean so far.
        self._chain.advance(1, self._state, loss)
        self._report()
        if self._chain.fault:
            raise _DivergedError
        if self._chain.is_finished:
            self.model.stop_training = True  # It may have resumed in the middle of an epoch.

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._mean_loss = 0.0


def _fit_with_preprocessor(
    model: keras.Model,
    data: Inputs,
    *,
    seeds: Iterator[int],
    validation_data: Inputs,
    callbacks: list[keras.callbacks.Callback],
    validation_batch_size: int,
    **options: Any,
) -> None:
    """`fit` for a keras-hub task, on an endless stream of raw batches with a seed for each.

    A task's own `fit` takes no generator or `PyDataset`, and a model that wraps a task has Keras's
    `fit`. So the batches are preprocessed here, and given to Keras's `fit` and `evaluate`.
    """
    if validation_data is not None:
        callbacks = [_Validation(validation_data, validation_batch_size), *callbacks]
    batches = _for_keras(model, streams.weighted(iter(data), None, None, 1), seeds)
    keras.Model.fit(model, batches, callbacks=callbacks, **options)


def _for_keras(
    model: keras.Model, batches: Iterator[Rows], seeds: Iterator[int] | None = None
) -> Iterator[Nest]:
    found = preprocess_call(model, batches, seeds)
    return (keras.utils.pack_x_y_sample_weight(*rows) for rows in found)


class _Validation(keras.callbacks.Callback):
    """Adds the validation scores to an epoch's logs, for the callbacks after it."""

    def __init__(self, data: Inputs, batch_size: int) -> None:
        super().__init__()
        rows = Rows(*data) if isinstance(data, tuple) else Rows(data)
        self._read = lambda: streams.weighted(*rows, batch_size)
        self._steps = sum(1 for _ in self._read())

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        batches = _for_keras(self.model, self._read())
        scores = keras.Model.evaluate(
            self.model, batches, steps=self._steps, verbose=0, return_dict=True
        )
        if logs is not None:
            logs.update({f"val_{name}": value for name, value in scores.items()})

"""Chains through `model.fit`, one after another: for streams, strategies and callbacks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl import distribute, priors
from tfp_bdl._backend import replicas
from tfp_bdl._base import Inputs, Logs, Nest, warn
from tfp_bdl._data import Rows, streams
from tfp_bdl._inference.chain import Position, RunningChain
from tfp_bdl._inference.data import TrainingData
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._keras import datasets, fitting
from tfp_bdl._model import (
    ADDED_LOSS,
    ModelFunction,
    copy_model,
    has_preprocessor,
    head_names,
    head_targets,
    head_weights,
    preprocess_call,
    preprocessor_seeds,
)
from tfp_bdl._rules import AdaptiveState
from tfp_bdl._units import network_of, units_of, wrap_in_units
from tfp_bdl.likelihoods import Likelihoods
from tfp_bdl.optimizers import AutoSGHMC, sampling_of

# MERGED _preprocessed_fit:
# `fit` for a model with a preprocessor.
#
# A keras-hub task's own `fit` takes no generator or `PyDataset`, and a model that wraps a task has
# Keras's. So the batches are preprocessed here, and given to Keras's `fit` and `evaluate`.


def fit_with_preprocessor(
    model: keras.Model,
    data: Inputs,
    *,
    seeds: Iterator[int],
    validation_data: Inputs,
    callbacks: list[keras.callbacks.Callback],
    validation_batch_size: int,
    **options: Any,
) -> None:
    """`data` is an endless stream of raw batches, and `seeds` has one for each."""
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


# MERGED _fitted


class ThroughFit:
    """With `copies`, the chains' model is the user's own, and `fit` is given a copy."""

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
        self._callbacks = list(callbacks)
        self._validation_data = validation_data if callbacks else None  # Only they see its score.
        self._compiled: dict[tuple[ModelFunction, Recipe], keras.Model] = {}

    def run(self, chains: Sequence[RunningChain], report: Callable[[], None]) -> None:
        """It calls `report` after each step."""
        for chain in chains:
            key = chain.member.function, chain.recipe
            if key not in self._compiled:
                self._compiled[key] = self._compile(chain)
            self._fit(self._compiled[key], chain, report)

    def _compile(self, chain: RunningChain) -> keras.Model:
        original = chain.member.model
        with replicas.scope_of(original):
            model = original
            if self._copies:
                model = wrap_in_units(copy_model(network_of(original)), units_of(original))
            prior = priors.by_path(model.trainable_weights, chain.member.priors)
            settings, temperature = chain.recipe.sampler._asdict(), chain.recipe.temperature
            sampler = AutoSGHMC(**settings, prior=prior, temperature=temperature, seed=0)
            model.compile(sampler, self._likelihood, run_eagerly=original.run_eagerly)
            model.optimizer.build(model.trainable_weights)
        return distribute.prepare(model) if replicas.is_mirrored(model) else model

    def _fit(self, model: keras.Model, chain: RunningChain, report: Callable[[], None]) -> None:
        recipe, sampling = chain.recipe, sampling_of(model.optimizer)
        sampling.begin_at(chain.step, chain.member.seed)
        states = [AdaptiveState(*slots) for slots in sampling.states()]
        position = Position(list(model.variables), states)
        for variable, value in zip(
            *map(keras.tree.flatten, (position, chain.position())), strict=True
        ):
            variable.assign(np.array(value))  # A copy, since a step on JAX uses up its own.
        if (data := self._data.endless(recipe.batch_size, chain.member.seed, chain.step)) is None:
            return
        # Only callbacks see epochs, which on small data cost more than their steps.
        per_epoch = recipe.steps_per_epoch if self._callbacks else recipe.steps
        fit = model.fit
        if has_preprocessor(model):
            seeds = preprocessor_seeds(chain.member.seed, chain.step)
            fit = functools.partial(
                fit_with_preprocessor, model, seeds=seeds, validation_batch_size=recipe.batch_size
            )
        with contextlib.suppress(_DivergedError):
            fit(
                _with_weights_in_order(data, chain.member.function),
                initial_epoch=chain.step // per_epoch,
                epochs=recipe.steps // per_epoch,
                steps_per_epoch=per_epoch,
                callbacks=[_Follower(chain, position, report), *self._callbacks],
                validation_data=_with_weights_in_order(
                    self._validation_data, chain.member.function
                ),
                shuffle=False,
                verbose=0,
            )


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
    """It leaves `fit` before the sampler, as that ends, raises an error of its own."""


class _Follower(keras.callbacks.Callback):
    """Tells a chain of each step. `position` holds the variables that `fit` moves."""

    def __init__(self, chain: RunningChain, position: Position, report: Callable[[], None]) -> None:
        super().__init__()
        self._chain, self._position, self._report = chain, position, report
        self._mean_loss = 0.0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        model = self.model  # On JAX, reading it brings the variables up to date.
        if batch == 0 and fitting.has_added_loss(model):
            warn(ADDED_LOSS)
        before, self._mean_loss = self._mean_loss, float((logs or {})["loss"])
        loss = (batch + 1) * self._mean_loss - batch * before  # Keras logs the epoch's mean so far.
        self._chain.advance(1, self._position, loss)
        self._chain.back_up(self._position, is_last=self._chain.has_ended)
        self._report()
        if self._chain.fault:
            raise _DivergedError
        if self._chain.is_finished:
            self.model.stop_training = True  # It may have resumed in the middle of an epoch.

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._mean_loss = 0.0

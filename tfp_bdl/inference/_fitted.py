"""Chains through `model.fit`, one after another: for streams, strategies and callbacks."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np

from tfp_bdl import distribute, priors
from tfp_bdl._backend import datasets, fitting, ordering, replicas
from tfp_bdl._base.types import Inputs, Logs, Nest
from tfp_bdl._base.warning import warn
from tfp_bdl._model import preprocessed_data, preprocessing
from tfp_bdl._model.copying import copy_model
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._model.heads import head_names, head_targets, head_weights
from tfp_bdl._model.substitution import ADDED_LOSS
from tfp_bdl._model.units.wrapper import network_of, units_of, wrapped
from tfp_bdl.inference import _preprocessed_fit
from tfp_bdl.inference._chain import Position, RunningChain
from tfp_bdl.inference._data import TrainingData
from tfp_bdl.inference._recipe import Recipe
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.optimizers import AutoSGHMC
from tfp_bdl.optimizers._sampling import sampling_of
from tfp_bdl.updates.auto_sghmc import AdaptiveState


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
                model = wrapped(copy_model(network_of(original)), units_of(original))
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
        if preprocessing.has_preprocessor(model):
            seeds = preprocessed_data.seeds_from(chain.member.seed, chain.step)
            fit = functools.partial(
                _preprocessed_fit.fit, model, seeds=seeds, validation_batch_size=recipe.batch_size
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
    if isinstance(data, ordering.Ordered):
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

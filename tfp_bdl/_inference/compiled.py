"""Chains on data in memory: one compiled loop, which the chains share and run side by side."""

import math
import os
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent import futures

import keras

from tfp_bdl._backend import autodiff, compiling, ops, positions_of, replicas
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._chain import Bundle, bundle_variables
from tfp_bdl._data import as_batch, batched
from tfp_bdl._inference.chain import Position, RunningChain
from tfp_bdl._inference.data import InMemory
from tfp_bdl._inference.models import has_stock_step, training_loss
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._keras import fitting, keras_internals
from tfp_bdl._model import ModelFunction, has_preprocessor
from tfp_bdl.likelihoods import Likelihoods

_ROWS_AT_A_TIME = 2**18  # How much of the batches' order is drawn ahead, if an epoch is less.
_SECONDS_PER_CALL = 0.5  # Between calls a chain can be stopped, backed up and reported on.


class Loop:
    """Takes the steps that `fit` would take with `AutoSGHMC`, on any chain of one architecture."""

    def __init__(self, chain: RunningChain, data: InMemory, likelihood: Likelihoods) -> None:
        self._model, self._priors = chain.member.model, chain.member.priors
        self._recipe, self._likelihood, self._size = chain.recipe, likelihood, data.size
        sizes = [math.prod(variable.shape) for variable in self._model.trainable_weights]
        self._rule = chain.recipe.sampler.rule(sizes)
        self._data = as_batch(data.rows)
        self._is_full_batch = self._recipe.batch_size == data.size
        self._epochs_ahead = min(max(_ROWS_AT_A_TIME // data.size, 1), self._recipe.epochs)
        self._trained = positions_of(self._model.trainable_weights, self._model.variables)
        self._bundles = bundle_variables(self._model.trainable_weights)
        used = self._recipe.steps_per_epoch * self._recipe.batch_size
        self._order = batched.shuffler(data.size, self._epochs_ahead, used)
        self.strategy = replicas.strategy_for(self._model)
        self._move = compiling.jit(self._update, xla=compiling.has_xla())
        self._compile(chain, uses_xla=_suits_xla(self._model))

    def run(self, chain: RunningChain, stop: threading.Event) -> None:
        position, pace = chain.position(), 1
        span, rows_start = self._epochs_ahead * self._recipe.steps_per_epoch, None
        while not (chain.has_ended or stop.is_set()):
            if rows_start != (start := chain.step // span * span):
                rows, rows_start = self._rows(chain, start), start
            count = min(pace, chain.next_draw - chain.step, start + span - chain.step)
            clock = time.monotonic()
            position, loss = self._advance(*self._arguments(chain, position, rows, count))
            loss = float(loss)
            pace = int(_SECONDS_PER_CALL * count / (time.monotonic() - clock + 1e-6)) + 1
            chain.advance(count, position, loss)
            chain.back_up(position)
        chain.back_up(position, is_last=True)

    def _compile(self, chain: RunningChain, *, uses_xla: bool) -> None:
        arguments = self._arguments(chain, chain.position(), self._rows(chain, 0), count=0)
        try:
            self._advance = compiling.disposable(self._steps, *arguments, xla=uses_xla)
            self._advance(*arguments)
        except compiling.UNSUPPORTED:
            if not uses_xla:
                raise
            self._compile(chain, uses_xla=False)  # A layer has an operation that XLA lacks.

    def _arguments(
        self, chain: RunningChain, position: Position, rows: Tensor, count: int
    ) -> tuple[Nest, ...]:
        steps, seed = ops.cast([chain.step, count], "int64"), chain.member.seed
        return position, self._data, rows, steps, ops.cast(seed, compiling.WORDS)

    def _rows(self, chain: RunningChain, first_step: int) -> Tensor:
        """The batches of the next few epochs, `[steps, batch_size]`, as `batches` orders them."""
        if self._is_full_batch:
            return ops.zeros([0], "int32")
        epoch = first_step // self._recipe.steps_per_epoch
        return ops.reshape(self._order(chain.member.seed, epoch), [-1, self._recipe.batch_size])

    def _steps(
        self,
        position: Position,
        data: Nest,
        rows: Tensor,
        steps: Tensor,
        seed: Tensor,
    ) -> tuple[Position, Tensor]:
        """The position after some steps, and their mean loss."""
        first, count = ops.unstack(steps)

        def body(index: Tensor, position: Position, total: Tensor) -> Nest:
            batch = data
            if not self._is_full_batch:
                chosen = ops.take(rows, index % rows.shape[0])
                batch = keras.tree.map_structure(
                    lambda t: t if t is None else ops.take(t, chosen), data
                )
            batch = replicas.spread(self.strategy, batch)

            def scored(weights: list[Tensor]) -> Nest:
                by_position = dict(zip(self._trained, weights, strict=True))
                values = [by_position.get(i, value) for i, value in enumerate(position.values)]
                loss, values = training_loss(self._model, self._likelihood, values, batch)
                return loss, (loss, values)

            weights = [position.values[i] for i in self._trained]
            gradients, (loss, values) = autodiff.with_extra(scored, weights)
            move = self._update if compiling.is_in_xla() else self._move
            weights, states = move(weights, position.states, gradients, index, seed)
            for i, weight in zip(self._trained, weights, strict=True):
                values[i] = weight
            return index + 1, Position(values, states), total + ops.cast(loss, total.dtype)

        joined = position._replace(states=[each.join(position.states) for each in self._bundles])
        _, (values, states), total = ops.while_loop(
            lambda index, *_: index < first + count,
            body,
            (first, joined, ops.namespace().zeros([], "float64")),
        )
        states = ChainMap(*map(Bundle.split, self._bundles, states))
        position = Position(values, [states[number] for number in range(len(states))])
        return position, total / ops.cast(count, total.dtype)

    def _update(
        self, weights: Nest, states: Nest, gradients: Nest, index: Tensor, seed: Tensor
    ) -> tuple[list[Tensor], Nest]:
        temperature = ops.cast(self._recipe.temperature, keras.config.floatx())
        step = {"index": index, "seed": seed, "temperature": temperature, "num_data": self._size}
        moves = [
            each.update(self._rule, state, weights, gradients, self._priors, **step)
            for each, state in zip(self._bundles, states, strict=True)
        ]
        moved = ChainMap(*(parts for parts, _ in moves))
        return [moved[number] for number in range(len(weights))], [state for _, state in moves]


class SideBySide:
    """Runs chains on a thread for each core."""

    def __init__(self, data: InMemory, likelihood: Likelihoods) -> None:
        self._data, self._likelihood = data, likelihood
        self._loops: dict[tuple[ModelFunction, Recipe], Loop] = {}

    def run(self, chains: Sequence[RunningChain], report: Callable[[], None]) -> None:
        """It calls `report` now and then. After an error, such as Ctrl-C, no thread is left."""
        stop, jobs = threading.Event(), [(self._loop_for(chain), chain) for chain in chains]
        with futures.ThreadPoolExecutor(_count_threads([loop for loop, _ in jobs])) as pool:
            try:
                pending = {pool.submit(loop.run, chain, stop) for loop, chain in jobs}
                while pending:
                    done, pending = futures.wait(pending, 0.2, futures.FIRST_EXCEPTION)
                    for job in done:
                        job.result()
                    report()
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)

    def _loop_for(self, chain: RunningChain) -> Loop:
        key = chain.member.function, chain.recipe
        if key not in self._loops:
            self._loops[key] = Loop(chain, self._data, self._likelihood)
        return self._loops[key]


def can_run(model: keras.Model) -> bool:
    """Whether the model's training step is Keras's own, on one device and all in a graph."""
    needs_loss_scaling = any(
        layer.compute_dtype == "float16" for layer in keras_internals.all_layers(model)
    )
    is_plain = not replicas.is_mirrored(model) and not fitting.must_run_eagerly(model)
    is_plain &= not has_preprocessor(model)
    return has_stock_step(model) and is_plain and not needs_loss_scaling


def _suits_xla(model: keras.Model) -> bool:
    """On a CPU, XLA's convolutions are several times slower than TensorFlow's own."""
    layers = keras_internals.all_layers(model)
    convolves = any(hasattr(layer, "kernel_size") for layer in layers)
    is_supported = compiling.has_xla() and all(layer.supports_jit for layer in layers)
    return is_supported and (not convolves or compiling.has_accelerator())


def _count_threads(loops: Sequence[Loop]) -> int:
    if compiling.has_accelerator() or any(loop.strategy for loop in loops):
        return 1  # Chains would only queue for the devices, and each would hold its memory.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

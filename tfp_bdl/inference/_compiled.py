"""Chains on data in memory: one compiled loop, which the chains share and run side by side."""

import math
import os
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent import futures

import keras
import tensorflow as tf

from tfp_bdl._backend import compiling, keras_internals
from tfp_bdl._backend.variables import positions_of
from tfp_bdl._base.types import Nest
from tfp_bdl._data.batching import as_batch, shuffled_rows
from tfp_bdl._model.function import ModelFunction
from tfp_bdl.inference._bundles import Bundle, bundle
from tfp_bdl.inference._chain import Position, RunningChain
from tfp_bdl.inference._data import InMemory
from tfp_bdl.inference._models import training_loss
from tfp_bdl.inference._recipe import Recipe
from tfp_bdl.likelihoods._likelihood import Likelihoods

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
        self._bundles = bundle(self._model.trainable_weights)
        self._order = tf.function(self._rows_from, autograph=False)
        self._move = tf.function(self._update, jit_compile=compiling.has_xla(), autograph=False)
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
        self._advance = tf.function(self._steps, jit_compile=uses_xla, autograph=False)
        try:
            self._advance(*arguments)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            if not uses_xla:
                raise
            self._compile(chain, uses_xla=False)  # A layer has an operation that XLA lacks.

    def _arguments(
        self, chain: RunningChain, position: Position, rows: tf.Tensor, count: int
    ) -> tuple[Nest, ...]:
        integers = tf.constant([chain.step, count, chain.member.seed], tf.int64)
        return position, self._data, rows, integers

    def _rows(self, chain: RunningChain, first_step: int) -> tf.Tensor:
        """The batches of the next few epochs, `[steps, batch_size]`, as `batches` orders them."""
        if self._is_full_batch:
            return tf.zeros([0], tf.int32)
        epoch = first_step // self._recipe.steps_per_epoch
        return self._order(*tf.unstack(tf.constant([chain.member.seed, epoch], tf.int64)))

    def _rows_from(self, seed: tf.Tensor, first_epoch: tf.Tensor) -> tf.Tensor:
        used = self._recipe.steps_per_epoch * self._recipe.batch_size
        epochs = first_epoch + tf.range(self._epochs_ahead, dtype=tf.int64)
        rows = tf.map_fn(
            lambda epoch: shuffled_rows(self._size, seed, epoch)[:used],
            epochs,
            fn_output_signature=tf.int32,
        )
        return tf.reshape(rows, [-1, self._recipe.batch_size])

    def _steps(
        self,
        position: Position,
        data: Nest,
        rows: tf.Tensor,
        integers: tf.Tensor,
    ) -> tuple[Position, tf.Tensor]:
        """The position after some steps, and their mean loss."""
        first, count, seed = tf.unstack(integers)

        def body(index: tf.Tensor, position: Position, total: tf.Tensor) -> Nest:
            batch = data
            if not self._is_full_batch:
                chosen = tf.gather(rows, index % rows.shape[0])
                batch = tf.nest.map_structure(
                    lambda t: t if t is None else tf.gather(t, chosen), data
                )
            weights = [position.values[i] for i in self._trained]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(weights)
                loss, values = training_loss(self._model, self._likelihood, position.values, batch)
            gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
            gradients = list(map(tf.convert_to_tensor, gradients))
            move = self._update if compiling.is_in_xla() else self._move
            weights, states = move(weights, position.states, gradients, index, seed)
            for i, weight in zip(self._trained, weights, strict=True):
                values[i] = weight
            return index + 1, Position(values, states), total + tf.cast(loss, total.dtype)

        joined = position._replace(states=[each.join(position.states) for each in self._bundles])
        _, (values, states), total = tf.while_loop(
            lambda index, *_: index < first + count,
            body,
            (first, joined, tf.zeros([], tf.float64)),
            parallel_iterations=1,
        )
        states = ChainMap(*map(Bundle.split, self._bundles, states))
        position = Position(values, [states[number] for number in range(len(states))])
        return position, total / tf.cast(count, total.dtype)

    def _update(
        self, weights: Nest, states: Nest, gradients: Nest, index: tf.Tensor, seed: tf.Tensor
    ) -> tuple[list[tf.Tensor], Nest]:
        temperature = tf.constant(self._recipe.temperature, keras.config.floatx())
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
        with futures.ThreadPoolExecutor(_count_threads()) as pool:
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
    """Whether the model's training step is Keras's own, on one device and in a graph."""
    is_stock = all(
        name not in vars(model) and getattr(type(model), name) is getattr(keras.Model, name)
        for name in ("train_step", "compute_loss")
    )
    needs_loss_scaling = any(
        layer.compute_dtype == "float16" for layer in keras_internals.all_layers(model)
    )
    is_local = not tf.distribute.has_strategy() and (
        model.distribute_strategy is tf.distribute.get_strategy()
    )
    return is_stock and is_local and not needs_loss_scaling and not model.run_eagerly


def _suits_xla(model: keras.Model) -> bool:
    """On a CPU, XLA's convolutions are several times slower than TensorFlow's own."""
    layers = keras_internals.all_layers(model)
    convolves = any(hasattr(layer, "kernel_size") for layer in layers)
    is_supported = compiling.has_xla() and all(layer.supports_jit for layer in layers)
    return is_supported and (not convolves or bool(tf.config.list_logical_devices("GPU")))


def _count_threads() -> int:
    if tf.config.list_logical_devices("GPU"):
        return 1  # Chains would only queue for it, and each would hold its memory.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

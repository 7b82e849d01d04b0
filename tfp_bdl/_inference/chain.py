"""The chains of `sample` as they run: their draws, health and checkpoints, and their threads."""

import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent import futures
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, positions_of, replicas
from tfp_bdl._chain import (
    BatchNormPass,
    Checkpoint,
    Loop,
    Recorder,
    RunState,
    kinetic_energy,
    make_record,
)
from tfp_bdl._data import Rows
from tfp_bdl._inference.models import ChainStart
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._store import DamagedFileError, Draw, Record
from tfp_bdl.likelihoods import Likelihoods

_SECONDS_BETWEEN_CHECKPOINTS = 10.0
_SECONDS_PER_CALL = 0.5  # Between calls of the loop, a chain can be stopped and checkpointed.


class RunningChain:
    """One chain's progress. The compiled loop or `fit` takes the steps, and reports to `advance`.

    Args:
        start: The chain's model, initial values and seed.
        recipe: How it is run.
        recorder: What keeps its draws.
        inputs: The batches to measure BatchNorm's statistics on.

    Attributes:
        losses: The mean loss from each draw to the next.
        fault: Why the chain was dropped; empty if it was not.
    """

    def __init__(
        self, start: ChainStart, recipe: Recipe, recorder: Recorder, inputs: list[Rows]
    ) -> None:
        self.start, self.recipe, self.recorder = start, recipe, recorder
        self.step, self.fault = 0, ""
        self.losses: list[float] = []
        self._total_loss = self._steps_in_total = 0.0
        self._batch_norm = None
        if start.refresher is not None:
            trained_on = recipe.examples_per_draw
            self._batch_norm = BatchNormPass(start.refresher, inputs, trained_on, start.seed)
        self._checkpoint: Checkpoint | None = None
        self._saved_at = time.monotonic()

    @property
    def is_finished(self) -> bool:
        return self.step == self.recipe.steps and not self.fault

    @property
    def has_ended(self) -> bool:
        return self.is_finished or bool(self.fault)

    @property
    def has_draws(self) -> bool:
        return bool(self.recorder.draws) and not self.fault

    @property
    def next_draw(self) -> int:
        return self.recipe.draw_steps[len(self.recorder.draws)]

    @property
    def next_stop(self) -> int:
        """The next step at which the weights are kept."""
        return self._optimized_at if self.step < self._optimized_at else self.next_draw

    @property
    def _optimized_at(self) -> int:
        return self.recipe.sampler.rule([]).lengths.optimising

    def resume_from(self, checkpoint: Checkpoint) -> None:
        """Goes back to the checkpoint if it exists, without any later draw, and keeps it fresh."""
        self._checkpoint = checkpoint
        if header := checkpoint.read_header():
            self.step, self.losses, self.fault = header["step"], header["losses"], header["fault"]
        self._remove_draws_after(0 if self.fault else self.step)
        self.recorder.load()
        if not self.fault and len(self.recorder.draws) != len(self.losses):
            folder, name = checkpoint.path.parent, checkpoint.path.name
            raise DamagedFileError(
                f"{folder} has lost some draws. Delete its {name} to run it again."
            )
        if header and self._batch_norm and not header.get("has_own_statistics"):
            # Version 0.2 stored each draw with BatchNorm's moving averages.
            for step, draw in list(self.recorder.draws.items()):
                del self.recorder.draws[step]
                self.recorder.add(step, draw.weights(), draw.record, self._batch_norm)
            checkpoint.write(self._header(), checkpoint.read_arrays())

    def first_state(self) -> RunState:
        """The state to take the next step from: the initial one, or else the checkpoint's."""
        model, rule = self.start.model, self.recipe.sampler.rule([])
        zeros = [ops.zeros(variable.shape, variable.dtype) for variable in model.trainable_weights]
        arrays: Any = [self.start.values, list(map(rule.init, zeros))]
        if self.step and self._checkpoint:
            pairs = zip(self._checkpoint.read_arrays(), keras.tree.flatten(arrays), strict=True)
            saved = [ops.cast(value, like.dtype) for value, like in pairs]
            arrays = keras.tree.pack_sequence_as(arrays, saved)
        values, rule_states = arrays
        return RunState.of(
            model,
            values,
            rule_states=rule_states,
            index=ops.cast(self.step, "int64"),
            seed=ops.cast(self.start.seed, compiling.KEY_DTYPE),
            temperature=ops.cast(self.recipe.temperature, keras.config.floatx()),
        )

    def optimized_state(self, state: RunState) -> RunState | None:
        """`state` with the weights at the end of the optimising stage; None before that."""
        chain, model = self.recorder.chain, self.start.model
        if self.step < self._optimized_at or chain.optimized is None:
            return None
        values = Draw(chain, Record(), chain.optimized).tensors()
        weights = [values[i] for i in positions_of(model.trainable_weights, model.weights)]
        return state._replace(chain=state.chain._replace(weights=weights))

    def advance(self, steps: int, state: RunState, loss: float) -> None:
        """Notes some steps, which go no further than `next_stop`, and their mean loss."""
        self.step += steps
        self._total_loss += steps * loss
        self._steps_in_total += steps
        if not math.isfinite(loss):
            self.drop(f"its loss was not finite by step {self.step}")
        elif self.step == self.next_draw:
            self._draw(state)
        elif self.step == self._optimized_at:
            self.recorder.keep_optimized(self.step, self._weights(state), self._batch_norm)
        if self.is_finished or time.monotonic() > self._saved_at + _SECONDS_BETWEEN_CHECKPOINTS:
            self.save(state)

    def drop(self, fault: str) -> None:
        """Ends the chain, and discards its draws."""
        self.fault = fault
        self.save(None)
        self._remove_draws_after(0)

    def save(self, state: RunState | None) -> None:
        """Writes the checkpoint, if there is one. A chain that has ended needs no state."""
        if self._checkpoint is not None:
            arrays = []
            if state is not None and not self.has_ended:
                arrays = [state.values(self.start.model), state.chain.rule_states]
            self._checkpoint.write(self._header(), keras.tree.flatten(arrays))
        self._saved_at = time.monotonic()

    def _header(self) -> dict[str, Any]:
        progress = {"step": self.step, "losses": self.losses, "fault": self.fault}
        return progress | {"has_own_statistics": True}

    def _weights(self, state: RunState) -> list[Any]:
        model = self.start.model
        values = state.values(model)
        return [values[i] for i in positions_of(model.weights, model.variables)]

    def _draw(self, state: RunState) -> None:
        weights = self._weights(state)
        if not self.recorder.add(self.step, weights, self._record(state), self._batch_norm):
            self.drop(f"its weights were not finite at step {self.step}")
            return
        self.losses.append(self._total_loss / self._steps_in_total)
        self._total_loss = self._steps_in_total = 0.0

    def _record(self, state: RunState) -> Record:
        size = self.recipe.num_data
        pairs = zip(self.start.model.trainable_weights, state.chain.rule_states, strict=True)
        return make_record(
            self.step,
            kinetic=[kinetic_energy(v, np.asarray(own.momenta), 1 / size) for v, own in pairs],
            temperature=self.recipe.temperature,
            num_data=size,
            examples=(size, size),
            seed=self.start.seed,
            weighted=self.recipe.is_weighted,
        )

    def _remove_draws_after(self, last_kept: int) -> None:
        for step in self.recipe.draw_steps:
            if step > last_kept:
                self.recorder.remove(step)


class SideBySide:
    """Runs chains through the compiled loop, on a thread for each core.

    It keeps its loops, so a trial and the chains on the same rows compile once between them.
    `ThroughFit` has the same attributes and methods.

    Attributes:
        has_epochs: Whether an epoch takes any time beyond that of its steps.
        seconds_to_read: The time that a batch takes to arrive, beyond that in `run_unseen`.
    """

    has_epochs, seconds_to_read = False, 0.0

    def __init__(self, data: Rows, likelihood: Likelihoods) -> None:
        self._data, self._likelihood = data, likelihood
        self._loops: dict[Hashable, Loop] = {}

    def count_at_once(self, starts: Sequence[ChainStart]) -> int:
        return min(_count_threads(starts), len(starts))

    def count_compilations(self, chains: Iterable[tuple[ChainStart, Recipe]]) -> int:
        """How many more times these chains would compile a step."""
        return len({_trace_key(*chain) for chain in chains} - self._loops.keys())

    def run_unseen(self, chains: Sequence[RunningChain]) -> None:
        """As `run`, but with no effect on the user's callbacks or data."""
        self.run(chains, lambda: None)

    def run(self, chains: Sequence[RunningChain], report: Callable[[], None]) -> None:
        """Calls `report` now and then. After an error, such as Ctrl-C, no thread is left."""
        stop, loops = threading.Event(), list(map(self._loop_for, chains))
        with futures.ThreadPoolExecutor(_count_threads([c.start for c in chains])) as pool:
            try:
                pending = {
                    pool.submit(_run_chain, loop, chain, stop)
                    for loop, chain in zip(loops, chains, strict=True)
                }
                while pending:
                    done, pending = futures.wait(pending, 0.2, futures.FIRST_EXCEPTION)
                    for job in done:
                        job.result()
                    report()
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)

    def _loop_for(self, chain: RunningChain) -> Loop:
        start, recipe = chain.start, chain.recipe
        if (key := _trace_key(start, recipe)) not in self._loops:
            self._loops[key] = Loop(
                start.model,
                self._likelihood,
                start.priors,
                recipe.sampler,
                self._data,
                recipe.batch_size,
                chain.first_state(),
                has_anchor=recipe.has_control_variates,
            )
        return self._loops[key]


def _trace_key(start: ChainStart, recipe: Recipe) -> Hashable:
    """Equal for chains that differ only in the arguments of a `Loop`."""
    constants = recipe.sampler._replace(steps=None, exploration=0, tolerance=0)
    return start.function, recipe.batch_size, recipe.has_control_variates, constants


def _run_chain(loop: Loop, chain: RunningChain, stop: threading.Event) -> None:
    state = chain.first_state()
    steps_per_call, end_of_order, anchor = 1, 0, None
    while not (chain.has_ended or stop.is_set()):
        if chain.step >= end_of_order:
            first_step = chain.step - chain.step % loop.steps_per_order
            order = loop.order(chain.start.seed, first_step)
            end_of_order = first_step + loop.steps_per_order
        needs_anchor = chain.recipe.has_control_variates and anchor is None
        if needs_anchor and (optimized := chain.optimized_state(state)):
            anchor = loop.anchor_at(optimized)
        settings, end_of_settings = chain.recipe.sampler_at(chain.step)
        count = min(
            steps_per_call, min(chain.next_stop, end_of_order, end_of_settings) - chain.step
        )
        clock = time.monotonic()
        state, loss = loop.advance(state, order, count, settings, anchor)
        loss = float(loss)  # This waits for the device.
        steps_per_call = int(_SECONDS_PER_CALL * count / (time.monotonic() - clock + 1e-6)) + 1
        chain.advance(count, state, loss)
    if not chain.has_ended:
        chain.save(state)


def _count_threads(starts: Sequence[ChainStart]) -> int:
    if compiling.has_accelerator() or any(replicas.strategy_for(each.model) for each in starts):
        return 1  # Chains would only queue for the devices, and each would hold its memory.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

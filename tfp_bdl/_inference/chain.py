"""The chains of `sample` as they run: their draws, health and checkpoints."""

import bisect
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import compiling, devices, ops, path_of, positions_of
from tfp_bdl._chain import (
    BatchNormPass,
    Checkpoint,
    KineticEnergy,
    Recorder,
    RunState,
    Snapshot,
    make_record,
)
from tfp_bdl._data import Rows
from tfp_bdl._inference.models import ChainStart
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._store import DamagedFileError, Draw, Record

_SECONDS_BETWEEN_CHECKPOINTS = 10.0


class Planned(NamedTuple):
    """A chain that is yet to run, from `step` on."""

    start: ChainStart
    recipe: Recipe
    step: int = 0


class Group(NamedTuple):
    """Chains that take each step together, by position, and what identifies their compiled step."""

    positions: list[int]
    program: Any


class RunningChain:
    """One chain's progress. The compiled loop or `fit` takes the steps, and reports to `note`.

    Args:
        start: The chain's model, initial values and seed.
        recipe: How it is run.
        recorder: What keeps its draws.
        inputs: The batches to measure BatchNorm's statistics on.

    Attributes:
        step: How many steps have been noted.
        steps_taken: How many the devices have taken, which may be more.
        losses: The mean loss from each draw to the next.
        fault: Why the chain was dropped; empty if it was not.
    """

    def __init__(
        self, start: ChainStart, recipe: Recipe, recorder: Recorder, inputs: list[Rows]
    ) -> None:
        self.start, self.recipe, self.recorder = start, recipe, recorder
        self.step, self.steps_taken, self.fault = 0, 0, ""
        self.losses: list[float] = []
        self._total_loss = self._steps_in_total = 0.0
        self._batch_norm = None
        if start.refresher is not None:
            trained_on = recipe.examples_per_draw
            self._batch_norm = BatchNormPass(start.refresher, inputs, trained_on, start.seed)
        self._checkpoint: Checkpoint | None = None
        self._saved_at = time.monotonic()
        self._sizes = [(path_of(v), math.prod(v.shape)) for v in start.model.trainable_weights]
        self.optimized_at: int = recipe.sampler.rule([]).lengths.optimising

    @property
    def planned(self) -> Planned:
        return Planned(self.start, self.recipe, self.step)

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
    def steps_done(self) -> int:
        """For a progress bar."""
        return self.recipe.steps if self.has_ended else max(self.step, self.steps_taken)

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint is not None

    @property
    def is_due_to_save(self) -> bool:
        is_old = time.monotonic() > self._saved_at + _SECONDS_BETWEEN_CHECKPOINTS
        return is_old and self.has_checkpoint and not self.has_ended

    def stop_after(self, step: int) -> int:
        """The next step at which the weights are kept."""
        if step < self.optimized_at:
            return self.optimized_at
        return self.recipe.draw_steps[bisect.bisect(self.recipe.draw_steps, step)]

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
        """The state to take the next step from, in NumPy: the initial one, or the checkpoint's."""
        model, rule = self.start.model, self.recipe.sampler.rule([])
        values = devices.to_host(self.start.values)
        with ops.in_numpy():
            sampled = positions_of(model.trainable_weights, model.variables)
            arrays: Any = [values, [rule.init(values[i]) for i in sampled]]
        if self.step and self._checkpoint:
            pairs = zip(self._checkpoint.read_arrays(), keras.tree.flatten(arrays), strict=True)
            saved = [value.astype(like.dtype, copy=False) for value, like in pairs]
            arrays = keras.tree.pack_sequence_as(arrays, saved)
        values, rule_states = arrays
        return RunState.of(
            model,
            values,
            rule_states=rule_states,
            index=np.int64(self.step),
            seed=np.array(self.start.seed).astype(compiling.KEY_DTYPE),
            temperature=np.array(self.recipe.temperature, keras.config.floatx()),
        )

    def optimized_state(self, state: RunState) -> RunState | None:
        """`state` with the weights at the end of the optimising stage; None before that."""
        chain, model = self.recorder.chain, self.start.model
        if self.step < self.optimized_at or chain.optimized is None:
            return None
        values = Draw(chain, Record(), chain.optimized).tensors()
        weights = [values[i] for i in positions_of(model.trainable_weights, model.weights)]
        return state._replace(chain=state.chain._replace(weights=weights))

    def advance(self, steps: int, state: RunState, loss: float) -> None:
        """As `note`, and then saves `state` if that is due. The state may hold variables."""

        def snapshot() -> Snapshot:
            with ops.in_numpy():
                return Snapshot.of(model, state, range(len(model.weights)))

        model = self.start.model
        self.note(steps, loss, snapshot)
        if self.is_due_to_save:
            self.save(state)

    def note(self, steps: int, loss: float, snapshot: Callable[[], Snapshot]) -> None:
        """Notes some steps, which pass no `stop_after`, and their mean loss."""
        stop = self.stop_after(self.step)
        self.step += steps
        self._total_loss += steps * loss
        self._steps_in_total += steps
        if not math.isfinite(loss):
            self.drop(f"its loss was not finite by step {self.step}")
        elif self.step == stop:
            self._keep(snapshot())
        if self.is_finished:
            self.save(None)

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

    def _keep(self, snapshot: Snapshot) -> None:
        """Keeps the optimised weights, or a draw."""
        if not snapshot.is_finite:
            self.drop(f"its weights were not finite at step {self.step}")
            return
        by_position = self.recorder.chain.shared | snapshot.weights
        weights = [by_position[i] for i in range(len(by_position))]
        if self.step == self.optimized_at:
            self.recorder.keep_optimized(self.step, weights, self._batch_norm)
            return
        self.recorder.keep(self.step, weights, self._record(snapshot), self._batch_norm)
        self.losses.append(self._total_loss / self._steps_in_total)
        self._total_loss = self._steps_in_total = 0.0

    def _record(self, snapshot: Snapshot) -> Record:
        size = self.recipe.num_data
        pairs = zip(self._sizes, snapshot.squared_momenta.tolist(), strict=True)
        return make_record(
            self.step,
            kinetic=[KineticEnergy(path, total * size, count) for (path, count), total in pairs],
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

"""Taking a group's draws and checkpoints from its devices to the host, beside its next steps."""

import functools
import math
import time
from collections.abc import Sequence
from concurrent import futures
from typing import NamedTuple

import numpy as np

from tfp_bdl._backend import devices
from tfp_bdl._base import Tensor
from tfp_bdl._chain import Advanced, Loop, RunState
from tfp_bdl._data import arrays
from tfp_bdl._inference.chain import RunningChain

_SECONDS_BETWEEN_READINGS = 10.0  # At most, so that a chain that has diverged is noticed.
# Draws that wait on the devices for the writer take at most so much, and this share of the memory.
_MOST_WAITING_BYTES, _SHARE_OF_DEVICE = 2**28, 0.05


class _Reading(NamedTuple):
    """A group's `Advanced.packed` at `step`, whose losses are those of the last `steps` steps."""

    step: int
    steps: int
    packed: dict[str, Tensor]


class Writer:
    """Gives a group's chains the results of its steps.

    With `is_beside` it works on a thread of its own, and reads the devices only for draws, and
    every few seconds. Otherwise it reads them after each call of the loop.

    Attributes:
        total_loss: The losses that no reading holds yet; None if there are none.
    """

    def __init__(self, loop: Loop, chains: Sequence[RunningChain], *, is_beside: bool) -> None:
        self._loop, self._chains = loop, chains
        self._pool = futures.ThreadPoolExecutor(1) if is_beside else None
        self._job: futures.Future[None] | None = None
        self._waiting: list[_Reading] = []
        self._latest = _Reading(chains[0].step, 0, {})
        self._read_at = time.monotonic()
        self._draw_steps = {step for chain in chains for step in chain.recipe.draw_steps}
        free = devices.free_bytes() or math.inf
        self._most_bytes = min(_MOST_WAITING_BYTES, _SHARE_OF_DEVICE * free)
        self.total_loss: Tensor | None = None

    def add(self, step: int, result: Advanced, *, is_stop: bool) -> None:
        steps = self._latest.steps + step - self._latest.step
        self._latest, self.total_loss = _Reading(step, steps, result.packed), result.total_loss
        for chain in self._chains:
            chain.steps_taken = min(step, chain.recipe.steps)
        if is_stop:
            self._keep_latest()
        is_idle = self._job is None or self._job.done()
        is_due = time.monotonic() > self._read_at + _SECONDS_BETWEEN_READINGS
        is_wanted = is_idle and (is_due or step in self._draw_steps)
        if self._pool is None or is_wanted or self._waiting_bytes > self._most_bytes:
            self._hand_over(result.state)

    def flush(self, state: RunState) -> None:
        """Brings the chains up to the latest step."""
        self._hand_over(state)
        self._wait()

    def finish(self, state: RunState) -> None:
        self.flush(state)
        self._save([chain for chain in self._chains if not chain.has_ended], state)

    def close(self) -> None:
        """After an error in the steps, this still writes the draws that are waiting."""
        if self._pool is not None:
            self._pool.shutdown()
            if self._job is None or self._job.exception() is None:
                self._write(self._waiting, None)

    @property
    def _waiting_bytes(self) -> int:
        parts = (part for reading in self._waiting for part in reading.packed.items())
        return sum(math.prod(each.shape) * np.dtype(dtype).itemsize for dtype, each in parts)

    def _keep_latest(self) -> None:
        if self._latest.steps:
            self._waiting.append(self._latest)
            self._latest, self.total_loss = _Reading(self._latest.step, 0, {}), None

    def _hand_over(self, state: RunState) -> None:
        self._keep_latest()
        self._wait()
        readings, self._waiting, self._read_at = self._waiting, [], time.monotonic()
        if self._pool is None:
            self._write(readings, state)
        elif readings:
            self._job = self._pool.submit(self._write, readings, state)

    def _wait(self) -> None:
        if self._job is not None:
            self._job.result()

    def _write(self, readings: Sequence[_Reading], state: RunState | None) -> None:
        """`state` is that of the last reading."""
        if not readings:
            return
        for reading in devices.to_host(readings):
            packing, steps = self._loop.packing, int(reading.steps)
            for place, chain in enumerate(self._chains):
                if not chain.has_ended:
                    own = {dtype: stacked[place] for dtype, stacked in reading.packed.items()}
                    snapshot = functools.partial(packing.snapshot, own)
                    chain.note(steps, packing.loss(own) / steps, snapshot)
        if state is not None and any(chain.is_due_to_save for chain in self._chains):
            self._save([chain for chain in self._chains if not chain.has_ended], state)

    def _save(self, chains: Sequence[RunningChain], state: RunState) -> None:
        if any(chain.has_checkpoint for chain in chains):
            states = dict(zip(self._chains, by_chain(state, len(self._chains)), strict=True))
            for chain in chains:
                chain.save(states[chain])


def by_chain(stacked: RunState, count: int) -> list[RunState]:
    """The states of a group's first chains, on the host."""
    on_host = devices.to_host(stacked)
    return [arrays.take(on_host, place) for place in range(count)]

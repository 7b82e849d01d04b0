"""Running one group of chains, which take each step together.

The group's arrays stay on its devices. While they step, one thread prepares the next batches and
another takes finished draws to the host. A chain that has ended keeps its place, and its results
are ignored.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from concurrent import futures

import numpy as np

from tfp_bdl._backend import compiling, devices
from tfp_bdl._chain import Anchor, Chunk, Loop, RunState
from tfp_bdl._inference.chain import RunningChain
from tfp_bdl._inference.feeds import Feed
from tfp_bdl._inference.prefetching import prefetched
from tfp_bdl._inference.writing import Writer, by_chain

_SECONDS_PER_CALL = 0.5  # Between calls of the loop, a group can be stopped and checkpointed.


def warm_up(loop: Loop, feed: Feed, chain: RunningChain) -> None:
    """Compiles the loop for chains like this one, by a call that takes no step."""
    recipe, state = chain.recipe, chain.first_state()
    steps = range(1 if feed.is_streamed else recipe.steps)  # Either gives a chunk's full shape.
    chunks = feed.chunks(loop, recipe.batch_size, [0], steps, is_trial=True)
    anchor = loop.stack([_no_anchor(state)]) if recipe.has_control_variates else None
    loop.advance(loop.stack([state]), next(chunks), range(0), [recipe.sampler], anchor=anchor)


def run_group(
    loop: Loop,
    feed: Feed,
    chains: Sequence[RunningChain],
    stop: threading.Event,
    *,
    reader: futures.Executor,
    is_trial: bool,
) -> None:
    """Runs the chains until they end or `stop` is set.

    A kill may have left their checkpoints at different steps. Those behind then catch up first.
    `reader` prepares the batches.
    """
    while not stop.is_set() and (running := [chain for chain in chains if not chain.has_ended]):
        first, *later = sorted({chain.step for chain in running})
        behind = [chain for chain in running if chain.step == first]
        steps = range(first, min([max(chain.recipe.steps for chain in behind), *later]))
        if not _Lockstep(loop, feed, behind, is_trial=is_trial).run(steps, stop, reader):
            return


class _Lockstep:
    """Chains that are at the same step."""

    def __init__(
        self, loop: Loop, feed: Feed, chains: Sequence[RunningChain], *, is_trial: bool
    ) -> None:
        self._loop, self._feed, self._chains, self._is_trial = loop, feed, chains, is_trial
        self._recipe, self._step = chains[0].recipe, chains[0].step
        self._state = loop.stack([chain.first_state() for chain in chains])
        self._anchors: dict[RunningChain, Anchor] = {}
        self._anchor: Anchor | None = None
        self._steps_per_call = 1

    def run(self, steps: range, stop: threading.Event, reader: futures.Executor) -> bool:
        """Whether the data lasted. A chain that has not ended is left at a checkpoint."""
        loop, seeds = self._loop, [chain.start.seed for chain in self._chains]
        chunks = self._feed.chunks(
            loop, self._recipe.batch_size, seeds, steps, is_trial=self._is_trial
        )
        # On one CPU device, writing would only take a core from the steps.
        is_beside = not self._is_trial and (compiling.has_accelerator() or loop.shape.devices > 1)
        with contextlib.closing(Writer(loop, self._chains, is_beside=is_beside)) as writer:
            for chunk in prefetched(chunks, reader):
                while self._step < min(chunk.end, steps.stop) and self._running(stop):
                    self._advance(chunk, min(chunk.end, steps.stop), writer)
                if not self._running(stop):
                    break
            writer.finish(self._state)
        return self._step == steps.stop or all(chain.has_ended for chain in self._chains)

    def _running(self, stop: threading.Event | None = None) -> list[RunningChain]:
        if stop is not None and stop.is_set():
            return []
        return [c for c in self._chains if not c.fault and self._step < c.recipe.steps]

    def _advance(self, chunk: Chunk, end: int, writer: Writer) -> None:
        """One call of the loop, which ends wherever a chain needs its weights or new settings."""
        step = self._step
        if self._recipe.has_control_variates:
            self._set_anchors(writer)
        stops = [chain.stop_after(step) for chain in self._running()]
        settings, ends = zip(*(c.recipe.sampler_at(step) for c in self._chains), strict=True)
        end = min(end, step + self._steps_per_call, *stops, *(e for e in ends if e > step))
        began = time.monotonic()
        result = self._loop.advance(
            self._state, chunk, range(step, end), settings, writer.total_loss, self._anchor
        )
        devices.wait_for(result.total_loss)
        seconds = time.monotonic() - began + 1e-6
        self._steps_per_call = int(_SECONDS_PER_CALL * (end - step) / seconds) + 1
        self._state, self._step = result.state, end
        writer.add(end, result, is_stop=end in stops)

    def _set_anchors(self, writer: Writer) -> None:
        """Each chain gets its control variate once it has optimised."""
        due = [
            chain
            for chain in self._running()
            if chain not in self._anchors and self._step >= chain.optimized_at
        ]
        if self._anchor is not None and not due:
            return
        writer.flush(self._state)
        states = by_chain(self._state, len(self._chains))
        for chain, state in zip(self._chains, states, strict=True):
            if chain in due:
                optimized, data = chain.optimized_state(state), self._feed.data.rows
                self._anchors[chain] = _no_anchor(state)
                if optimized is not None and data is not None:
                    batch_size = self._recipe.batch_size
                    self._anchors[chain] = self._loop.anchor_at(optimized, data, batch_size)
        unused = _no_anchor(states[0])
        self._anchor = self._loop.stack([self._anchors.get(c, unused) for c in self._chains])


def _no_anchor(state: RunState) -> Anchor:
    weights = list(state.chain.weights)
    return Anchor(weights, weights, np.int32(0))

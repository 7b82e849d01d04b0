"""Chains through the compiled loop: which of them form a group, and which groups run at once."""

import collections
import functools
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent import futures
from typing import NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import chain_axis, compiling, devices, replicas
from tfp_bdl._chain import GroupShape, Loop, suits_vectorizing
from tfp_bdl._data import streams
from tfp_bdl._inference.chain import Group, Planned, RunningChain
from tfp_bdl._inference.data import TrainingData
from tfp_bdl._inference.feeds import Feed, feed_for
from tfp_bdl._inference.lockstep import run_group, warm_up
from tfp_bdl._inference.prefetching import CallersThread
from tfp_bdl._units import work_of_an_example
from tfp_bdl.likelihoods import Likelihoods

_SHARE_OF_DEVICE = 0.5  # The most of an accelerator's free memory that a group is planned to take.
_BYTES_IF_UNKNOWN = 2**32
# A step holds each variable before and after, and for a sampled one also the rule's state, its
# gradient and its move. It holds each layer's output, its gradient, and the parts of both.
_COPIES, _FURTHER_COPIES_IF_SAMPLED, _BYTES_PER_ACTIVATION = 3, 14, 24


class _Program(NamedTuple):
    """What is compiled once. Chains with one `trace` differ only in the arguments of a `Loop`."""

    trace: Hashable
    shape: GroupShape


class InGroups:
    """Runs chains through the compiled loop, in groups that take each step together.

    A group has a chain on each CPU device, or as many as fit on each accelerator. On a CPU, several
    groups run at once if there are cores for them.

    It keeps its loops, so a trial and the chains on the same rows compile once between them.
    `ThroughFit` has the same attributes and methods.

    Attributes:
        has_epochs: Whether an epoch takes any time beyond that of its steps.
    """

    has_epochs = False

    def __init__(self, data: TrainingData, likelihood: Likelihoods) -> None:
        self._data, self._likelihood = data, likelihood
        self._loops: dict[Hashable, Loop] = {}
        self._largest: dict[Hashable, GroupShape] = {}  # By trace.

    @property
    def seconds_to_read(self) -> float:
        """The time that a batch takes to arrive, beyond that in `run_unseen`."""
        return self._feed.seconds_to_read

    def groups_of(self, chains: Sequence[Planned]) -> list[Group]:
        """The groups of one trace are equally large, so that they share a program."""
        by_trace = collections.defaultdict(list)
        for position, chain in enumerate(chains):
            by_trace[_trace_of(chain)].append(position)
        groups = []
        for trace, positions in by_trace.items():
            shape = self._shape_for([chains[i] for i in positions])
            if shape.size > 1:
                positions.sort(key=lambda i: chains[i].step - chains[i].recipe.steps)
            for start in range(0, len(positions), shape.size):
                groups.append(Group(positions[start : start + shape.size], _Program(trace, shape)))
        return sorted(groups, key=lambda group: group.positions[0])

    def count_at_once(self, chains: Sequence[Planned]) -> int:
        """How many groups of these chains run at the same time."""
        has_strategy = any(replicas.strategy_for(chain.start.model) for chain in chains)
        # More would only queue for the devices or the data, and each would hold its memory.
        if compiling.has_accelerator() or has_strategy or self._feed.is_streamed:
            return 1
        return max(_count_cores() // min(chain_axis.count_devices(), len(chains)), 1)

    def is_compiled(self, program: Hashable) -> bool:
        return program in self._loops

    def run_unseen(self, trials: Sequence[RunningChain], like: Sequence[Planned]) -> None:
        """Runs each trial at once, in place of one of the first groups of `like`.

        It has no effect on the user's callbacks or data.
        """
        pairs = zip(self.groups_of(like), trials, strict=False)
        jobs = [(group.program, [trial]) for group, trial in pairs]
        if not all(self._compile(program, own[0]) for program, own in jobs):
            self.run_unseen(trials, like)
        else:
            self._run(jobs, len(jobs), lambda: None, is_trial=True)

    def run(self, chains: Sequence[RunningChain], report: Callable[[], None]) -> None:
        """Calls `report` now and then. After an error, such as Ctrl-C, no thread is left."""
        planned = [chain.planned for chain in chains]
        jobs = [(g.program, [chains[i] for i in g.positions]) for g in self.groups_of(planned)]
        if not all(self._compile(program, own[0]) for program, own in jobs):
            self.run(chains, report)
        elif jobs:
            self._run(jobs, self.count_at_once(planned), report, is_trial=False)

    @functools.cached_property
    def _feed(self) -> Feed:
        return feed_for(self._data)

    def _run(
        self,
        jobs: Sequence[tuple[Hashable, list[RunningChain]]],
        threads: int,
        report: Callable[[], None],
        *,
        is_trial: bool,
    ) -> None:
        stop, caller = threading.Event(), CallersThread()
        with (
            futures.ThreadPoolExecutor(threads) as shufflers,
            futures.ThreadPoolExecutor(threads) as pool,
        ):
            # A stream is the user's code, which may hold something that is bound to their thread.
            reader = caller if self._feed.is_streamed else shufflers
            run = functools.partial(
                run_group, feed=self._feed, stop=stop, reader=reader, is_trial=is_trial
            )
            try:
                pending = {pool.submit(run, self._loops[key], chains=own) for key, own in jobs}
                caller.work_until(pending, report)
            finally:
                stop.set()
                caller.shutdown()
                pool.shutdown(cancel_futures=True)

    def _compile(self, program: _Program, chain: RunningChain) -> bool:
        """Whether it compiles and runs. If not, later groups of its trace are smaller."""
        if program in self._loops:
            return True
        start, (trace, shape) = chain.start, program
        loop = Loop(start.model, self._likelihood, start.priors, chain.recipe.sampler, shape)
        try:
            warm_up(loop, self._feed, chain)
        except Exception as error:  # A layer may fail in any way if it cannot be vectorised.
            if shape.size == 1:
                raise
            fewer = shape.per_device // 2 if devices.is_out_of_memory(error) else 1
            self._largest[trace] = GroupShape(
                shape.devices if shape.per_device > 1 else 1, fewer or 1
            )
            return False
        self._loops[program] = loop
        return True

    def _shape_for(self, chains: Sequence[Planned]) -> GroupShape:
        """The smallest shape that runs these chains of one trace in the fewest groups."""
        if (trace := _trace_of(chains[0])) not in self._largest:
            self._largest[trace] = self._largest_shape(chains[0])
        largest = self._largest[trace]
        at_once = math.ceil(len(chains) / math.ceil(len(chains) / largest.size))
        per_device = math.ceil(at_once / largest.devices)
        settings = {
            (c.recipe.sampler, c.recipe.fast_steps, c.recipe.fast_tolerance) for c in chains
        }
        is_in_phase = per_device > 1 and len(settings) == 1
        return GroupShape(math.ceil(at_once / per_device), per_device, is_in_phase)

    def _largest_shape(self, chain: Planned) -> GroupShape:
        model, is_streamed = chain.start.model, self._feed.is_streamed
        if replicas.strategy_for(model) or (is_streamed and self._data.is_used_up):
            return GroupShape()
        # Where each chain has its own rows to be read, more chains would only wait for them.
        if is_streamed or not suits_vectorizing(model):
            return GroupShape(chain_axis.count_devices())
        needed = self._bytes_of_a_chain(model, chain.recipe.batch_size)
        fitting = _SHARE_OF_DEVICE * (devices.free_bytes() or _BYTES_IF_UNKNOWN) // needed
        return GroupShape(chain_axis.count_devices(), max(int(fitting), 1))

    def _bytes_of_a_chain(self, model: keras.Model, batch_size: int) -> float:
        def size_of(variables: Sequence[keras.Variable]) -> int:
            return sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in variables)

        few = streams.first_examples(self._data.some, 2)
        activations = batch_size * work_of_an_example(model, few).activations
        state = _COPIES * size_of(model.variables)
        state += _FURTHER_COPIES_IF_SAMPLED * size_of(model.trainable_weights)
        return state + _BYTES_PER_ACTIVATION * activations


def _trace_of(chain: Planned) -> Hashable:
    recipe = chain.recipe
    constants = recipe.sampler._replace(steps=None, exploration=0, tolerance=0)
    return chain.start.function, recipe.batch_size, recipe.has_control_variates, constants


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

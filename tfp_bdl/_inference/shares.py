"""`sample` on several processes: making sure that they make one call, and dealing out its chains.

Workers that are in step all run every chain. Any other process runs its share, and then gets the
rest from the others.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import Team
from tfp_bdl._data import arrays
from tfp_bdl._inference.chain import RunningChain
from tfp_bdl._inference.directory import SampleDirectory
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import change_between, copy_weights
from tfp_bdl._store import Draw, Record, Values

_SECONDS_BETWEEN_LOOKS = 1.0  # For a request to stop.


class _AskedToStop(KeyboardInterrupt):
    """It ends this process's chains as Ctrl-C does."""


def require_same_call(team: Team, call: dict[str, Any]) -> None:
    """Chains of different calls would pool into a wrong posterior that looks like a right one."""
    if not team.are_several:
        return
    chiefs, own = team.from_chief(call), json.loads(json.dumps(call))
    for index, change in enumerate(team.gather(change_between(chiefs, own))):
        if change:
            raise ValueError(
                "Every process must make the same call of `sample`, with all the data. But from "
                f"process 0 to process {index}, {change}."
            )


def are_alike(team: Team, values: Any) -> bool:
    """Whether every process has the same nest of arrays."""
    return not team.are_several or len(set(team.gather(arrays.digest(values)))) == 1


@contextlib.contextmanager
def with_chiefs_weights(team: Team, model: Any) -> Iterator[None]:
    """A script that sets no seed builds its model with other weights on each process.

    The initializers' seeds go with the weights, since they tell whether those have been trained.
    """
    if not team.are_several:
        yield
        return
    is_built = isinstance(model, keras.Model)
    variables, initializers = (model.variables, _seeded_in(model)) if is_built else ([], [])
    values, seeds = [each.numpy() for each in variables], [each.seed for each in initializers]
    shapes = [f"{each.dtype}{each.shape}" for each in values]
    require_same_call(team, {"model": {"weights": shapes, "initializers": len(seeds)}})
    differs = not are_alike(team, values)
    try:
        _set_seeds(initializers, team.from_chief(seeds))
        if differs:
            team.copy_from_chief(variables)
            copy_weights(model, model.get_weights())  # Some layers make constants of theirs.
        yield
    finally:
        _set_seeds(initializers, seeds)
        if differs:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            copy_weights(model, model.get_weights())


def run_shares(
    team: Team,
    chains: Sequence[RunningChain],
    run: Callable[[Sequence[RunningChain], Callable[[], None]], None],
    directory: SampleDirectory | None = None,
    *,
    only_on_chief: bool = False,
) -> None:
    """Runs this process's share, and brings the other chains to where their processes left them.

    An error or Ctrl-C on any process stops them all. Each raises it once it has all the draws.

    Args:
        team: The processes.
        chains: All the chains.
        run: Runs some chains, and calls its second argument now and then.
        directory: Where the draws are, if they are not in memory.
        only_on_chief: Whether the chief's share is all of them.
    """

    def run_own(own: Sequence[RunningChain], look: Callable[[], None]) -> None:
        try:
            run(own, look)
        finally:
            if directory is not None:
                directory.flush()

    if team.are_in_step or not team.are_several:
        with team.leaving_on_error():
            run_own(chains, lambda: None)
        return
    owners = [0 if only_on_chief else index % team.count for index in range(len(chains))]
    own = [chain for chain, owner in zip(chains, owners, strict=True) if owner == team.index]
    error: BaseException | None = None
    with team.leaving_on_error():
        try:
            run_own(own, _stopper(team))
        except _AskedToStop:
            pass
        except (Exception, KeyboardInterrupt) as caught:
            error = caught
            team.ask_to_stop()
        if team.wait_or_stop():
            error = error or KeyboardInterrupt()
        errors = team.gather(error and team.describe(error))
        if directory is None:
            _send_draws(team, chains, owners)
        else:
            _load_draws(team, chains, owners, directory)
        team.wait()  # This frees the last message. And an owner may next remove a chain's files.
    # All must raise alike, to agree on whether the draws are returned. So an error beats Ctrl-C.
    if raised := ([error] if error else []) + [team.rebuild(each) for each in errors if each]:
        raise min(raised, key=lambda each: isinstance(each, KeyboardInterrupt))


def _seeded_in(model: keras.Model) -> list[Any]:
    held = (each for layer in keras_internals.all_layers(model) for each in vars(layer).values())
    initializers = (each for each in held if isinstance(each, keras.Initializer))
    return [each for each in initializers if isinstance(getattr(each, "seed", None), int)]


def _set_seeds(initializers: Sequence[Any], seeds: Sequence[int]) -> None:
    for initializer, seed in zip(initializers, seeds, strict=True):
        initializer.seed = seed


def _stopper(team: Team) -> Callable[[], None]:
    next_look = 0.0

    def stop_if_asked() -> None:
        nonlocal next_look
        if time.monotonic() >= next_look:
            next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            if team.is_asked_to_stop():
                raise _AskedToStop

    return stop_if_asked


def _load_draws(
    team: Team, chains: Sequence[RunningChain], owners: Sequence[int], directory: SampleDirectory
) -> None:
    own = {i: _progress(chain) for i, chain in enumerate(chains) if owners[i] == team.index}
    reports = {int(i): report for each in team.gather(own) for i, report in each.items()}
    others = {i: chain for i, chain in enumerate(chains) if i not in own}
    directory.load_draws({i: chain.recorder for i, chain in others.items()})
    for index, chain in others.items():
        found, steps = chain.recorder.draws, reports[index]["draws"]
        chain.recorder.draws = {step: found[step] for step in steps if step in found}
        if len(chain.recorder.draws) < len(steps):
            raise OSError(
                f"Process {team.index} cannot see all the draws that process {owners[index]} wrote "
                "to `directory`. Run the same call again."
            )
        _set_progress(chain, reports[index])


def _send_draws(team: Team, chains: Sequence[RunningChain], owners: Sequence[int]) -> None:
    """Each process sends one chain at a time, which bounds the memory for messages."""
    shares = [[c for c, o in zip(chains, owners, strict=True) if o == i] for i in range(team.count)]
    for turn in itertools.zip_longest(*shares):
        own = turn[team.index]
        for chain, message in zip(turn, team.exchange(_pack(own) if own else b""), strict=True):
            if chain is not own and chain is not None:
                _unpack(message, chain)


def _progress(chain: RunningChain) -> dict[str, Any]:
    found = {"step": chain.step, "losses": chain.losses, "fault": chain.fault}
    return found | {"draws": sorted(chain.recorder.draws)}


def _set_progress(chain: RunningChain, report: dict[str, Any]) -> None:
    chain.step, chain.losses, chain.fault = report["step"], report["losses"], report["fault"]


def _pack(chain: RunningChain) -> bytes:
    """A line of JSON, and then the bytes of the arrays. A pickle could run its sender's code."""
    kept, draws = chain.recorder.chain, chain.recorder.in_order()
    optimized = [] if kept.optimized is None else [Draw(kept, Record(), kept.optimized)]
    values = [{i: np.asarray(v) for i, v in draw.read().items()} for draw in draws + optimized]
    header = _progress(chain) | {
        "id": kept.id,
        "records": [dataclasses.asdict(draw.record) for draw in draws],
        "layouts": [[(i, v.dtype.name, v.shape) for i, v in each.items()] for each in values],
    }
    contents = (value.tobytes() for each in values for value in each.values())
    return b"".join([json.dumps(header).encode(), b"\n", *contents])


def _unpack(message: bytes, chain: RunningChain) -> None:
    offset = message.index(b"\n") + 1
    header, kept = json.loads(message[:offset]), chain.recorder.chain
    values: list[Values] = []
    for layout in header["layouts"]:
        values.append({})
        for position, dtype, shape in layout:
            array = np.frombuffer(message, dtype, math.prod(shape), offset)
            values[-1][position], offset = array.reshape(shape).copy(), offset + array.nbytes
    kept.id = header["id"]
    kept.optimized = values.pop() if len(values) > len(header["draws"]) else None
    parts = zip(header["draws"], header["records"], values, strict=True)
    chain.recorder.draws = {step: Draw(kept, Record(**record), own) for step, record, own in parts}
    _set_progress(chain, header)

"""Devices and processes. Under `keras.distribution` a batch is one array, with no replicas."""

import collections
import contextlib
import functools
import itertools
import json
import random
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import keras

from tfp_bdl._backend.team import Team
from tfp_bdl._base import Tensor

_PIECE_BYTES = 2**25  # The service cannot carry a value of 2 GiB.
_MOST_SECONDS_BETWEEN_POLLS = 0.2
# Counters, for each set of processes.
_rounds_of_workers: dict[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)
_calls: dict[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)


def count() -> int:
    return 1


def loss_divisor() -> int:
    return 1


def index() -> Tensor | None:
    return None


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def is_in_scope() -> bool:
    return False


def is_mirrored(model: keras.Model) -> bool:
    return False


def shard_batch(strategy: Any, batch: Any) -> Any:
    """Shards the rows. Inside a compiled function they need not divide evenly."""

    def lay(rows: Tensor) -> Tensor:
        layout = strategy.get_data_layout(rows.shape).backend_layout
        return jax.lax.with_sharding_constraint(rows, layout)

    return batch if strategy is None else jax.tree.map(lay, batch)


def strategy_for(model: keras.Layer) -> Any:
    distribution = keras.distribution.distribution()
    return _local_part(distribution) if _processes_of(distribution)[1:] else distribution


def copy_beside(local: Any, variable: Any) -> Any:
    return variable


def device_of(variable: Any) -> Hashable:
    return None


def thread_of_step() -> threading.Thread:
    return threading.current_thread()


def all_sum(values: Any) -> Any:
    return values


def only_on_first(value: Tensor) -> Tensor:
    return value


def map_rows(strategy: Any, function: Callable[..., Any], x: Any, *others: Sequence[Any]) -> Any:
    return function(shard_batch(strategy, x), *others)


@contextlib.contextmanager
def locally() -> Iterator[None]:
    """Under a distribution that spans processes, even making a variable waits for the others.

    Initializers draw their seeds from Python's generator, which must stay in step with the others'.
    """
    distribution = keras.distribution.distribution()
    if not _processes_of(distribution)[1:]:
        yield
        return
    state = random.getstate()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(distribution)
        random.setstate(state)


def even_size(rows: int) -> int:
    distribution = keras.distribution.distribution()
    if not _processes_of(distribution)[1:]:
        return rows
    shares = distribution.device_mesh.backend_mesh.shape[distribution.batch_dim_name]
    return max(rows - rows % shares, shares)


def is_first_process() -> bool:
    return jax.process_index() == 0


class _Connected(Team):
    """Processes that talk through the key-value store of JAX's coordination service.

    A collective would hold the devices, has a time limit, and cannot be interrupted.

    Args:
        members: The processes, by JAX's numbers.
        name: What keeps these messages apart from others among the same members.
        rounds: Numbers the exchanges under that name.
    """

    def __init__(self, members: Sequence[int], name: str, rounds: Iterator[int]) -> None:
        self.count, self.index = len(members), members.index(jax.process_index())
        self._root = f"tfp_bdl/{members[0]}/{len(members)}/{name}"
        self._rounds, self._round = rounds, -1
        if self.are_several and not jax.distributed.is_initialized():
            raise RuntimeError("On several processes, first call `jax.distributed.initialize`.")

    def exchange(self, content: bytes) -> list[bytes]:
        if not self.are_several:
            return [content]
        self._send(content)
        return self._receive_all(content)

    def on_chief(self, function: Callable[[], Any]) -> Any:
        with locally():
            return super().on_chief(function)

    def wait_or_stop(self) -> bool:
        self._send(b"")
        try:
            self._receive_all(b"")
        except KeyboardInterrupt:
            if self.has_parted:
                raise
            self.ask_to_stop()
            self._receive_all(b"")
            return True
        return False

    def ask_to_stop(self) -> None:
        self._put("stop", b"")

    def is_asked_to_stop(self) -> bool:
        return self._get("stop") is not None or self._get("error") is not None

    def leave(self, error: BaseException) -> None:
        if self.are_several and not self.has_parted:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The service may be what failed.
                self._put("error", json.dumps(self.describe(error)).encode())
        super().leave(error)

    def _send(self, content: bytes) -> None:
        self._round = next(self._rounds)
        starts = range(0, max(len(content), 1), _PIECE_BYTES)
        for number, start in enumerate(starts):
            is_last = bytes([start == starts[-1]])
            piece = is_last + content[start : start + _PIECE_BYTES]
            self._put(f"{self._round}/{self.index}/{number}", piece)

    def _receive_all(self, own: bytes) -> list[bytes]:
        found = [own if i == self.index else self._receive(i) for i in range(self.count)]
        # Every process has written in this round, so it has read all of the one before.
        _client().key_value_delete(f"{self._root}/{self._round - 1}/{self.index}")
        return found

    def _receive(self, sender: int) -> bytes:
        pieces: list[bytes] = []
        began = time.monotonic()
        while not pieces or not pieces[-1][0]:
            error = self._get("error")  # Read first: what was sent before an error still counts.
            if (piece := self._get(f"{self._round}/{sender}/{len(pieces)}")) is not None:
                pieces.append(piece)
            elif error is not None:
                self.has_parted = True
                raise self.rebuild(json.loads(error))
            else:
                time.sleep(min((time.monotonic() - began) / 10, _MOST_SECONDS_BETWEEN_POLLS))
        return b"".join(piece[1:] for piece in pieces)

    def _put(self, key: str, value: bytes) -> None:
        _client().key_value_set_bytes(f"{self._root}/{key}", value, allow_overwrite=True)

    def _get(self, key: str) -> bytes | None:
        try:
            return _client().key_value_try_get_bytes(f"{self._root}/{key}")
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("NOT_FOUND"):
                raise
        return None


class Workers(_Connected):
    def __init__(self, model: keras.Layer | None) -> None:
        members = _processes_of(keras.distribution.distribution())
        super().__init__(members, "workers", _rounds_of_workers[members])
        self.are_in_step = self.are_several


def new_team(model: keras.Layer | None) -> Team:
    """Each has its own name, so a call that failed leaves no message for the next one."""
    if jax.process_count() == 1:
        return Team()
    workers = _processes_of(keras.distribution.distribution())
    members = workers if workers[1:] else tuple(range(jax.process_count()))
    team = _Connected(members, f"call-{next(_calls[members])}", itertools.count())
    team.are_in_step = len(workers) > 1
    return team


def _processes_of(distribution: Any) -> tuple[int, ...]:
    if distribution is None or jax.process_count() == 1:
        return (jax.process_index(),)
    devices = distribution.device_mesh.backend_mesh.devices.flat
    return tuple(sorted({device.process_index for device in devices}))


@functools.lru_cache(maxsize=1)
def _local_part(distribution: Any) -> Any:
    devices = distribution.device_mesh.backend_mesh.local_devices
    names = [f"{device.platform}:{device.id}" for device in devices]
    return keras.distribution.DataParallel(devices=names) if names[1:] else None


def _client() -> Any:
    from jax._src import distributed

    return distributed.global_state.client

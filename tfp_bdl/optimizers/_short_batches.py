"""Counting a short batch by its rows, as a step that is shorter in time by as much.

Its mean gradient is unbiased, but so noisy that one leftover row, given a whole step, heats the
chain several times over. Scaling the gradient alone would let the prior and the noise outweigh the
data. A share of the whole step leaves the balance of all three as it is.
"""

from collections.abc import Callable
from typing import Any

import keras

from tfp_bdl._backend import compiling, fitting, ops, replicas, updating
from tfp_bdl._base.types import Tensor

_RUN_OF_A_NEW_SIZE = 5  # After so many batches of one size, that is the size of a whole one.


class BatchShare:
    """Follows the batches' sizes. It is not a part of the optimizer's saved state.

    Attributes:
        latest: The latest batch's rows, as a share of the most that a batch has had.
        carried: Its variables that the optimizer must list among its own.
    """

    def __init__(self) -> None:
        self.latest, self._most_rows = _scalar(1, "batch_share"), _scalar(0, "most_rows")
        self._last_rows, self._run = _scalar(0, "last_rows"), _scalar(0, "run")
        self.carried = updating.to_carry([self.latest, self._most_rows, self._last_rows, self._run])

    @property
    def batch_size(self) -> int | None:
        return round(float(self._most_rows.numpy())) or None

    def reset(self, batch_size: int | None) -> None:
        """Forgets earlier batches. A run that resumes at a short one needs `batch_size`."""
        self._most_rows.assign(batch_size or 0)

    def observe(self) -> None:
        """Called in a step. Where the batch cannot be seen, as in a user's loop, it is whole."""
        share = ops.ones([])
        if (inputs := fitting.batch_of_any_step()) is not None:
            rows = ops.cast(ops.dynamic_shape(inputs)[0], "float32")
            # A TPU runs one program, on equal shares, for all replicas.
            rows = rows * replicas.count() if compiling.is_in_xla() else replicas.total(rows)
            run = ops.where(ops.equal(rows, self._last_rows.value), self._run.value + 1, 1)
            most = ops.where(
                run < _RUN_OF_A_NEW_SIZE, ops.maximum(rows, self._most_rows.value), rows
            )
            self._most_rows.assign(most)
            self._last_rows.assign(rows)
            self._run.assign(run)
            share = ops.where(rows > 0, rows / most, share)
        self.latest.assign(share)


def part_of_step(
    share: Tensor, before: Any, draw: Tensor, update: Callable[[Tensor], Any]
) -> tuple[Tensor, Any]:
    """The displacement and the state after `share` of the step that `update(draw)` takes."""
    displacement, after = update(draw / ops.sqrt(share))  # Noise grows as the root of the time.

    def blend(old: Tensor, new: Tensor) -> Tensor:
        return ops.where((share < 1) & (old != new), old + share * (new - old), new)

    return share * displacement, type(after)(*map(blend, before, after))


def _scalar(value: float, name: str) -> keras.Variable:
    options = {"trainable": False, "autocast": False, "aggregation": "only_first_replica"}
    scalar = keras.Variable(keras.initializers.Constant(value), (), "float32", name=name, **options)
    scalar.is_transient = True
    return scalar

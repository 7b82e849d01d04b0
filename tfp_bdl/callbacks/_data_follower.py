"""Putting the data of a restored run back where it was."""

from tfp_bdl._backend import ordering
from tfp_bdl.callbacks._run import Run


class DataFollower:
    """Keeps a fit's `tfp_bdl.batches` at the place that its epoch implies.

    Attributes:
        orders: Those of the fit's data; none if it is of another kind.
    """

    def __init__(self, run: Run) -> None:
        assert run.fit is not None
        self.orders = ordering.orders_of(run.fit.x)
        self._starts = [int(order.position) for order in self.orders]
        self._first_epoch = run.fit.initial_epoch
        self._num_batches = run.fit.num_batches if self.orders else None
        self._steps = run.batches_per_epoch if self.orders and run.fit.steps_per_epoch else None
        self._is_running = False

    def move_to(self, epoch: int) -> None:
        if self._is_running and self._steps:
            return  # One iterator runs on through the epochs.
        for index, order in enumerate(self.orders):
            stride, start = self._stride(order), self._starts[index]
            if not self._is_running and start == order.first_position == epoch * stride:
                # The script has given `batches` the restored epoch itself.
                start = self._starts[index] = self._first_epoch * stride
            order.position = start + (epoch - self._first_epoch) * stride
        self._is_running = True

    def _stride(self, order: ordering.Order) -> int:
        """How many batches of this order one epoch of `fit` takes."""
        passes, rest = divmod(self._num_batches or 0, order.batches_per_epoch)
        return self._steps or order.batches_per_epoch * (passes if passes and not rest else 1)

"""Keeping float32 products in float32. GPUs round their factors to TF32, and TPUs to bfloat16.

TensorFlow has one switch for both, for the whole process. A GPU's kernel reads it as it runs and
XLA as it compiles, so setting it around a trace would do nothing.
"""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base.warning import warn


class _Switch:
    """Off while any thread holds it; the last one to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._holders, self._rounds_afterwards = threading.Lock(), 0, False

    @contextlib.contextmanager
    def held_off(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._rounds_afterwards = tf.config.experimental.tensor_float_32_execution_enabled()
            self._holders += 1
            tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders and self._rounds_afterwards:
                    tf.config.experimental.enable_tensor_float_32_execution(True)

    def leave_off(self) -> bool:
        """For a holder to call. Returns whether it would have gone back on."""
        with self._lock:
            was_on, self._rounds_afterwards = self._rounds_afterwards, False
        return was_on


_switch = _Switch()


@contextlib.contextmanager
def full(feature: str) -> Iterator[None]:
    """What runs inside it, or is traced inside it, multiplies in full precision.

    A function that was being traced on entry runs later, so then the switch stays off, with a
    warning that names `feature`. Without an accelerator it is left alone.
    """
    if not compiling.has_accelerator():
        yield
        return
    with _switch.held_off():
        if not tf.executing_eagerly() and _switch.leave_off():
            warn(
                f"{feature} needs float32 products in full precision, which GPUs and TPUs round by "
                "default. That rounding is now off for the whole process, which may slow other "
                "models. To choose that yourself, and see no warning, first call "
                "`tf.config.experimental.enable_tensor_float_32_execution(False)`."
            )
        yield

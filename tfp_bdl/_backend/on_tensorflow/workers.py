"""Keeping the workers of a `MultiWorkerMirroredStrategy` in step. On one worker it does nothing.

Every worker must make the same calls, in the same order.
"""

import builtins
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

_Result = TypeVar("_Result")


class Workers:
    """The processes that train a model together. The chief is the one with the first replica."""

    def __init__(self, model: keras.Layer | None) -> None:
        self._strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
        extended = self._strategy.extended
        self.are_several = (
            isinstance(self._strategy, tf.distribute.MultiWorkerMirroredStrategy)
            and len(extended.worker_devices) < self._strategy.num_replicas_in_sync
        )
        self.is_chief = not self.are_several or bool(extended.should_checkpoint)

    def on_chief(self, function: Callable[[], _Result]) -> _Result:
        """Runs `function` on the chief. Every worker gets its result, as JSON, or its error."""
        if not self.are_several:
            return function()
        try:
            result = function() if self.is_chief else None
        except Exception as error:
            self._share_json({"error": type(error).__name__, "message": str(error)})
            raise
        outcome = self._share_json({"result": result})
        if "error" in outcome:
            kind = getattr(builtins, outcome["error"], RuntimeError)
            raise kind(f"On the chief: {outcome['message']}")
        return outcome["result"]

    def copy_from_chief(self, variables: Iterable[keras.Variable]) -> None:
        """Outside a training step, assigning to a variable changes only one worker's copies."""
        if not self.are_several:
            return
        for variable in variables:
            value = np.asarray(variable.numpy())
            shared = self._share_bytes(value.tobytes(), value.nbytes)
            variable.assign(np.frombuffer(shared, value.dtype).reshape(value.shape))

    def _share_json(self, content: Any) -> Any:
        text = json.dumps(content).encode()
        size = int.from_bytes(self._share_bytes(len(text).to_bytes(8), 8))
        return json.loads(self._share_bytes(text, size))

    def _share_bytes(self, content: bytes, size: int) -> bytes:
        """The chief's `content`, as a sum over replicas to which the others add zeros."""
        words = size // 8 + 1

        def term(context: Any) -> tf.Tensor:
            own = content if context.replica_id_in_sync_group == 0 else b""
            return tf.constant(np.frombuffer(own.ljust(8 * words, b"\0"), np.int64))

        terms = self._strategy.experimental_distribute_values_from_function(term)
        return self._strategy.reduce("SUM", terms, axis=None).numpy().tobytes()[:size]

"""Keeping a model's weights through an error or Ctrl-C in `fit`.

Keras empties the variables and donates their arrays to the compiled step. However `fit` ends, it
refills the variables from `model._jax_state`. But it writes that only some time after a step, so in
between the weights are lost. Here `_jax_state` is written before the variables are emptied, and
again before Ctrl-C can act on a step that has taken its arrays.
"""

import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import keras

from tfp_bdl._backend import probes
from tfp_bdl._base.types import Nest

_PURGE = "_purge_model_variables"
_WEIGHTS = ("trainable_variables", "non_trainable_variables")
# The parts of each function's state. Validation and callbacks run the last two inside `fit`.
_PARTS = {
    "train_function": (*_WEIGHTS, "optimizer_variables", "metrics_variables"),
    "test_function": (*_WEIGHTS, "metrics_variables"),
    "predict_function": _WEIGHTS,
}


def protect(model: keras.Model) -> None:
    for method in (_PURGE, "_get_jax_state"):
        probes.require_method(method)
    vars(model)[_PURGE] = functools.partial(_purge, model)


def sync(model: keras.Model) -> None:
    """Refills the variables between two steps, as Keras does when a callback reads its model."""
    reader = keras.callbacks.Callback()
    reader.set_model(model)
    _ = reader.model


def _purge(model: keras.Model, **is_emptied: bool) -> None:
    """Keras calls it before the first step, and after each time that the variables are refilled."""
    for name, parts in _PARTS.items():
        function = getattr(model, name)
        if function is not None and not isinstance(function, _ProtectedStep):
            vars(model)[name] = _ProtectedStep(model, function, parts)
    emptied = [part for part in _PARTS["train_function"] if is_emptied.get(part)]
    _keep(model, dict(zip(emptied, model._get_jax_state(**is_emptied), strict=True)))
    getattr(type(model), _PURGE)(model, **is_emptied)


def _keep(model: keras.Model, state: dict[str, Nest]) -> None:
    vars(model).update(_jax_state=state, _jax_state_synced=False)


class _ProtectedStep:
    """One of Keras's functions from a state and an iterator to results and the new state."""

    def __init__(
        self, model: keras.Model, step: Callable[..., Any], parts: tuple[str, ...]
    ) -> None:
        self._model, self._step, self._parts = model, step, parts

    def __call__(self, state: Nest, iterator: Any) -> Any:
        def run() -> Any:
            results, new_state = self._step(state, iterator)
            _keep(self._model, dict(zip(self._parts, new_state, strict=True)))
            return results, new_state

        def is_donated() -> bool:
            arrays = (each for each in jax.tree.leaves(state) if isinstance(each, jax.Array))
            return any(array.is_deleted() for array in arrays)

        handler = signal.getsignal(signal.SIGINT)
        # Python runs handlers only on the main thread, so nothing interrupts another.
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            return run()
        return _HeldSigint(handler, is_donated).during(run)


class _HeldSigint:
    """Ctrl-C acts at once, as in a long trace or a wait for data, unless it must wait."""

    def __init__(self, users_handler: Callable[..., Any], must_wait: Callable[[], bool]) -> None:
        self._users_handler, self._must_wait = users_handler, must_wait
        self._held: list[FrameType | None] = []
        self._raised: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._must_wait():
            self._held.append(frame)
            return
        try:
            self._users_handler(number, frame)
        except BaseException as error:
            self._raised = error
            self._restore()  # The signal may have cut the `finally` below short.
            raise

    def during(self, run: Callable[[], Any]) -> Any:
        try:
            signal.signal(signal.SIGINT, self)
            results = run()
        finally:
            self._restore()
            if self._held:
                self._users_handler(signal.SIGINT, self._held[0])
        # Python ignores what is raised in a finaliser, or in JAX's callback of the GC.
        if self._raised is not None:
            raise self._raised
        return results

    def _restore(self) -> None:
        current: object = signal.getsignal(signal.SIGINT)
        if current is self:  # The user's may have set another.
            signal.signal(signal.SIGINT, self._users_handler)

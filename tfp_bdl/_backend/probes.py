"""What Keras tells no public hook, read from its frames on the stack. No other file does that.

A frame counts only if Keras's own module defines its method, so a user's function, override or
patch named `fit` is never taken for Keras's. What is read is a parameter of the public method,
unless a comment says otherwise.

None means that Keras's method is not running, as in a hand-written loop. If it is running and is
not as expected, `LostProbeError` is raised: a number or a refusal must not rest on a guess. Code
that only warns may go on without its answer, inside `skipping`.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._backend.tensorflow_internals import is_control_flow_in
from tfp_bdl._base.types import Inputs, Nest, Targets
from tfp_bdl._base.warning import warn


class LostProbeError(RuntimeError):
    """This version of Keras keeps something elsewhere than the tested versions do."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"tfp_bdl cannot find {what} in Keras {keras.__version__}. Upgrade tfp_bdl, or install "
            "a Keras that it is tested with: 3.13 to 3.16."
        )


@contextlib.contextmanager
def skipping(what: str) -> Iterator[None]:
    """A lost probe ends the block with a warning that `what` was skipped."""
    try:
        yield
    except LostProbeError as error:
        warn(f"{what} is skipped. {error}")


class FitCall:
    """A call of `Model.fit`. Each part is read on demand, so losing one does not cost the rest."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._thread = frame, threading.get_ident()

    @property
    def x(self) -> Inputs:
        return _read(self._frame, "x")

    @property
    def y(self) -> Targets:
        return _read(self._frame, "y")

    @property
    def steps_per_epoch(self) -> int | None:
        return _read(self._frame, "steps_per_epoch")

    @property
    def class_weight(self) -> dict[int, float] | None:
        return _read(self._frame, "class_weight")

    @functools.cached_property
    def is_weighted(self) -> bool:
        """Whether examples have weights, as far as the arguments and a `tf.data` dataset show."""
        spec = self.x.element_spec if isinstance(self.x, tf.data.Dataset) else ()
        has_third_part = isinstance(spec, tuple) and len(spec) == 3 and spec[2] is not None
        given = keras.tree.flatten([_read(self._frame, "sample_weight"), self.class_weight])
        return has_third_part or any(w is not None and np.any(np.asarray(w) != 1) for w in given)

    @property
    def initial_epoch(self) -> int:
        """The one that was given, until `on_train_begin` has returned; then a restored one."""
        return _read(self._frame, "initial_epoch")

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        given = _read(self._frame, "callbacks")
        return keras.tree.flatten(getattr(given, "callbacks", given))

    @property
    def num_batches(self) -> int | None:
        """In one pass over the data; None if it repeats or does not say."""
        if not isinstance(self.x, tf.data.Dataset):
            return self._ask_adapter(lambda adapter: adapter.num_batches)
        count = int(self.x.cardinality())
        return count if count >= 0 else None

    @property
    def element_spec(self) -> Nest:
        """Of a batch. For arrays, Keras builds a whole input pipeline to answer."""
        if isinstance(self.x, tf.data.Dataset):
            return self.x.element_spec
        return self._ask_adapter(lambda adapter: adapter.get_tf_dataset().element_spec)

    def has_ended(self) -> bool:
        """Keras calls no hook when `fit` raises."""
        return self._frame not in _frames(sys._current_frames().get(self._thread))

    def _ask_adapter(self, question: Callable[[Any], Any]) -> Any:
        try:
            return question(_read(self._frame, "epoch_iterator").data_adapter)  # A private local.
        except AttributeError as error:
            raise LostProbeError("the data adapter of `fit`") from error


class LossCall(NamedTuple):
    """A call of `Model.compute_loss`, as its regularizers see it."""

    model: keras.Model
    y_pred: Nest
    compiled_loss: Callable[[], tf.Tensor | None]


def running_fit() -> FitCall | None:
    """The innermost `fit`, unless it is inside an `evaluate` of its own, such as validation."""
    frame = _innermost("fit", "evaluate")
    return FitCall(frame) if frame and frame.f_code.co_name == "fit" else None


def running_loss() -> LossCall | None:
    """The `compute_loss` that is collecting `model.losses`."""
    if (frame := _innermost("compute_loss")) is None:
        return None

    def compiled_loss() -> tf.Tensor | None:
        return next(iter(_read(frame, "losses")), None)  # A private local, which it comes first in.

    return LossCall(_read(frame, "self"), _read(frame, "y_pred"), compiled_loss)


def scored_model() -> keras.Model | None:
    """The model whose `compute_loss` is running."""
    frame = _innermost("compute_loss")
    return None if frame is None else _read(frame, "self")


def training_batch() -> tf.Tensor | None:
    """A tensor with a row for each example in the batch of Keras's own `train_step`."""
    frame = _innermost("train_step")
    return None if frame is None else _rows_of(_read(frame, "data"))


def batch_of_any_step() -> tf.Tensor | None:
    """As `training_batch`, but also of a user's `train_step`, if its graph can read it."""
    if (inputs := training_batch()) is not None:
        return inputs
    frame = _caller_of_train_step()
    inputs = frame and _rows_of(_read(frame, "data"))
    if not isinstance(inputs, tf.Tensor) or not inputs.shape.rank:
        return None
    if tf.executing_eagerly():
        return inputs
    # A `tf.function` of the user's would keep this batch in its trace, for all later ones.
    graph, outer = tf.compat.v1.get_default_graph(), getattr(inputs, "graph", None)
    return inputs if graph is outer or is_control_flow_in(graph, outer) else None


def is_in_train_step() -> bool:
    return bool(_innermost("train_step") or _caller_of_train_step())


def calling_object(kinds: tuple[type, ...]) -> Any:
    """The innermost object of these classes that has a method running, or None."""
    objects = (frame.f_locals.get("self") for frame in _frames(inspect.currentframe()))
    return next((each for each in objects if issubclass(type(each), kinds)), None)


def side_of_peek() -> Literal["before", "after"] | None:
    """Where `fit` is, for a dataset that it asks for its cardinality.

    Under a strategy `fit` peeks at a batch, to build the model. It asks just before, as it makes
    its private iterator, and just after, as it resets that.
    """
    if (fit := _innermost("fit")) is None:
        return None
    strategy = _read(fit, "self").distribute_strategy
    may_peek = tf.distribute.has_strategy() or strategy is not tf.distribute.get_strategy()
    if may_peek and not {"TFEpochIterator", "reset"} <= set(fit.f_code.co_names):
        raise LostProbeError("where `fit` peeks at the data, which would shift its order,")
    callee = next(frame for frame in _frames(inspect.currentframe()) if frame.f_back is fit)
    if callee.f_code.co_qualname == "TFEpochIterator.__init__":
        return "before"
    return "after" if callee.f_code.co_qualname.endswith("EpochIterator.reset") else None


def _caller_of_train_step() -> FrameType | None:
    """A private function of Keras. Replicas run on threads of their own, and do not see it."""
    for frame in _frames(inspect.currentframe()):
        if frame.f_code.co_name == "one_step_on_data" and _is_of_keras(frame):
            step = frame.f_locals.get("step_function")
            return frame if getattr(step, "__name__", "") == "train_step" else None
    return None


def _rows_of(data: Nest) -> tf.Tensor | None:
    """A target if there is one, since an input's rows may be the nodes of a graph, say."""
    parts = data[1::-1] if isinstance(data, tuple | list) else data
    leaves = keras.tree.flatten(parts)
    return next((leaf for leaf in leaves if tf.is_tensor(leaf) and leaf.shape.rank != 0), None)


def _is_of_keras(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("keras.")


def _innermost(*methods: str) -> FrameType | None:
    """The innermost call of one of these methods of `keras.Model`, as Keras defines it."""
    for frame in _frames(inspect.currentframe()):
        if (
            frame.f_code.co_name in methods
            and _is_of_keras(frame)
            and isinstance(frame.f_locals.get("self"), keras.Model)
        ):
            return frame
    return None


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _read(frame: FrameType, name: str) -> Any:
    try:
        return frame.f_locals[name]
    except KeyError:
        raise LostProbeError(f"`{name}` of `{frame.f_code.co_name}`") from None

"""Probes: what Keras tells no public hook, read from its frames on the stack.

A frame counts only if Keras's own module defines its method, so a user's function, override or
patch named `fit` is never taken for Keras's. A probe reads parameters of the public method, unless
a comment says otherwise.

A probe returns None if Keras's method is not running, as in a hand-written loop. If the method is
missing or is not as expected, the probe raises `LostProbeError`, since no result may rest on a
guess.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Inputs, Nest, Targets, Tensor
from tfp_bdl._keras import datasets

STEPS = ("train_step", "test_step", "predict_step")


class LostProbeError(RuntimeError):
    """This version of Keras keeps something elsewhere than the tested versions do."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"tfp_bdl cannot find {what} in Keras {keras.__version__}. Upgrade tfp_bdl, or install "
            "a Keras that it is tested with: 3.13 to 3.16."
        )


class FitCall:
    """A running call of `Model.fit`, whose arguments are read on demand."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._thread = frame, threading.get_ident()

    def is_same_call(self, other: "FitCall") -> bool:
        return self._frame is other._frame

    @property
    def model(self) -> keras.Model:
        return _read(self._frame, "self")

    @property
    def x(self) -> Inputs:
        return _read(self._frame, "x")

    @property
    def y(self) -> Targets:
        return _read(self._frame, "y")

    @property
    def has_arrays(self) -> bool:
        """Whether Keras makes the batches, from dense, sparse or ragged arrays."""
        leaves = [leaf for leaf in keras.tree.flatten(self.x) if leaf is not None]
        is_dataset = isinstance(self.x, keras.utils.PyDataset)
        return not is_dataset and all(hasattr(leaf, "shape") for leaf in leaves)

    @property
    def shuffle(self) -> bool | str:
        return _read(self._frame, "shuffle")

    @property
    def steps_per_epoch(self) -> int | None:
        return _read(self._frame, "steps_per_epoch")

    @property
    def class_weight(self) -> dict[int, float] | None:
        return _read(self._frame, "class_weight")

    @functools.cached_property
    def is_weighted(self) -> bool:
        """Whether the examples have weights: in the arguments, or in the data's first batch."""
        batch = self.first_batch()
        has_third_part = (
            isinstance(batch, tuple | list) and len(batch) == 3 and batch[2] is not None
        )
        given = keras.tree.flatten([_read(self._frame, "sample_weight"), self.class_weight])
        return has_third_part or any(w is not None and np.any(np.asarray(w) != 1) for w in given)

    @property
    def initial_epoch(self) -> int:
        """The argument until `on_train_begin` has returned, and then any restored epoch."""
        return _read(self._frame, "initial_epoch")

    @property
    def callbacks(self) -> list[keras.callbacks.Callback]:
        given = _read(self._frame, "callbacks")
        return keras.tree.flatten(getattr(given, "callbacks", given))

    @property
    def callback_list(self) -> keras.callbacks.CallbackList:
        """The `CallbackList`, which `fit` has made by the time of the first hook."""
        return _read(self._frame, "callbacks")

    @property
    def num_batches(self) -> int | None:
        """The batches in one pass over the data; None if it is endless or of unknown length."""
        if datasets.is_tf_dataset(self.x):
            return datasets.count_batches(self.x)
        return self.ask_adapter(lambda adapter: adapter.num_batches)

    @property
    def is_failing(self) -> bool:
        """Whether `fit` is running its last hooks because an exception is leaving it."""
        error = sys.exception()
        return bool(error and error.__traceback__ and error.__traceback__.tb_frame is self._frame)

    def local(self, name: str) -> Any:
        """A private variable of `fit`; None until it has been set."""
        return self._frame.f_locals.get(name)

    def has_ended(self) -> bool:
        """Whether the call has left the stack. Keras calls no hook when `fit` raises."""
        return self._frame not in _frames(sys._current_frames().get(self._thread))

    @property
    def epoch_iterator(self) -> Any:
        return _read(self._frame, "epoch_iterator")  # A private local.

    def ask_adapter(self, question: Callable[[Any], Any]) -> Any:
        try:
            return question(self.epoch_iterator.data_adapter)
        except AttributeError as error:
            raise LostProbeError("the data adapter of `fit`") from error

    def first_batch(self) -> Nest:
        """The batch or its specs, read without taking it from `fit`. None for arrays."""
        if hasattr(self.x, "element_spec"):
            return self.x.element_spec
        if isinstance(self.x, keras.utils.PyDataset):
            with datasets.keeping_position(self.x):
                return self.x[0]
        if self.has_arrays:
            return None
        # Keras keeps a generator's first batches, and starts every new iterator with them.
        return self.ask_adapter(lambda adapter: next(iter(adapter.get_numpy_iterator())))


class LossCall(NamedTuple):
    """A call of `Model.compute_loss`, as its regularizers see it."""

    model: keras.Model
    y_pred: Nest
    compiled_loss: Callable[[], Tensor | None]
    is_training: bool


def running_fit(thread: threading.Thread | None = None) -> FitCall | None:
    """The innermost `fit`, unless it is inside an `evaluate` of its own, such as validation."""
    frame = _innermost("fit", "evaluate", thread=thread)
    return FitCall(frame) if frame and frame.f_code.co_name == "fit" else None


def running_loss() -> LossCall | None:
    """The `compute_loss` that is collecting `model.losses`."""
    if (frame := _innermost("compute_loss")) is None:
        return None

    def compiled_loss() -> Tensor | None:
        return next(iter(_read(frame, "losses")), None)  # A private local, with that loss first.

    return LossCall(_read(frame, "self"), _read(frame, "y_pred"), compiled_loss, _is_training())


def scored_model() -> keras.Model | None:
    """The model whose `compute_loss` is running."""
    frame = _innermost("compute_loss")
    return None if frame is None else _read(frame, "self")


def is_building() -> bool:
    """Whether Keras is reading or scoring a batch only to learn its shape."""
    return _innermost("_symbolic_build", "_maybe_symbolic_build") is not None


def stop_shuffling() -> None:
    """Called from a `PyDataset`'s hook, makes Keras read the batches in their own order."""
    for frame in _frames(inspect.currentframe()):
        if frame.f_code.co_name == "on_epoch_begin" and _is_of_keras(frame):
            _read(frame, "self").shuffle = False
            return


def adapter_of(dataset: Any) -> Any:
    """Called from a `PyDataset`'s property, the data adapter that asks; None if another does."""
    for frame in filter(_is_of_keras, _frames(inspect.currentframe())):
        if getattr(adapter := frame.f_locals.get("self"), "py_dataset", None) is dataset:
            return adapter
    return None


def cut_batches(adapter: Any, cut: Callable[[Nest], Nest]) -> None:
    """Makes a `PyDataset`'s adapter give `cut(batch)` of every batch, and not every nth batch."""
    if not hasattr(adapter, "_standardize_batch"):
        raise LostProbeError("where `fit` reads a `PyDataset`")
    standardize = adapter._standardize_batch
    adapter._num_data_shards, adapter._data_shard_id = 1, 0
    adapter._standardize_batch = lambda batch: cut(standardize(batch))


def locals_of(method: str, *names: str, thread: threading.Thread | None = None) -> list[Any] | None:
    """Local variables of the innermost call of a `Model` method, on this or a paused thread."""
    frame = _innermost(method, thread=thread)
    return None if frame is None else [_read(frame, name) for name in names]


def step_data(steps: tuple[str, ...] = ("train_step",)) -> Nest:
    """The batch of the innermost of these steps of a model, Keras's or a user's; or None."""
    for frame in _frames(inspect.currentframe()):
        code = frame.f_code
        if code.co_name in steps and isinstance(frame.f_locals.get("self"), keras.Model):
            return frame.f_locals.get(code.co_varnames[code.co_argcount - 1], ())
    return None


def step_data_of_tensorflow() -> Nest:
    """The batch that Keras's private wrapper passes to `train_step`; None on a replica's thread."""
    for frame in _frames(inspect.currentframe()):
        if frame.f_code.co_name == "one_step_on_data" and _is_of_keras(frame):
            step = frame.f_locals.get("step_function")
            return _read(frame, "data") if getattr(step, "__name__", "") == "train_step" else None
    return None


def rows_of(data: Nest) -> Tensor | None:
    """A tensor with a row for each example. Targets come first: inputs may be a graph's nodes."""
    parts = data[1::-1] if isinstance(data, tuple | list) else data
    leaves = keras.tree.flatten(parts)
    return next((e for e in leaves if ops.is_tensor(e) and ops.static_shape(e) != ()), None)


def calling_object(kinds: tuple[type, ...]) -> Any:
    """The innermost object of these classes that has a method running, or None."""
    objects = (frame.f_locals.get("self") for frame in _frames(inspect.currentframe()))
    return next((each for each in objects if issubclass(type(each), kinds)), None)


def outermost_layer() -> keras.Layer | None:
    """The model or layer whose call is the present forward pass."""
    return next((frame.f_locals["self"] for frame in reversed(_frames_of_pass())), None)


def count_traces_in_pass() -> int:
    """How many functions, loops and branches TensorFlow is tracing inside this forward pass."""
    return sum(frame.f_code.co_name == "func_graph_from_py_func" for frame in _frames_of_pass())


def callee_of_fit() -> tuple[keras.Model, str, set[str]] | None:
    """Of the innermost `fit`: its model, the function that it is calling, and its code's names."""
    if (fit := _innermost("fit")) is None:
        return None
    callee = next(frame for frame in _frames(inspect.currentframe()) if frame.f_back is fit)
    return _read(fit, "self"), callee.f_code.co_qualname, set(fit.f_code.co_names)


def _frames_of_pass() -> list[FrameType]:
    """The frames from here out to the outermost call of a layer; none outside such a call."""
    frames = list(_frames(sys._getframe(1)))
    while frames and not _is_layer_call(frames[-1]):
        frames.pop()
    return frames


def _is_layer_call(frame: FrameType) -> bool:
    is_call = frame.f_code.co_name in ("__call__", "stateless_call") and _is_of_keras(frame)
    return is_call and isinstance(frame.f_locals.get("self"), keras.Layer)


def _is_training() -> bool:
    """Whether a running `compute_loss`, which deletes its `training` argument, is training."""
    return not (is_building() or _innermost("evaluate", "test_on_batch", "test_step"))


def _is_of_keras(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("keras.")


def _innermost(*methods: str, thread: threading.Thread | None = None) -> FrameType | None:
    """The innermost call of one of these methods of `keras.Model`, as Keras defines it."""
    if not any(hasattr(keras.Model, method) for method in methods):
        raise LostProbeError(f"`Model.{methods[0]}`")
    frames = _frames(inspect.currentframe())
    if thread and thread.ident and thread is not threading.current_thread():
        frames = _frames(sys._current_frames().get(thread.ident))
    for frame in frames:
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

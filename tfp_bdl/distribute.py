"""Training on several hosts. On one host, a strategy's scope is all you need."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tfp_bdl._backend import Workers, late, ops, replicas
from tfp_bdl._base import checks
from tfp_bdl._keras import datasets, fitting

__all__ = ["is_chief", "prepare"]

_Function = Callable[[Any], Any]


def prepare(model: keras.Model) -> keras.Model:
    """Makes `fit` and `evaluate` work under `MultiWorkerMirroredStrategy`.

    Keras 3.16 fails under that strategy in three places: when it averages the first batch over the
    replicas to learn its shape, when it averages scalar logs over an axis, and when it loops over
    `steps_per_execution` steps that hold an all-reduce. `prepare` works around all three, and gives
    every worker the chief's order of `tfp_bdl.batches`.

    Under `MirroredStrategy`, `prepare` allows a first batch that splits unevenly and a
    `steps_per_execution` above 1. It is harmless under any other strategy, or none. On JAX it
    does nothing, since `keras.distribution` needs none of this.

    Call it on every worker, before or after `compile`, and again after loading.

    Args:
        model: A Keras model, made in the strategy's scope. It is changed in place.

    Returns:
        The same model.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(checks.message("model", "a Keras model", model))
    if not late.ON_TENSORFLOW:
        return model
    workers = Workers(model)

    def build(dataset: Any) -> None:
        for order in datasets.orders_of(dataset):
            order.seed, order.position = workers.on_chief(order.read)
        fitting.build_for(model, dataset.element_spec)

    fitting.replace_peek(model, build)
    for kind in ("train", "test"):
        make = functools.partial(_make_function, model, kind, workers.are_several)
        setattr(model, f"make_{kind}_function", make)
        setattr(model, f"{kind}_function", None)
    return model


def is_chief(model: keras.Model) -> bool:
    """Whether this process is the one that should write files.

    Args:
        model: A Keras model, whose strategy says which worker this is.

    Returns:
        True on the chief of several workers, and always on one host. On JAX, True on process 0.
    """
    return Workers(model).is_chief and replicas.is_first_process()


def _make_function(model: keras.Model, kind: str, has_workers: bool, force: bool = False) -> Any:
    """Replaces `make_train_function` or `make_test_function`.

    It calls Keras's own, on a step whose logs have an axis to average over. With several replicas
    it then runs the `steps_per_execution` steps from a Python loop.
    """
    function_name, step_name = f"{kind}_function", f"{kind}_step"
    if getattr(model, function_name) is not None and not force:
        return getattr(model, function_name)
    step = getattr(model, step_name)
    with _replaced(model, step_name, _with_an_axis_for_logs(step) if has_workers else step):
        setattr(model, function_name, None)  # Not `force=True`, which an override may not take.
        getattr(type(model), f"make_{function_name}")(model)
    strategy, steps = model.distribute_strategy, model.steps_per_execution
    if steps > 1 and strategy.num_replicas_in_sync > 1 and not replicas.is_tpu(strategy):
        setattr(model, function_name, _looping_in_python(getattr(model, function_name), steps))
    return getattr(model, function_name)


@contextlib.contextmanager
def _replaced(model: keras.Model, name: str, method: _Function) -> Iterator[None]:
    """Replaces a method for a while. The instance may have its own, as after `SGFS.prepare`."""
    attributes = vars(model)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(own)


def _with_an_axis_for_logs(step: _Function) -> _Function:
    return lambda data: keras.tree.map_structure(lambda log: ops.expand_dims(log, 0), step(data))


def _looping_in_python(function: _Function, steps: int) -> _Function:
    """Keras's function takes its steps one at a time when it is given a list of batches."""

    def run(iterator: Any) -> Any:
        if not (batches := list(itertools.islice(iterator, steps))):
            raise StopIteration
        return function(batches)

    return run

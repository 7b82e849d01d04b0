"""Operations under NumPy's names, each run by the library that its arguments belong to.

`keras.ops` would run them all on Keras's backend. But under JAX the kernels of `mcmc` still apply
our rules to TensorFlow's tensors, and a `Prediction` is still summarised in float64, which JAX has
off. So arguments of no library go to TensorFlow on its backend, and to NumPy on JAX's.

`on_tensorflow/ops.py` lists the names.
"""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import keras

from tfp_bdl._backend import late
from tfp_bdl._base import Tensor, TensorLike

# By the package that defines a type. Of several among the arguments, the last here has its way.
_RANKS = {"jax": 1, "jaxlib": 1, "tensorflow": 2, "tensorflow_probability": 2}
_LIBRARIES = ("numpy_ops", "on_jax.ops", "on_tensorflow.ops")
_OF_HOST, _OF_BACKEND = (2, 2) if late.ON_TENSORFLOW else (0, 1)


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("__"):
        raise AttributeError(name)

    def run(*arguments: Any, **options: Any) -> Any:
        return getattr(_library(_rank_among(arguments, _OF_HOST)), name)(*arguments, **options)

    return globals().setdefault(name, getattr(_library(2), name) if late.ON_TENSORFLOW else run)


def namespace(*values: Any) -> Any:
    """The operations of the values' library, or else of Keras's backend; never NumPy's."""
    return _library(_rank_among(values, _OF_BACKEND))


def on_device(value: TensorLike) -> Tensor:
    """A tensor to hand a model."""
    return namespace().convert(value)


def for_tfp(value: TensorLike) -> Tensor:
    """A tensor of TensorFlow's, to make a TFP distribution of."""
    if not late.ON_TENSORFLOW and _rank_among([value], 0) == 1 and not namespace().has_value(value):
        raise NotImplementedError(
            "JAX cannot trace a TFP distribution, which a likelihood or a prior of your own makes "
            "in `distribution`. Use a built-in one, or override `log_prob` in `keras.ops`; or set "
            "KERAS_BACKEND=tensorflow."
        )
    late.imported("tensorflow", "A TFP distribution")
    is_foreign = not late.ON_TENSORFLOW and _rank_among([value], 0) == 1
    return _library(2).convert(keras.ops.convert_to_numpy(value) if is_foreign else value)


def _rank_among(values: Iterable[Any], least: int) -> int:
    for value in values:
        is_several = isinstance(value, list | tuple)
        least = _rank_among(value, least) if is_several else max(least, _rank_of(value.__class__))
    return least


@functools.cache
def _rank_of(kind: Any) -> int:
    if issubclass(kind, keras.Variable):
        return _OF_BACKEND
    return max(_RANKS.get(base.__module__.partition(".")[0], 0) for base in kind.__mro__)


@functools.cache
def _library(rank: int) -> Any:
    module = importlib.import_module(f"tfp_bdl._backend.{_LIBRARIES[rank]}")
    return getattr(module, "OPS", module)

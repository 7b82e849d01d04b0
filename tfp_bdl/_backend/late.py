"""Packages that are imported only when a feature needs them: TensorFlow, TFP and the extras."""

import importlib
from types import ModuleType
from typing import Any

import keras

ON_TENSORFLOW: bool = keras.backend.backend() == "tensorflow"


def imported(module: str, feature: str) -> ModuleType:
    """Imports a module that needs TensorFlow or TFP. If either is missing, it names `feature`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("tensorflow", "tensorflow_probability"):
            raise
        raise ImportError(
            f"{feature} needs TensorFlow and TFP, whatever Keras's backend is: "
            "`pip install tensorflow 'tensorflow-probability[tf]'`."
        ) from error


def require_extra(module: str, extra: str, *, package: str | None = None) -> ModuleType:
    """Imports a module of one of tfp_bdl's extras, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(
            f"This needs {package}: `pip install {package}`, or tfp_bdl's extra `{extra}`."
        ) from error


class _Distributions:
    """Stands for `tfp.distributions`, which is imported at the first use of a name."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect a module's attributes ask for these.
            raise AttributeError(name)
        return getattr(imported("tensorflow_probability", "A TFP distribution").distributions, name)


tfd = _Distributions()


def broadcast_distribution(distribution: Any, batch_shape: tuple[int, ...]) -> Any:
    """Broadcasts a TFP distribution and keeps its class, unlike `Sample` and `BatchBroadcast`.

    `tfd.kl_divergence` looks its formula up by class.
    """
    return distribution._broadcast_parameters_with_batch_shape(batch_shape)


def require_tensorflow(feature: str) -> None:
    if not ON_TENSORFLOW:
        raise NotImplementedError(
            f"{feature} runs only on Keras's TensorFlow backend: set KERAS_BACKEND=tensorflow "
            f"before importing Keras. Received: backend={keras.backend.backend()!r}"
        )

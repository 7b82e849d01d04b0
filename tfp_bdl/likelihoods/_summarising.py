"""Running a summary of a `Mixture` on arrays, in float64."""

# ruff: noqa: SLF001

import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base.types import Nest, Tensor, TensorLike
from tfp_bdl.likelihoods._likelihood import Likelihood
from tfp_bdl.likelihoods._mixture import Mixture
from tfp_bdl.likelihoods._scoring import law_of

_MOST_TRACES = 256
_traces: dict[Any, Callable[..., Tensor]] = {}
_tracing = threading.Lock()


def mixture_of(likelihood: Likelihood, outputs: TensorLike, weights: Tensor) -> Mixture:
    """`outputs` hold one draw's examples after another's."""
    if outputs.ndim == 1:  # A likelihood that reads a last axis refuses one of length 1.
        law_of(likelihood, ops.reshape(outputs[0], [1]))
    return Mixture(law_of(likelihood, outputs), weights)


def summarise(
    summary: Callable[..., Tensor],
    likelihood: Likelihood,
    outputs: np.ndarray,
    weights: np.ndarray,
    *arguments: Nest,
) -> np.ndarray:
    """`summary(mixture, *arguments)`, of `outputs` that are `[draws, examples, ...]`.

    On TensorFlow our own formulas are traced, once for all equal likelihoods: for a few examples,
    its eager operations would take a hundred times as long as the arithmetic.
    """
    outputs = outputs.reshape(-1, *outputs.shape[2:])
    tensors = ops.convert(outputs), ops.convert(weights), *arguments
    settings = likelihood._settings_of_formulas()

    def run(*tensors: Nest) -> Tensor:
        with np.errstate(all="ignore"):  # Of the branch that a `where` leaves out.
            return summary(mixture_of(likelihood, *tensors[:2]), *tensors[2:])

    if settings is None:
        return np.array(run(*tensors))
    likelihood._check_outputs(outputs)
    flat = keras.tree.flatten(tensors)
    key = settings, summary, outputs.shape[1:][-1:], *((t.ndim, t.dtype) for t in flat)
    with _tracing:
        if key not in _traces:
            nest = keras.tree.map_structure(lambda _: 0, tensors)
            _traces[key] = compiling.for_any_length(
                lambda *flat: run(*keras.tree.pack_sequence_as(nest, flat)), *flat
            )
            if len(_traces) > _MOST_TRACES:
                del _traces[next(iter(_traces))]
        trace = _traces[key]
    return np.array(trace(*flat))

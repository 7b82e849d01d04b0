"""Running a summary of a `Mixture` on arrays, in float64."""

# ruff: noqa: SLF001

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfp_bdl._base.types import Nest, TensorLike
from tfp_bdl.likelihoods._likelihood import Likelihood
from tfp_bdl.likelihoods._mixture import Mixture
from tfp_bdl.likelihoods._scoring import law_of

_MOST_TRACES = 256
_traces: dict[Any, Callable[..., tf.Tensor]] = {}
_tracing = threading.Lock()


def mixture_of(likelihood: Likelihood, outputs: TensorLike, weights: tf.Tensor) -> Mixture:
    """`outputs` hold one draw's examples after another's."""
    if outputs.shape.rank == 1:  # A likelihood that reads a last axis refuses one of length 1.
        law_of(likelihood, tf.reshape(outputs[0], [1]))
    return Mixture(law_of(likelihood, outputs), weights)


def summarise(
    summary: Callable[..., tf.Tensor],
    likelihood: Likelihood,
    outputs: np.ndarray,
    weights: np.ndarray,
    *arguments: Nest,
) -> np.ndarray:
    """`summary(mixture, *arguments)`, of `outputs` that are `[draws, examples, ...]`.

    Our own formulas are traced, once for all equal likelihoods: for a few examples, Python would
    take a hundred times as long as the arithmetic.
    """
    outputs = outputs.reshape(-1, *outputs.shape[2:])
    tensors = tf.constant(outputs), tf.constant(weights), *arguments
    settings = likelihood._settings_of_formulas()

    def run(*tensors: Nest) -> tf.Tensor:
        return summary(mixture_of(likelihood, *tensors[:2]), *tensors[2:])

    if settings is None:
        return run(*tensors).numpy()
    likelihood._check_outputs(outputs)
    flat = tf.nest.flatten(tensors)
    key = settings, summary, outputs.shape[1:][-1:], *((t.ndim, t.dtype) for t in flat)
    with _tracing:
        if key not in _traces:
            specs = [tf.TensorSpec([None] * t.ndim, t.dtype) for t in flat]
            if outputs.ndim > 1:
                specs[0] = tf.TensorSpec([*specs[0].shape[:-1], outputs.shape[-1]], specs[0].dtype)
            nest = tf.nest.map_structure(lambda _: 0, tensors)
            _traces[key] = tf.function(
                lambda *flat: run(*tf.nest.pack_sequence_as(nest, flat)), autograph=False
            ).get_concrete_function(*specs)
            if len(_traces) > _MOST_TRACES:
                del _traces[next(iter(_traces))]
        trace = _traces[key]
    return trace(*flat).numpy()
